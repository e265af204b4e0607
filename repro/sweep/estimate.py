"""Estimates a sweep's time by timing a few eager steps on weights that are then thrown away."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch

from repro.config.schema import Config
from repro.data.cache import cache_root
from repro.sweep.assembly import make_stack
from repro.sweep.cells import Cell
from repro.sweep.costs import step_flops
from repro.sweep.runtime import compiled_marker, tuned_runtime
from repro.sweep.worker import Worker, on_workers
from repro.training.step import Stack

Kind = tuple[str, int]
"""A `program_key` and a stack's width."""

TIMING_SECONDS = 1.0
MOST_TIMED = 10
# The rest are rough allowances from two x86 cores, checked against experiment=quick.
# Compiling fuses away this share of the time that is not spent in matmuls.
FUSED_SHARE = 0.7
# A program that is the first to be compiled, one that follows it, and one from the cache.
COMPILE_SECONDS, NEXT_COMPILE_SECONDS, CACHED_COMPILE_SECONDS = 50.0, 20.0, 8.0
START_AND_REPORT_SECONDS, SECONDS_PER_CELL = 8.0, 0.2


@dataclass(frozen=True)
class Seconds:
    """The seconds that a whole stack takes for a step, and for a probe."""

    step: float
    probe: float

    def to_train(self, config: Config) -> float:
        train = config.train
        # Validation runs twice, and a forward pass is a third of a step.
        steps = train.steps + 2 / 3 * train.eval_tokens / (train.batch_size * train.seq_len)
        probes = config.probe.enabled * (train.steps // config.probe_every + 1)
        return steps * self.step + probes * self.probe


def estimate_seconds(
    stacks: Sequence[Sequence[Cell]], workers: Sequence[Worker]
) -> tuple[float, float]:
    """Returns the whole command's time, and the part of it that goes to compiling."""
    workers = workers[: len(stacks)]
    programs = {(stack[0].program_key, len(stack)): stack for stack in stacks}
    paces = _paces(programs, workers)

    training = [paces[s[0].program_key, len(s)].to_train(s[0].config) for s in stacks]
    each = [compile_seconds(stack) for stack in programs.values()]
    compiling = sum(each) / min(len(workers), len(programs))
    if NEXT_COMPILE_SECONDS in each:
        compiling += COMPILE_SECONDS - NEXT_COMPILE_SECONDS
    overhead = START_AND_REPORT_SECONDS + SECONDS_PER_CELL * sum(map(len, stacks))
    return overhead + compiling + max(sum(training) / len(workers), max(training)), compiling


def _paces(programs: dict[Kind, Sequence[Cell]], workers: Sequence[Worker]) -> dict[Kind, Seconds]:
    """Times a spread of the programs, and scales the nearest of those for each of the others."""

    def work(program: Kind) -> int:
        cell = programs[program][0]
        return program[1] * step_flops(cell.config, cell.corpus.vocab_size)

    chosen = sorted(programs, key=work, reverse=True)[:: -(-len(programs) // MOST_TIMED)]
    stacks = [programs[program] for program in chosen]
    # All workers time the same stack at once, because they slow each other down.
    timed = dict(zip(chosen, on_workers(partial(time_stacks, stacks), workers), strict=True))
    paces = {}
    for program in programs.keys() - timed.keys():
        nearest = min(timed, key=lambda other: abs(math.log(work(other) / work(program))))
        scale = work(program) / work(nearest)
        paces[program] = Seconds(scale * timed[nearest].step, scale * timed[nearest].probe)
    return paces | timed


def compile_seconds(stack: Sequence[Cell]) -> float:
    if not stack[0].config.run.compile:
        return 0.0
    is_cached = compiled_marker(stack[0], stack[0].stack_width).exists()
    return CACHED_COMPILE_SECONDS if is_cached else NEXT_COMPILE_SECONDS


def time_stacks(stacks: Sequence[Sequence[Cell]], worker: Worker) -> list[Seconds]:
    with tuned_runtime(worker, cache_root(stacks[0][0].config)):
        return [_time_stack(stack) for stack in stacks]


def _time_stack(cells: Sequence[Cell]) -> Seconds:
    configs = [
        replace(c, run=replace(c.run, compile=False), train=replace(c.train, steps=10**9))
        for c in (cell.config for cell in cells)
    ]
    stack = make_stack(configs, cells[0].corpus)
    stack.read([stack.train_step()])
    step = _seconds_per_call(lambda: stack.read([stack.train_step()]), TIMING_SECONDS)
    probe = _seconds_per_call(stack.probe, TIMING_SECONDS / 10)
    if cells[0].config.run.compile and cells[0].config.run.device == "cpu":
        step -= FUSED_SHARE * max(0.0, step - matmul_seconds(stack))
    return Seconds(step, probe)


def _seconds_per_call(function: Callable[[], object], budget: float) -> float:
    """Returns the median, because the first calls pay for fresh memory."""
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return median(times)


def matmul_seconds(stack: Stack, steps: int = 3) -> float:
    """Returns how long one step spends in matmuls, on the CPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silent
    with torch.autograd.profiler.profile() as profile:
        for _ in range(steps):
            stack.train_step()
    matmuls = (e for e in profile.key_averages() if e.key in ("aten::mm", "aten::bmm"))
    return float(sum(event.cpu_time_total for event in matmuls)) / steps / 1e6
