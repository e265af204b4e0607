"""Every Hydra app imports this package, so it imports repro only once a sweep starts."""

from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class UncheckedBasicSweeper(basic_sweeper.BasicSweeper):
    """Hydra's grid, without composing every job twice: our launcher checks them all itself."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        pass


class StackLauncher(Launcher):
    """Trains a multirun's jobs in stacks: here, or one stack a job of the launcher in `submit`."""

    def __init__(self, submit: Any = None) -> None:
        """`launch` reads `submit` from the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from repro.sweep.launcher import launch

        return launch(
            self.hydra_context, self.task_function, self.config, job_overrides, initial_job_idx
        )


class SearchSweeper(Sweeper):
    """Searches for each setting's best and largest usable LR, through any launcher."""

    def __init__(self, **options: Any) -> None:
        """The search reads its options from the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.plugin = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from repro.sweep.launcher import LAUNCHED, hydra_runner
        from repro.sweep.search_rounds import Search

        context, task, master = self.plugin
        runner = hydra_runner(context, task, master)
        LAUNCHED.answers = Search(context.config_loader, master, runner).run()
