"""The files that a swept command adds to its run's folder. See docs/formats.md."""

import os
from itertools import count
from pathlib import Path

from repro.store.run_folder import RESULT, RunFolder, find_runs

OUTPUT = "output.log"
"""All that the command printed."""
OUT = "out"
"""The folder that `{out}` names, which is the command's own."""
RECORDED = "recorded"
"""Where a Recorder in the command writes. The sweep copies its records to the run's logs."""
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
        earlier = (output.with_stem(f"{output.stem}-{number}") for number in count(1))
        output.rename(next(path for path in earlier if not path.exists()))
    for run in recorded_runs(folder):  # a Recorder would refuse a finished run
        (run.path / RESULT).unlink(missing_ok=True)
    (folder.path / OUT).mkdir(exist_ok=True)
