"""The training loop. It waits for the device every 10 steps, and reports to each run's log."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol

from repro.config.schema import Config
from repro.training.signals import Record
from repro.training.step import Arrays, Stack

# A run ends early only at a multiple of this, so an interruption never changes where.
CHECK_EVERY = 10


class RunLog(Protocol):
    """What the loop reports about one run, and asks about it."""

    def start(self, init_loss: float) -> None: ...
    def log_steps(self, rows: list[Record]) -> None: ...
    def log_probe(self, record: Record) -> None: ...
    def loss_jumped_after(self, step: int) -> bool: ...
    def should_stop(self) -> bool: ...
    def checkpoint(self, step: int, arrays: Arrays) -> None: ...
    def finish(self, final_loss: float, arrays: Callable[[], Arrays]) -> None: ...


def train(
    stack: Stack, logs: Sequence[RunLog], stop_requested: Callable[[], bool], min_runs: int = 1
) -> list[int]:
    """Trains until fewer than `min_runs` are left, and returns the rows of those runs.

    If a stop is requested, it saves checkpoints and returns none.
    """
    config, live = stack.config, dict(enumerate(logs))
    if stack.step == 0:
        for log, init_loss in zip(logs, stack.evaluate(), strict=False):
            log.start(init_loss)
        for log, record in zip(logs, stack.probe() if config.probe.enabled else (), strict=False):
            log.log_probe({"step": 0, **record})

    unread, saved_at = [], time.monotonic()
    while len(live) >= min_runs:
        unread.append(stack.train_step())
        step, stopping = stack.step, stop_requested()
        is_overdue = time.monotonic() - saved_at >= config.run.checkpoint_seconds
        saving = stopping or is_overdue or step in config.run.snapshot_steps
        if saving or step % CHECK_EVERY == 0 or _probes(config, step) or _validates(config, step):
            rows, unread = stack.read(unread), []
            live = _review(stack, live, rows)
        if saving:
            for run, log in live.items():
                log.checkpoint(step, stack.export(run))
            saved_at = time.monotonic()
        if stopping:
            return []
    return list(live)


def _review(stack: Stack, live: dict[int, RunLog], by_run: list[list[Record]]) -> dict[int, RunLog]:
    """Logs the latest steps, probes and finishes the runs that are due, and returns the others."""
    config, step, going_on = stack.config, stack.step, {}
    # Each covers the whole stack, so it is computed at most once.
    val_losses, probes = cache(stack.evaluate), cache(stack.probe)
    for run, log in live.items():
        # A run's weights freeze at its first non-finite step, so its later rows mean nothing.
        broken = [at for at, row in enumerate(by_run[run]) if not is_finite(row)]
        rows = by_run[run][: broken[0] + 1] if broken else by_run[run]
        if _validates(config, step) and rows[-1]["step"] == step:
            rows[-1]["val_loss"] = val_losses()[run]
        log.log_steps(rows)

        is_check = step % CHECK_EVERY == 0
        ends = broken or step == config.train.steps or (is_check and log.should_stop())
        has_jumped = is_check and log.loss_jumped_after(step - CHECK_EVERY)
        if config.probe.enabled and (ends or has_jumped or _probes(config, step)):
            log.log_probe({"step": rows[-1]["step"], **probes()[run]})
        if ends:
            log.finish(math.nan if broken else val_losses()[run], partial(stack.export, run))
        else:
            going_on[run] = log
    return going_on


def _probes(config: Config, step: int) -> bool:
    return step == config.train.steps or (config.probe.enabled and step % config.probe_every == 0)


def _validates(config: Config, step: int) -> bool:
    return config.train.eval_every is not None and step % config.train.eval_every == 0


def is_finite(row: Record) -> bool:
    return math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"])
