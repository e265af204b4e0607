"""The files that a swept command adds to its run's folder. See docs/formats.md."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from repro.store.run_folder import RESULT, RunFolder, find_runs
from repro.store.sweep_record import forget_runs

OUTPUT = "output.log"
"""All that the command printed."""
OUT = "out"
"""The folder that `{out}` names, which is the command's own."""
RECORDED = "recorded"
"""Where a Recorder in the command writes. The sweep copies its records to the run's logs."""
REFUSED = "refused"
"""Beside `runs`: the trials that a sweep stopped at, since they printed no loss."""
RUN_VARIABLE = "REPRO_RUN"
"""Tells a command the folder of its run."""


def recorder_out_dir(given: str | Path) -> Path:
    """Returns where a Recorder writes: in the run's folder, if a sweep started this process."""
    run = os.environ.get(RUN_VARIABLE)
    return Path(run, RECORDED) if run else Path(given)


def recorded_runs(folder: RunFolder) -> list[RunFolder]:
    return [run for run in find_runs(folder.path / RECORDED) if run.header()]


def begin_attempt(folder: RunFolder) -> None:
    """Forgets how the last attempt ended. Its output and `{out}` stay, so a command can resume."""
    folder.rewind(folder.sync_logs())
    if (output := folder.path / OUTPUT).exists():
        output.rename(_first_free(output.with_stem(f"{output.stem}-{n}") for n in count(1)))
    for run in recorded_runs(folder):  # a Recorder would refuse a finished run
        (run.path / RESULT).unlink(missing_ok=True)
    (folder.path / OUT).mkdir(exist_ok=True)


def withdraw(folders: Sequence[RunFolder]) -> None:
    """Takes runs out of their sweep. One whose command has run is kept beside it."""
    for folder in folders:
        out_dir, name = folder.path.parents[1], folder.path.name
        with suppress(Timeout), FileLock(folder.lock_path, timeout=0):
            if (folder.path / OUTPUT).exists():
                (out_dir / REFUSED).mkdir(exist_ok=True)
                folder.path.rename(_first_free(out_dir / REFUSED / f"{name}-{n}" for n in count(1)))
            else:
                shutil.rmtree(folder.path)
            forget_runs(out_dir, [name])


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not path.exists())
