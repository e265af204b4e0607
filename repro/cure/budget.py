"""Estimates what trials cost, chooses those that a budget buys, and stops when it is spent."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from repro.config.schema import Config
from repro.cure.trials import Trial
from repro.data.cache import cache_root
from repro.data.corpus import Corpus
from repro.errors import Interrupted
from repro.sweep.estimate import COMPILE_SECONDS
from repro.sweep.machine import this_machine
from repro.sweep.runtime import tuned_runtime
from repro.sweep.signals import stop_signals
from repro.sweep.stacking import Worker, form_stacks, lease_workers
from repro.text import duration
from repro.training.stack import Stack, width_for

log = logging.getLogger(__name__)

TIMED_RUNS, TIMED_STEPS = 4, 3
# Probes, validation and logs, on top of the steps.
OVERHEAD = 1.15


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
    machine = this_machine()
    stacks = form_stacks([trial.cell for trial in trials], machine)
    workers, cell = lease_workers(stacks, machine), trials[0].cell
    runs = min(TIMED_RUNS, max(map(len, stacks)))
    config = replace(
        cell.config,
        run=replace(cell.config.run, compile=False),
        train=replace(cell.config.train, steps=10**9),
    )
    timing = partial(_step_seconds, [config] * runs, cell.corpus, workers[0])
    if workers[0].gpu is None:
        seconds = timing()
    else:  # this process would hold on to the memory that the trials need
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(timing).result()
    per_step = OVERHEAD * seconds / runs

    costs, total, compiled = [], 0.0, set()
    for trial in trials:
        config = trial.cell.config
        share = width_for(config, 1, trial.cell.stack_width) if trial.threads else 1 / len(workers)
        total += trial.steps * per_step * share
        if config.run.compile and trial.cell.program_key not in compiled:
            compiled.add(trial.cell.program_key)
            total += COMPILE_SECONDS
        costs.append(max(total, trials[0].steps * per_step))
    return costs


def _step_seconds(configs: Sequence[Config], corpus: Corpus, worker: Worker) -> float:
    with tuned_runtime(worker, cache_root(configs[0])):
        stack = Stack(configs, corpus)
        stack.train_step().tolist()
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            stack.train_step().tolist()
        return (time.perf_counter() - start) / TIMED_STEPS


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
