"""Hydra's job callbacks, for jobs that train together."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.utils import JobReturn
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from repro.config.grid import compose_jobs, make_current


@contextmanager
def job_callbacks(
    context: HydraContext,
    task: TaskFunction,
    master: DictConfig,
    returns: Sequence[JobReturn],
    first_number: int,
) -> Iterator[None]:
    """Every job starts before the block, which fills in `returns`, and ends after it."""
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
