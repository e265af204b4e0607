"""Runs the mirror in a process of its own, so that wandb can neither block nor crash training.

The mirror answers with events, each a JSON list on a line:

    ["ready", destinations]     it has logged in
    ["arrived", name]           wandb has all that there is of this run
    ["failed", name, reason]    without a name, it could not log in
    ["stop", name]              someone pressed this run's Stop button
    ["progress"]                it is at work
"""

import dataclasses
import json
import logging
import math
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from repro.config.schema import WandbConfig
from repro.iterables import group
from repro.store.run_folder import RunFolder
from repro.text import listed, printable

log = logging.getLogger(__name__)

SECONDS_FOR_LOGIN, SECONDS_AFTER_INTERRUPT, SECONDS_BETWEEN_UPDATES = 30.0, 20.0, 10.0
MAX_REASONS = 3
# -P: a wandb/ folder in the working directory must not shadow the package.
MIRROR_COMMAND = [sys.executable, "-P", "-m", "repro.tracking.mirror"]
DEFAULT_PROJECT = "repro"
REPORT = "summary"
"""The name of the wandb run that holds the report."""

Task = Literal["log in", "follow", "send"]
Tracked = tuple[RunFolder, WandbConfig]


class _Mirror:
    """Starts the mirror process, and passes on to the user what it says."""

    def __init__(
        self, out_dir: Path, runs: Sequence[Tracked], config: WandbConfig, task: Task, **order: Any
    ) -> None:
        self.out_dir, self.config, self.task = out_dir, config, task
        self._missing = set() if task == "log in" else {folder.path.name for folder, _ in runs}
        self._missing |= {REPORT} if task == "send" else set()
        self._reasons: set[str] = set()
        self._answered, self._progressed = threading.Event(), time.monotonic()
        order |= {
            "task": task,
            "out_dir": str(out_dir),
            "config": dataclasses.asdict(config),
            "runs": [(str(folder.path), dataclasses.asdict(own)) for folder, own in runs],
        }
        self._process: subprocess.Popen[bytes] | None = None
        try:
            with (out_dir / "wandb.log").open("ab") as output:
                self._process = subprocess.Popen(
                    MIRROR_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output,
                    start_new_session=True,
                )  # fmt: skip
            assert self._process.stdin
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()
        except OSError as error:
            self._on_event("failed", None, f"The mirror did not start: {error}")
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in (self._process and self._process.stdout) or ():
            with suppress(ValueError):  # such as a print of a module that Python loads at its start
                self._on_event(*json.loads(line))
        self._answered.set()

    def _on_event(self, kind: str, subject: Any = None, reason: str = "") -> None:
        if kind != "failed":
            self._progressed = time.monotonic()
        if kind == "ready":
            log.info("wandb: sending to %s.", printable(listed(subject, 3)))
        elif kind == "arrived":
            self._missing.discard(subject)
        elif kind == "stop":
            log.warning("wandb's Stop button does not reach %s, which trains on.", subject)
        elif kind == "failed" and reason not in self._reasons and len(self._reasons) < MAX_REASONS:
            self._reasons.add(reason)
            log.warning("wandb is not getting %s. %s", subject or "this sweep", printable(reason))
        self._answered.set()

    def await_login(self) -> None:
        seconds = min(SECONDS_FOR_LOGIN, self.config.timeout_seconds)
        if self.config.mode == "online" and not self._answered.wait(seconds):
            log.warning("wandb has not answered the login in %g s.", seconds)

    def close(self, limit: float = math.inf) -> bool:
        """Tells the mirror to finish, and waits for as long as it makes progress, up to `limit`.

        Names the runs that did not arrive, and returns whether all did.
        """
        try:
            if self._process and self._process.stdin:
                with suppress(OSError):
                    self._process.stdin.close()
                self._wait(limit)
        finally:
            if self._process:
                self._process.kill()
                self._process.wait()
            if missing := sorted(self._missing.copy()):
                log.warning(
                    "%d run(s) did not arrive in wandb: %s. The results are safe, and `repro sync "
                    "%s` sends the rest. %s has the details.", len(missing), listed(missing),
                    shlex.quote(str(self.out_dir)), self.out_dir / "wandb.log",
                )  # fmt: skip
        return not missing

    def _wait(self, limit: float) -> None:
        began = updated = self._progressed = time.monotonic()
        while self._listener.is_alive():
            now = time.monotonic()
            if now > min(began + limit, self._progressed + self.config.timeout_seconds):
                return
            if self._missing and now > updated + SECONDS_BETWEEN_UPDATES:
                log.info("wandb: %d run(s) still to send.", len(self._missing))
                updated = now
            self._listener.join(0.1)


def is_switched_off() -> bool:
    return os.environ.get("WANDB_MODE") == "disabled"


def enabled(runs: Sequence[Tracked]) -> list[Tracked]:
    """Returns the runs that are to be mirrored."""
    return [run for run in runs if run[1].mode != "disabled" and not is_switched_off()]


@contextmanager
def mirrored(runs: Sequence[Tracked], answers_agent: bool = False) -> Iterator[None]:
    """Logs in, and follows the folders while the block runs.

    With `answers_agent`, the one run takes the place that `wandb agent` has made for this command.
    """
    with ExitStack() as mirrors:
        for out_dir, its_runs in _by_sweep(runs):
            mirror = _Mirror(
                out_dir, its_runs, its_runs[0][1], "follow", answers_agent=answers_agent
            )
            mirrors.enter_context(_closing(mirror))
            mirror.await_login()
        yield


@contextmanager
def _closing(mirror: _Mirror) -> Iterator[None]:
    limit = SECONDS_AFTER_INTERRUPT
    try:
        yield
        limit = math.inf
    finally:
        mirror.close(limit)


def log_in(runs: Sequence[Tracked]) -> None:
    """Shows a failed login, and records the destinations, before jobs mirror these runs."""
    for out_dir, its_runs in _by_sweep(runs):
        _Mirror(out_dir, its_runs, its_runs[0][1], "log in").close()


def _by_sweep(runs: Sequence[Tracked]) -> list[tuple[Path, list[Tracked]]]:
    found = group(enabled(runs), lambda run: run[0].path.parents[1])
    return [(same[0][0].path.parents[1], same) for same in found]


def send(
    out_dir: Path,
    runs: Sequence[Tracked],
    config: WandbConfig,
    force: bool = False,
    answers_agent: bool = False,
    final_loss: float | None = None,
) -> bool:
    """Sends runs that have ended, and then the folder's report. Returns whether all arrived.

    A run with a receipt is skipped, unless its verdict has changed or `force` is set. With
    `answers_agent`, the report and `final_loss` go to the run that `wandb agent` has made.
    """
    order = {"force": force, "answers_agent": answers_agent, "final_loss": final_loss}
    return _Mirror(out_dir, runs, config, "send", **order).close()
