"""Runs training as a Hydra app, with our checks before it."""

import importlib
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra._internal.utils import _run_hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from hydra_plugins.repro_stack import StackLauncher, UncheckedBasicSweeper
from repro.config import compose
from repro.config.command import check_distinct
from repro.config.grid import count_cells, grid_jobs, is_grid, is_search, is_stacking
from repro.config.overrides import quote
from repro.errors import Interrupted, RunsFailed
from repro.files.writing import ensure_writable
from repro.search.setting import Answer, Goal
from repro.sweep.in_job import end_interrupted_job, reveal_gpus
from repro.sweep.planned import PlannedRun
from repro.terminal import show_logs

UNCHECKED_SWEEPER = f"{UncheckedBasicSweeper.__module__}.{UncheckedBasicSweeper.__name__}"


@dataclass(frozen=True)
class Swept:
    """What a multirun asked for, and what its sweeper found."""

    cells: list[PlannedRun]
    out_dirs: set[Path]
    goal: Goal | None
    """That of our search, if it was one."""
    answers: list[Answer]
    best: str
    """What another sweeper, such as Optuna's, says of its best trial."""


def run_job(composed: DictConfig) -> float:
    """Runs one Hydra job. Returns the final loss, for sweepers that optimise it."""
    job = HydraConfig.get()
    if "CUDA_VISIBLE_DEVICES" not in job.job.env_set:
        reveal_gpus(OmegaConf.select(job, "job.num", default=0))  # type: ignore[arg-type]

    from repro.sweep.launcher import train_job

    show_logs()
    try:
        config = compose.to_config(composed, job)  # type: ignore[arg-type]
        return train_job(config, is_whole_command=job.mode == RunMode.RUN)
    except Interrupted as stop:
        end_interrupted_job(stop)
        raise


def run_one(loader: ConfigLoader, overrides: list[str]) -> None:
    """Checks a single run before Hydra starts it, so that a mistake gets our message."""
    from repro.sweep.launcher import local_runner
    from repro.sweep.registration import register

    config = compose.to_config(compose.compose(loader, overrides))
    register(local_runner(bool(config.command.argv)).plan([config]))
    run_hydra(loader, overrides, RunMode.RUN)


def train_sweep(loader: ConfigLoader, overrides: list[str]) -> Swept:
    """Trains a multirun. The folders tell of runs that failed."""
    master = compose.compose(loader, overrides, multirun=True)
    with compose.clear_errors():
        if is_grid(master):
            count_cells(loader, master)
        elif is_search(master) and master.command.argv:  # a round may not show every seed
            jobs = grid_jobs(loader, master, without="optim.lr")
            check_distinct(compose.job_configs(loader, master, jobs))

    from repro.sweep.jobs import JobPerRun
    from repro.sweep.launcher import LAUNCHED, command_of
    from repro.sweep.search_rounds import goal_of
    from repro.sweep.speeds import log_speeds

    goal = goal_of(master.hydra.sweeper) if is_search(master) else None
    out_dir, sweep_dir, pinned = _folders(master)

    def launch(*last: str) -> None:
        run_hydra(loader, [*overrides, *pinned, *last], RunMode.MULTIRUN)

    LAUNCHED.runners, LAUNCHED.answers = [], []
    try:
        if not is_grid(master):
            _run_sweeper(master, out_dir, launch)
        elif is_stacking(master):
            launch(f"hydra.sweeper._target_={UNCHECKED_SWEEPER}")
        else:
            LAUNCHED.runners.append(JobPerRun(master.hydra.launcher, lambda *_: launch()))
            LAUNCHED.runners[0].run(compose.expand(loader, overrides), command_of(master))
    except RunsFailed:
        if not LAUNCHED.runners:  # else the report comes first, and then the failed runs
            raise
    cells = [cell for each in LAUNCHED.runners for cell in each.cells]
    log_speeds({cell.folder for each in LAUNCHED.runners for cell in each.trained})
    path = sweep_dir / "optimization_results.yaml"
    best = f"{path}:\n{path.read_text()}" if not (is_grid(master) or goal) and path.exists() else ""
    return Swept(cells, {c.out_dir for c in cells} or {out_dir}, goal, LAUNCHED.answers, best)


def _folders(master: DictConfig) -> tuple[Path, Path, list[str]]:
    """Makes the sweep's folder and Hydra's. Returns them, and any override that Hydra needs."""
    from repro.sweep.registration import OUT_DIR_FIX, check_links

    HydraConfig.instance().set_config(master)  # out_dir may refer to ${hydra:...}
    hydras_dir = OmegaConf.select(master, "hydra.sweep.dir", throw_on_resolution_failure=False)
    with read_write(master.hydra):
        master.hydra.job.num = master.hydra.job.id = 0
    HydraConfig.instance().set_config(master)
    with compose.clear_errors():
        out_dir = Path(str(master.out_dir)).expanduser()
        sweep_dir = Path(str(master.hydra.sweep.dir)).expanduser()
    check_links(out_dir)
    ensure_writable(out_dir, OUT_DIR_FIX)
    sweep_dir.mkdir(parents=True, exist_ok=True)
    # Hydra would take a `~` in out_dir literally, and has no job number outside a job.
    pinned = [] if hydras_dir == str(sweep_dir) else [f"hydra.sweep.dir={quote(str(sweep_dir))}"]
    return out_dir, sweep_dir, pinned


def _run_sweeper(master: DictConfig, out_dir: Path, launch: Callable[..., None]) -> None:
    """Runs a sweeper that chooses its runs as it goes: our search, or another such as Optuna's."""
    from repro.sweep.cluster import awaiting_every_job
    from repro.sweep.heartbeat import searching
    from repro.sweep.optuna_study import resume_search

    # Another sweeper calls another launcher directly, with no Runner of ours between them.
    waiting = nullcontext() if is_search(master) else awaiting_every_job(master.hydra.launcher, [])
    with searching(out_dir), waiting:
        launch(*resume_search(master.hydra.sweeper))


def run_hydra(loader: ConfigLoader, overrides: list[str], mode: RunMode) -> None:
    """Starts Hydra without its command line, which would print errors and exit."""
    _register_plugins()
    app = Hydra("repro", loader)
    with compose.clear_errors():
        start = app.run if mode == RunMode.RUN else app.multirun
        start(compose.CONFIG_NAME, run_job, [*overrides, f"hydra.mode={mode.name}"])


def show_only(args: Namespace, parser: ArgumentParser) -> None:
    """Lets Hydra answer a flag that trains nothing, such as --cfg."""
    _register_plugins()
    # Hydra would print its own tracebacks, where the command prints one message.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with compose.clear_errors():
        _run_hydra(args, parser, run_job, compose.CONFIG_PATH, compose.CONFIG_NAME)


def _register_plugins() -> None:
    # Hydra's own scan cannot see into an editable install.
    plugins = Plugins.instance()
    # That scan also reloads Hydra's modules, so ours must be reloaded to inherit from the new ones.
    ours = importlib.reload(sys.modules[StackLauncher.__module__])
    plugins.register(ours.StackLauncher)
    plugins.register(ours.UncheckedBasicSweeper)
    plugins.register(ours.SearchSweeper)
