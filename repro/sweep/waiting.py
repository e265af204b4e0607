"""Waits for a cluster's jobs, and shows how far their runs have come."""

import logging
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from repro.store.run_folder import METRICS, RunFolder
from repro.sweep.cells import Cell

log = logging.getLogger(__name__)

# Slurm is asked less and less often, since a whole cluster shares its controller.
MIN_POLL_SECONDS, MAX_POLL_SECONDS, SECONDS_BETWEEN_UPDATES = 0.5, 30.0, 30.0
UNKNOWN = "unknown"

States = dict[str, str]
"""The state of each job that has not ended, by its id."""


class Queue:
    """Asks `squeue` about one user's jobs. Unlike `sacct`, it needs no accounting database."""

    def __init__(self, user_id: int) -> None:
        self._user_id, self._is_down = user_id, False

    def states(self, jobs: Collection[str]) -> States:
        command = ["squeue", "--all", "--array", "--noheader", "--format=%i %T"]
        # A filter such as SQUEUE_PARTITION would make a job seem to have ended.
        unfiltered = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        answer = subprocess.run(
            [*command, f"--user={self._user_id}"], env=unfiltered, capture_output=True, text=True
        )
        if answer.returncode and not self._is_down:
            log.warning("squeue fails, and is asked until it answers: %s", answer.stderr.strip())
        self._is_down = answer.returncode != 0
        if self._is_down:
            return dict.fromkeys(jobs, UNKNOWN)
        found = dict(line.split()[:2] for line in answer.stdout.splitlines())
        return {job: found[job].lower() for job in jobs if job in found}


def wait_for(states: Callable[[], States], cells: Sequence[Cell]) -> None:
    """Returns once `states` is empty. Until then, logs a line whenever there is news."""
    progress, began = _Progress(cells), time.monotonic()
    shown, shown_at = ("", ""), began
    while left := states():
        jobs = ", ".join(f"{n} {state}" for state, n in sorted(Counter(left.values()).items()))
        news, now = (jobs, progress.text()), time.monotonic()
        # A longer wait gets fewer lines.
        gap = min(SECONDS_BETWEEN_UPDATES, (now - began) / 4) * (1 + (now - began) // 3600)
        if news != shown and (jobs != shown[0] or now > shown_at + gap):
            log.info("Jobs: %s.%s", *news)
            shown, shown_at = news, now
        time.sleep(min(max(MIN_POLL_SECONDS, (now - began) / 20), MAX_POLL_SECONDS))


class _Progress:
    """Follows the logs of runs that train elsewhere."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._steps = {cell.folder: cell.config.train.steps for cell in cells}
        self._reached = dict.fromkeys(self._steps, 0)
        self._offsets: dict[RunFolder, int] = dict.fromkeys(self._steps, 0)
        self._finished: set[RunFolder] = set()

    def text(self) -> str:
        for folder in self._steps.keys() - self._finished:
            if folder.result().is_finished:
                self._finished.add(folder)
                self._reached[folder] = self._steps[folder]
                continue
            records, offset = folder.read_from(METRICS, self._offsets[folder])
            # A resumed run cuts its log back, which is then read again from its start.
            size, _ = folder.log_state(METRICS) or (0, 0)
            self._offsets[folder] = offset if records or size == offset else 0
            if records:
                self._reached[folder] = records[-1]["step"]
        share = sum(self._reached.values()) / max(1, sum(self._steps.values()))
        finished = f"{len(self._finished)} of {len(self._steps)} finished"
        return f" Runs: {finished}, {share:.0%} of their steps." if self._steps else ""
