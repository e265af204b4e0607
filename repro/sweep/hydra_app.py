"""Runs training as a Hydra app, with our checks before it and the report after it."""

import importlib
import sys
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from hydra_plugins.repro_stack import StackLauncher, UncheckedBasicSweeper
from repro.config import compose
from repro.config.grid import count_cells, is_grid, is_search
from repro.config.overrides import quote
from repro.errors import Interrupted, RunsFailed
from repro.files.writing import ensure_writable
from repro.search.setting import Answer
from repro.sweep.in_job import end_interrupted_job, reveal_gpus
from repro.terminal import show_logs

STACK_LAUNCHER = f"{StackLauncher.__module__}.{StackLauncher.__name__}"
UNCHECKED_SWEEPER = f"{UncheckedBasicSweeper.__module__}.{UncheckedBasicSweeper.__name__}"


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
    from repro.sweep.cells import make_cells, register
    from repro.sweep.machine import this_machine

    config = compose.to_config(compose.compose(loader, overrides))
    register(make_cells([config], this_machine()))
    run_hydra()


def run_sweep(loader: ConfigLoader, master: DictConfig, overrides: list[str]) -> list[Answer]:
    """Runs a multirun, and returns the answers if it is a search.

    Our launcher checks and concludes a grid itself; for any other, this does.
    """
    if is_grid(master):
        with compose.clear_errors():
            count_cells(loader, master)

    from repro.sweep import launcher
    from repro.sweep.cells import OUT_DIR_FIX, check_links, make_cells, register
    from repro.sweep.cluster import await_earlier_jobs, awaiting_every_job, is_slurm
    from repro.sweep.conclusion import conclude, tracked
    from repro.sweep.execute import log_speeds
    from repro.sweep.heartbeat import in_charge_of, searching
    from repro.sweep.optuna_study import resume_search
    from repro.sweep.search_rounds import check_options, conclude_search
    from repro.tracking.launch import log_in

    if is_search(master):
        check_options(master.hydra.sweeper)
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
    # Hydra would take a `~` in out_dir literally, and has no job number outside a job.
    pinned = [] if hydras_dir == str(sweep_dir) else [f"hydra.sweep.dir={quote(str(sweep_dir))}"]
    stacks = master.hydra.launcher._target_ == STACK_LAUNCHER
    if stacks and is_grid(master):
        run_hydra(*pinned, f"hydra.sweeper._target_={UNCHECKED_SWEEPER}")
        return []

    # Other launchers run one cell a job, and neither check a sweep first nor end it well.
    configs = compose.expand(loader, overrides) if is_grid(master) else []
    cells = make_cells(configs, launcher.target_machine(master.hydra.launcher))
    register(cells)
    sweep_dir.mkdir(parents=True, exist_ok=True)
    log_in(tracked(cells))
    with in_charge_of(cells) if is_grid(master) else searching(out_dir):
        await_earlier_jobs(master.hydra.launcher, cells)
        pinned += resume_search(master.hydra.sweeper)
        launcher.searched.clear()
        # Hydra's launchers would queue a job even for a finished run.
        has_work = not cells or not all(cell.folder.result().is_finished for cell in cells)
        try:
            if has_work or not is_slurm(master.hydra.launcher):
                with awaiting_every_job(master.hydra.launcher, cells):
                    run_hydra(*pinned)
        except RunsFailed:
            if not (cells or launcher.searched):
                raise
    cells += launcher.searched
    out_dirs = {cell.out_dir for cell in cells} or {out_dir}
    log_speeds({cell.folder for cell in launcher.searched})
    if is_search(master):
        return conclude_search(cells, out_dirs, sweep_dir, master.hydra.sweeper.margin)
    conclude(cells, out_dirs)
    if not is_grid(master) and (best := sweep_dir / "optimization_results.yaml").exists():
        print(f"{best}:\n{best.read_text()}")
    return []


def run_hydra(*last_overrides: str) -> None:
    """Starts Hydra on the command line's arguments, followed by these overrides."""
    overrides = get_args_parser().parse_args().overrides
    after = 1 + len(overrides)
    sys.argv[after:after] = last_overrides
    # Hydra's own scan cannot see into an editable install.
    plugins = Plugins.instance()
    # That scan runs Hydra's modules again, so classes from before it have stale bases.
    ours = importlib.reload(sys.modules[StackLauncher.__module__])
    plugins.register(ours.StackLauncher)
    plugins.register(ours.UncheckedBasicSweeper)
    plugins.register(ours.SearchSweeper)
    with compose.clear_errors():
        hydra.main(compose.CONFIG_PATH, compose.CONFIG_NAME, version_base="1.3")(run_job)()
