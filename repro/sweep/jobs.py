"""The Runners that hand runs to another of Hydra's launchers, such as Slurm's or joblib's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from repro.config.overrides import quote_path
from repro.config.schema import Config
from repro.errors import RunsFailed
from repro.store.stack_files import write_stack_file
from repro.sweep.cells import make_cells
from repro.sweep.cluster import await_earlier_jobs, awaiting_every_job, is_slurm
from repro.sweep.command_cells import make_command_cells
from repro.sweep.conclusion import tracked
from repro.sweep.heartbeat import in_charge_of
from repro.sweep.machine import cluster_node, this_machine
from repro.sweep.runner import Runner, unfinished, unfinished_stacks
from repro.sweep.stacking import form_stacks
from repro.text import counted
from repro.tracking.launch import log_in

log = logging.getLogger(__name__)

GPU_REQUESTS = ("gpus_per_node", "gpus_per_task", "gres")


class _JobRunner(Runner[Any]):
    def __init__(self, launcher: DictConfig) -> None:
        has_gpu = any(launcher.get(key) for key in GPU_REQUESTS)
        super().__init__(cluster_node(has_gpu) if is_slurm(launcher) else this_machine())
        self.launcher = launcher

    def plan(self, configs: Sequence[Config]) -> list[Any]:
        make = make_command_cells if configs[0].command.argv else make_cells
        return list(make(configs, self.machine))

    @contextmanager
    def _in_charge(self, cells: Sequence[Any]) -> Iterator[None]:
        log_in(tracked(cells))
        # The folders tell of failed runs, which are listed once the report is built.
        with in_charge_of(cells), suppress(RunsFailed):
            await_earlier_jobs(self.launcher, cells)
            yield


class JobPerRun(_JobRunner):
    """Gives each run its own job. `launch` takes their overrides and the first one's number."""

    def __init__(
        self, launcher: DictConfig, launch: Callable[[Sequence[Sequence[str]], int], object]
    ) -> None:
        super().__init__(launcher)
        self._launch = launch

    def train(self, cells: Sequence[Any]) -> None:
        with self._in_charge(cells):
            # Hydra's launchers would queue a job even for a finished run.
            if unfinished(cells) or not is_slurm(self.launcher):
                jobs = [cell.config.job for cell in cells]
                with awaiting_every_job(self.launcher, [[cell] for cell in cells]):
                    self._launch([job.overrides for job in jobs], jobs[0].number)


class JobPerStack(_JobRunner):
    """Submits a job for each stack, through the launcher in `hydra.launcher.submit`."""

    def __init__(self, context: HydraContext, task: TaskFunction, master: DictConfig) -> None:
        self.context, self.task, self.master = context, task, OmegaConf.create(master)
        with flag_override(self.master.hydra, ["readonly", "struct"], False):
            self.master.hydra.launcher = master.hydra.launcher.submit
        super().__init__(self.master.hydra.launcher)
        self._folder = Path(master.hydra.sweep.dir).absolute() / "stacks"

    def train(self, cells: Sequence[Any]) -> None:
        with self._in_charge(cells):
            if not (stacks := unfinished_stacks(self._stacks(cells))):
                return
            paths = [write_stack_file(self._folder, [c.config for c in stack]) for stack in stacks]
            # The file replaces the job's own config, which only has to compose.
            any_job = cells[0].config.job.overrides
            jobs = [[*any_job, quote_path(f"run.stack_file={path}")] for path in paths]
            log.info("Submitting %s, one for each stack of runs.", counted(len(jobs), "job"))
            launcher = Plugins.instance().instantiate_launcher(self.context, self.task, self.master)
            with awaiting_every_job(self.launcher, stacks):
                launcher.launch(jobs, 0)

    def _stacks(self, cells: Sequence[Any]) -> Sequence[Sequence[Any]]:
        if cells[0].config.command.argv:
            return [[cell] for cell in {cell.folder: cell for cell in cells}.values()]
        return form_stacks(cells, self.machine)
