"""The body of our Hydra launcher: trains a sweep in stacks, here or as jobs of a cluster."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from repro.analysis.series import number
from repro.config.compose import job_configs
from repro.config.grid import compose_jobs, is_grid, make_current
from repro.config.identity import digest
from repro.config.overrides import quote_path
from repro.config.parse import parse_config
from repro.config.schema import Config
from repro.errors import RunsFailed, UserError
from repro.files.writing import read_json, write_json
from repro.sweep.cells import Cell, make_cells, register
from repro.sweep.cluster import await_earlier_jobs, awaiting_every_job, is_slurm
from repro.sweep.conclusion import conclude, objective, raise_failures, tracked
from repro.sweep.execute import execute, log_speeds, unfinished
from repro.sweep.heartbeat import in_charge_of
from repro.sweep.machine import Machine, cluster_node, this_machine
from repro.sweep.stacking import as_stack, form_stacks, lease_workers
from repro.text import counted
from repro.tracking.launch import log_in

log = logging.getLogger(__name__)

STACK_FILE_FORMAT = 1
GPU_REQUESTS = ("gpus_per_node", "gpus_per_task", "gres")

# A search launches a few cells at a time. The command reports on them all at its end.
searched: list[Cell] = []


def target_machine(launcher: DictConfig | None) -> Machine:
    if launcher is None or not is_slurm(launcher):
        return this_machine()
    return cluster_node(has_gpu=any(launcher.get(key) for key in GPU_REQUESTS))


def launch(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    jobs: Sequence[Sequence[str]],
    first_number: int = 0,
) -> list[JobReturn]:
    """Trains a batch of Hydra's jobs, and returns each one's final loss or failure."""
    submit = master.hydra.launcher.get("submit")
    machine = target_machine(submit)
    # All at once, so that editing a YAML file cannot change a sweep under way.
    cells = make_cells(job_configs(context.config_loader, master, jobs, first_number), machine)
    register(cells)
    Path(master.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
    stacks = form_stacks(cells, machine)
    untrained = [cell.folder for stack in unfinished(stacks) for cell in stack]
    returns = [JobReturn(overrides=list(job)) for job in jobs]
    # A launcher that we submit to calls the callbacks itself, in each of its jobs.
    with job_callbacks(context, task, master, returns if submit is None else [], first_number):
        if submit is None:
            execute(stacks, lease_workers(stacks, machine))
        else:
            log_in(tracked(cells))
            with in_charge_of(cells):
                await_earlier_jobs(submit, cells)
                if left := unfinished(stacks):
                    _submit(context, task, master, jobs[0], left)
        for job, cell in zip(returns, cells, strict=True):
            try:
                raise_failures([cell])
                job.status, job.return_value = JobStatus.COMPLETED, objective(cell)
            except RunsFailed as error:
                job.status, job.return_value = JobStatus.FAILED, error
    if is_grid(master):
        log_speeds(untrained)
        conclude(cells, {cell.out_dir for cell in cells})
    else:
        searched.extend(cells)
    return returns


def _submit(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    any_job: Sequence[str],
    stacks: list[list[Cell]],
) -> None:
    """Submits a job for each stack, with a file of its cells' resolved configs."""
    folder = Path(master.hydra.sweep.dir).absolute() / "stacks"
    folder.mkdir(exist_ok=True)
    jobs = []
    for stack in stacks:
        configs = [cell.config.sections for cell in stack]
        path = folder / f"{digest(configs)}.json"
        write_json(path, {"format": STACK_FILE_FORMAT, "configs": configs})
        jobs.append([*any_job, quote_path(f"run.stack_file={path}")])
    inner = OmegaConf.create(master)
    with flag_override(inner.hydra, ["readonly", "struct"], False):
        inner.hydra.launcher = master.hydra.launcher.submit
    log.info("Submitting %s, one for each stack of runs.", counted(len(jobs), "job"))
    cells = [cell for stack in stacks for cell in stack]
    # Failed runs are listed once the report is built.
    with suppress(RunsFailed), awaiting_every_job(inner.hydra.launcher, cells):
        Plugins.instance().instantiate_launcher(context, task, inner).launch(jobs, 0)


def train_job(config: Config, is_whole_command: bool = False) -> float:
    """Trains one config, or the stack in its `run.stack_file`."""
    configs = [config]
    if config.run.stack_file is not None:
        stored = read_json(Path(config.run.stack_file), STACK_FILE_FORMAT)
        if stored is None:
            raise UserError(
                f"{config.run.stack_file} is missing or damaged. Submit the sweep again."
            )
        configs = [parse_config(values) for values in stored["configs"]]
    cells = make_cells(configs, this_machine())
    register(cells)
    untrained = [cell.folder for stack in unfinished([cells]) for cell in stack]
    execute([as_stack(cells)], lease_workers([cells], this_machine()), is_whole_command)
    raise_failures(cells)
    for cell in cells:
        print(f"{cell.folder.path}: final loss {number(cell.folder.result().final_loss):.4f}")
    log_speeds(untrained)
    return objective(cells[0])


@contextmanager
def job_callbacks(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    returns: Sequence[JobReturn],
    first_number: int,
) -> Iterator[None]:
    """Calls Hydra's callbacks: every job's start before the block, and its end after it."""
    jobs = [job.overrides or [] for job in returns] if master.hydra.callbacks else []
    shared = compose_jobs(context.config_loader, master, jobs, first_number)
    started = [(copy.deepcopy(config), job) for config, job in zip(shared, returns, strict=False)]
    for config, job in started:
        make_current(config)
        output_dir = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir)).absolute()
        output_dir.mkdir(parents=True, exist_ok=True)
        config.hydra.runtime.output_dir = str(output_dir)
        job.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        job.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
        job.working_dir, job.task_name = os.getcwd(), config.hydra.job.name
        context.callbacks.on_job_start(config=config, task_function=task)
    yield
    for config, job in started:
        make_current(config)
        context.callbacks.on_job_end(config=config, job_return=job)
