"""Estimates what trials cost, chooses those that a budget buys, and stops when it is spent."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from repro.cure.trials import Trial
from repro.errors import Interrupted
from repro.sweep.assembly import width_for
from repro.sweep.estimate import compile_seconds, time_stacks
from repro.sweep.local import LocalRunner
from repro.sweep.signals import stop_signals
from repro.sweep.worker import on_workers
from repro.text import duration

log = logging.getLogger(__name__)

TIMED_RUNS = 4


def choose_trials(plan: Sequence[Trial], budget: float | None, most: int | None) -> list[Trial]:
    """Logs what the unfinished trials cost, and returns those that fit the budget."""
    left = [trial for trial in plan if not trial.is_finished]
    if not left:
        return []
    costs = running_costs(left)
    log.info(
        "The experiment has %d runs. The %d left to train will take about %s.",
        len(plan), len(left), duration(costs[-1]),
    )  # fmt: skip
    # At least one, which the next command resumes if the time runs out.
    fitting = max(1, sum(budget is None or cost <= budget for cost in costs[:most]))
    if fitting < len(left):
        log.info("The budget covers the first %d, about %s.", fitting, duration(costs[fitting - 1]))
    return left[:fitting]


def running_costs(trials: Sequence[Trial]) -> list[float]:
    """Estimates the seconds that the first trial takes, the first two, and so on."""
    runner = LocalRunner()
    stacks = runner.stacks([trial.cell for trial in trials])
    workers = runner.workers(stacks)
    timed = [trials[0].cell] * min(TIMED_RUNS, max(map(len, stacks)))
    (seconds,) = on_workers(partial(time_stacks, [timed]), workers[:1])
    per_step = seconds.to_train(timed[0].config) / timed[0].config.train.steps / len(timed)

    costs, total, compiled = [], 0.0, set()
    for trial in trials:
        cell = trial.cell
        share = width_for(cell.config, 1, cell.stack_width) if trial.threads else 1 / len(workers)
        total += trial.steps * per_step * share
        if cell.program_key not in compiled:
            compiled.add(cell.program_key)
            total += compile_seconds([cell])
        costs.append(max(total, trials[0].steps * per_step))
    return costs


@contextmanager
def stopping_after(seconds: float | None) -> Iterator[None]:
    """Ends the block as SIGTERM would, with checkpoints, but carries on after it."""
    if seconds is None:
        yield
        return
    is_up = threading.Event()

    def ring() -> None:
        is_up.set()
        os.kill(os.getpid(), signal.SIGTERM)

    alarm = threading.Timer(seconds, ring)
    try:
        with stop_signals():
            try:
                alarm.start()
                yield
            finally:
                alarm.cancel()
                alarm.join()
    except Interrupted:
        if not is_up.is_set():
            raise
        log.warning("The budget ran out. The same command resumes the unfinished trials.")
