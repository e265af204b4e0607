"""The body of our Hydra launcher, and of each job: both hand Hydra's configs to a Runner."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from repro.analysis.series import number
from repro.analysis.statements import trouble
from repro.config.compose import job_configs
from repro.config.grid import (
    compose_jobs,
    is_search,
    is_stacking,
    make_current,
    typed_overrides,
)
from repro.config.schema import Config
from repro.errors import RunsFailed
from repro.search.setting import Answer
from repro.store.stack_files import read_stack_file
from repro.store.sweep_record import Command
from repro.sweep.command_runner import CommandRunner, OneTrialRunner
from repro.sweep.conclusion import objective, raise_failures
from repro.sweep.jobs import JobPerRun, JobPerStack
from repro.sweep.local import LocalRunner, OneStackRunner
from repro.sweep.planned import PlannedRun
from repro.sweep.runner import Runner
from repro.sweep.speeds import log_speeds


@dataclass
class Launched:
    """What the command's Hydra plugins have done. Hydra has no way to return it."""

    runners: list[Runner] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)


LAUNCHED = Launched()


def command_of(master: DictConfig) -> Command:
    return Command(typed_overrides(master.hydra), is_search(master))


def hydra_runner(context: HydraContext, task: TaskFunction, master: DictConfig) -> Runner:
    """Returns the Runner for the launcher that the command names."""
    runner: Runner
    if not is_stacking(master):
        launcher = Plugins.instance().instantiate_launcher(context, task, master)
        runner = JobPerRun(master.hydra.launcher, launcher.launch)
    elif master.hydra.launcher.get("submit") is not None:
        runner = JobPerStack(context, task, master)
    else:
        runner = WithCallbacks(context, task, master)
    LAUNCHED.runners.append(runner)
    return runner


def launch(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    jobs: Sequence[Sequence[str]],
    first_number: int = 0,
) -> list[JobReturn]:
    """Trains a batch of Hydra's jobs, and returns each one's final loss or failure."""
    runner = hydra_runner(context, task, master)
    # All at once, so that editing a YAML file cannot change a sweep under way.
    configs = job_configs(context.config_loader, master, jobs, first_number)
    cells = runner.run(configs, command_of(master))
    return [_filled(JobReturn(), cell) for cell in cells]


def _filled(job: JobReturn, cell: PlannedRun) -> JobReturn:
    job.overrides = list(cell.config.job.overrides)
    try:
        raise_failures([cell])
        job.status, job.return_value = JobStatus.COMPLETED, objective(cell)
    except RunsFailed as error:
        job.status, job.return_value = JobStatus.FAILED, error
    return job


def local_runner(has_command: bool) -> Runner[Any]:
    return CommandRunner() if has_command else LocalRunner()


class WithCallbacks(Runner[Any]):
    """Trains here, and calls Hydra's callbacks: every job's start first, and its end last."""

    def __init__(self, context: HydraContext, task: TaskFunction, master: DictConfig) -> None:
        super().__init__()
        self.context, self.task, self.master = context, task, master
        self._local = local_runner(bool(master.command.argv))

    def plan(self, configs: Sequence[Config]) -> list[Any]:
        return self._local.plan(configs)

    def train(self, cells: Sequence[PlannedRun]) -> None:
        started = [self._start(cell) for cell in cells] if self.master.hydra.callbacks else []
        self._local.train(cells)
        for (config, job), cell in zip(started, cells, strict=False):
            make_current(config)
            self.context.callbacks.on_job_end(config=config, job_return=_filled(job, cell))

    def _start(self, cell: PlannedRun) -> tuple[DictConfig, JobReturn]:
        overrides, job_number = cell.config.job
        (config,) = compose_jobs(self.context.config_loader, self.master, [overrides], job_number)
        make_current(config := copy.deepcopy(config))
        output_dir = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir)).absolute()
        output_dir.mkdir(parents=True, exist_ok=True)
        config.hydra.runtime.output_dir = str(output_dir)
        job = JobReturn(list(overrides), working_dir=os.getcwd(), task_name=config.hydra.job.name)
        job.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        job.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
        self.context.callbacks.on_job_start(config=config, task_function=self.task)
        return config, job


def train_job(config: Config, is_whole_command: bool = False) -> float:
    """Trains one config, or the stack in its `run.stack_file`."""
    stack_file = config.run.stack_file
    runner: Runner[Any] = OneStackRunner()
    if config.command.argv:
        runner = CommandRunner() if is_whole_command else OneTrialRunner()
    runner.is_whole_command = is_whole_command
    if stack_file is None:
        # A sweep's command has recorded its jobs already.
        command = Command(list(config.job.overrides)) if is_whole_command else None
        cells = runner.run([config], command)
    else:
        cells = runner.run(read_stack_file(Path(stack_file)))
    raise_failures(cells)
    for cell in cells:
        result = cell.folder.result()
        print(f"{cell.folder.path}: final loss {number(result.final_loss):.4f}")
        if said := trouble(result, cell.folder.logs()):
            print(f"  {said}")
    log_speeds(cell.folder for cell in runner.trained)
    return objective(cells[0])
