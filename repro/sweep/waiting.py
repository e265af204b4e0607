"""Waits for a cluster's jobs, and shows how far their runs have come."""

import logging
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from repro.analysis.status import headline, read_status
from repro.sweep.planned import PlannedRun

log = logging.getLogger(__name__)

# Slurm is asked less and less often, since a whole cluster shares its controller.
MIN_POLL_SECONDS, MAX_POLL_SECONDS, SECONDS_BETWEEN_UPDATES = 0.5, 30.0, 30.0
UNKNOWN = "unknown"

States = dict[str, str]
"""The state of each job that has not ended, by its id."""


class Queue:
    """Asks `squeue` about one user's jobs. Unlike `sacct`, it needs no accounting database."""

    def __init__(self, user_id: int, clusters: str | None = None) -> None:
        self._options = [f"--user={user_id}", *[f"--clusters={clusters}"] * bool(clusters)]
        self._is_down = False

    def states(self, jobs: Collection[str]) -> States:
        command = ["squeue", "--all", "--array", "--noheader", "--format=%i %T"]
        # A filter such as SQUEUE_PARTITION would make a job seem to have ended.
        unfiltered = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        answer = subprocess.run(
            [*command, *self._options], env=unfiltered, capture_output=True, text=True
        )
        if answer.returncode and not self._is_down:
            log.warning("squeue fails, and is asked until it answers: %s", answer.stderr.strip())
        self._is_down = answer.returncode != 0
        if self._is_down:
            return dict.fromkeys(jobs, UNKNOWN)
        found = dict(line.split()[:2] for line in answer.stdout.splitlines() if line.strip())
        return {job: found[job].lower() for job in jobs if job in found}


def wait_for(states: Callable[[], States], cells: Sequence[PlannedRun]) -> None:
    """Returns once `states` is empty. Until then, logs a line whenever there is news."""
    began = time.monotonic()
    shown, shown_at = ("", ""), began
    while left := states():
        jobs = ", ".join(f"{n} {state}" for state, n in sorted(Counter(left.values()).items()))
        now = time.monotonic()
        # A longer wait gets fewer lines.
        gap = min(SECONDS_BETWEEN_UPDATES, (now - began) / 4) * (1 + (now - began) // 3600)
        if jobs != shown[0] or now > shown_at + gap:
            runs = f" {headline(read_status([cell.folder for cell in cells]))}" if cells else ""
            if (jobs, runs) != shown:
                log.info("Jobs: %s.%s", jobs, runs)
                shown, shown_at = (jobs, runs), now
        time.sleep(min(max(MIN_POLL_SECONDS, (now - began) / 20), MAX_POLL_SECONDS))
