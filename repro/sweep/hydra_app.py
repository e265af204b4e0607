"""Runs training as a Hydra app, with our checks before it and the report after it."""

import importlib
import sys
from contextlib import nullcontext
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
from repro.config.grid import count_cells, is_grid, is_search, is_stacking
from repro.config.overrides import quote
from repro.errors import Interrupted, RunsFailed
from repro.files.writing import ensure_writable
from repro.search.setting import Answer
from repro.sweep.in_job import end_interrupted_job, reveal_gpus
from repro.terminal import show_logs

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
    from repro.sweep.local import LocalRunner
    from repro.sweep.registration import register

    register(LocalRunner().plan([compose.to_config(compose.compose(loader, overrides))]))
    run_hydra()


def run_sweep(loader: ConfigLoader, master: DictConfig, overrides: list[str]) -> list[Answer]:
    """Runs a multirun, and returns the answers if it is a search.

    Our launcher checks and concludes a grid itself; for any other sweep, this does.
    """
    if is_grid(master):
        with compose.clear_errors():
            count_cells(loader, master)

    from repro.sweep.conclusion import conclude
    from repro.sweep.jobs import JobPerRun
    from repro.sweep.launcher import LAUNCHED, command_of
    from repro.sweep.search_rounds import check_options, conclude_search
    from repro.sweep.speeds import log_speeds

    if is_search(master):
        check_options(master.hydra.sweeper)
    out_dir, sweep_dir, pinned = _folders(master)
    LAUNCHED.runners, LAUNCHED.answers = [], []
    if is_grid(master) and is_stacking(master):
        run_hydra(*pinned, f"hydra.sweeper._target_={UNCHECKED_SWEEPER}")
        return []
    if is_grid(master):
        runner = JobPerRun(master.hydra.launcher, lambda *_: run_hydra(*pinned))
        cells = runner.run(compose.expand(loader, overrides), command_of(master))
    else:
        _run_sweeper(master, out_dir, pinned)
        cells = [cell for each in LAUNCHED.runners for cell in each.cells]
        log_speeds({cell.folder for each in LAUNCHED.runners for cell in each.trained})
    out_dirs = {cell.out_dir for cell in cells} or {out_dir}
    if is_search(master):
        conclude_search(cells, out_dirs, LAUNCHED.answers, master.hydra.sweeper.margin)
        return LAUNCHED.answers
    conclude(cells, out_dirs)
    if not is_grid(master) and (best := sweep_dir / "optimization_results.yaml").exists():
        print(f"{best}:\n{best.read_text()}")
    return []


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


def _run_sweeper(master: DictConfig, out_dir: Path, pinned: list[str]) -> None:
    """Runs a sweeper that chooses its runs as it goes: our search, or another such as Optuna's."""
    from repro.sweep.cluster import awaiting_every_job
    from repro.sweep.heartbeat import searching
    from repro.sweep.launcher import LAUNCHED
    from repro.sweep.optuna_study import resume_search

    # Another sweeper calls another launcher directly, with no Runner of ours between them.
    waiting = nullcontext() if is_search(master) else awaiting_every_job(master.hydra.launcher, [])
    try:
        with searching(out_dir), waiting:
            run_hydra(*pinned, *resume_search(master.hydra.sweeper))
    except RunsFailed:
        if not LAUNCHED.runners:  # else the report comes first, and then the failed runs
            raise


def run_hydra(*last_overrides: str) -> None:
    """Starts Hydra on the command line's arguments, followed by these overrides."""
    overrides = get_args_parser().parse_args().overrides
    after = 1 + len(overrides)
    sys.argv[after:after] = last_overrides
    # Hydra's own scan cannot see into an editable install.
    plugins = Plugins.instance()
    # That scan also reloads Hydra's modules, so ours must be reloaded to inherit from the new ones.
    ours = importlib.reload(sys.modules[StackLauncher.__module__])
    plugins.register(ours.StackLauncher)
    plugins.register(ours.UncheckedBasicSweeper)
    plugins.register(ours.SearchSweeper)
    with compose.clear_errors():
        hydra.main(compose.CONFIG_PATH, compose.CONFIG_NAME, version_base="1.3")(run_job)()
