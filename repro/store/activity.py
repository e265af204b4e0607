"""What a process that works on a sweep leaves in its folder, so that others can see it at work.

A process removes its file when its work is done. A file that stays is that of one that stopped.
"""

import hashlib
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

import psutil
from pydantic import TypeAdapter, ValidationError

from repro.files.writing import children, read_json, write_json
from repro.store.run_folder import METRICS, RunFolder

ACTIVITY_FORMAT, PREFIX = 1, ".active-"
BEAT_SECONDS = 3.0
# An NFS client can show a file as it was a minute ago.
SILENT_SECONDS = 120.0
# A Recorder writes only when its loop takes a step, and that loop may be evaluating.
RECORDER_SILENT_SECONDS = 600.0

Duty = Literal["command", "trainer", "recorder"]
"""A command has others train its runs, a trainer trains them, and a Recorder logs someone's."""


@cache
def this_host() -> str:
    """Returns a key that is equal where process ids mean the same. It reveals no host's name."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:12]


@dataclass
class Activity:
    """One process's work on the runs that it names by their folders. Times are Unix times."""

    role: Duty
    runs: list[str]
    adds_runs: bool = False
    """Whether it chooses further runs as it goes, as a search does."""
    begun: dict[str, str] = field(default_factory=dict)
    """The runs that a worker has taken, as `starting`, `compiling` or `training`."""
    run_seconds_left: dict[str, float] = field(default_factory=dict)
    seconds_left: float | None = None
    is_lower_bound: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    host: str = field(default_factory=this_host)
    pid: int = field(default_factory=os.getpid)
    began: float = field(default_factory=time.time)
    written: float = 0.0
    has_stopped: bool = False

    def process_exists(self) -> bool | None:
        """Tells whether the process still exists. None on another host, where nothing can."""
        if self.host != this_host():
            return None
        try:
            process = psutil.Process(self.pid)
            # A later process may have been given the same id. The clock can drift a little.
            is_same = process.create_time() < self.began + SILENT_SECONDS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            # Some clusters hide other users' processes.
            return None if psutil.pid_exists(self.pid) else False
        except psutil.AccessDenied:
            return None


_ADAPTER = TypeAdapter(Activity)


def write_activity(out_dir: Path, activity: Activity) -> None:
    with suppress(OSError):  # not worth a run
        values = {**vars(activity), "written": time.time()}
        write_json(_path(out_dir, activity), {"format": ACTIVITY_FORMAT, **values})


def mark_stopped(out_dir: Path, activity: Activity) -> None:
    write_activity(out_dir, replace(activity, has_stopped=True))


def remove_activity(out_dir: Path, activity: Activity) -> None:
    with suppress(OSError):
        _path(out_dir, activity).unlink()


def read_activities(out_dir: Path) -> list[Activity]:
    found = []
    for path in children(out_dir):
        if path.name.startswith(PREFIX):
            with suppress(ValidationError, OSError):
                activity = _ADAPTER.validate_python(read_json(path, ACTIVITY_FORMAT))
                found += [activity] if path == _path(out_dir, activity) else []
    return found


def is_at_work(out_dir: Path, activity: Activity) -> bool:
    """Tells whether the process is still there. On another host, only its last write can."""
    if activity.has_stopped or (exists := activity.process_exists()) is False:
        return False
    if activity.role != "recorder":
        return time.time() - activity.written < SILENT_SECONDS
    # A Recorder does not renew its file, but logs every step.
    steps = (RunFolder(out_dir / "runs" / run).changed_at(METRICS) for run in activity.runs)
    return exists or time.time() - max([activity.written, *steps]) < RECORDER_SILENT_SECONDS


def take_over(out_dir: Path, activity: Activity) -> None:
    """Writes the activity, and removes those of stopped processes whose work it takes over."""
    write_activity(out_dir, activity)
    with suppress(OSError):
        for old in read_activities(out_dir):
            others = (RunFolder(out_dir / "runs" / run) for run in {*old.runs} - {*activity.runs})
            if not is_at_work(out_dir, old) and all(run.result().is_finished for run in others):
                remove_activity(out_dir, old)


def _path(out_dir: Path, activity: Activity) -> Path:
    return out_dir / f"{PREFIX}{activity.id}.json"
