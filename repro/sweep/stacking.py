"""Decides which cells train together, and on how many workers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from repro.custom.summary import summarise
from repro.sweep.cells import Cell
from repro.sweep.costs import PROCESS_BYTES, activation_bytes, run_bytes, step_flops
from repro.sweep.machine import Machine, thread_limit
from repro.sweep.worker import Worker

# In bytes of activations: a CPU step is mostly overhead below the first, and has next to none left
# above the second.
CPU_OVERHEAD_BYTES, CPU_SATURATING_BYTES = 12 * 2**20, 128 * 2**20
# A step of this much arithmetic keeps a GPU busy, so a wider stack gains nothing.
GPU_SATURATING_FLOPS = 2e12
# The rest is for fragmentation, and for the output logits that a GPU keeps (1/16 of it, twice).
MEMORY_SHARE = 0.7


def form_stacks(cells: Sequence[Cell], machine: Machine) -> list[list[Cell]]:
    groups: dict[str, list[Cell]] = defaultdict(list)
    # A grid may name one run twice, as 1e-3 and 0.001.
    for cell in {cell.folder: cell for cell in cells}.values():
        groups[cell.program_key].append(cell)
    stacks, total = [], sum(map(len, groups.values()))
    for group in groups.values():
        size = _stack_size(group[0], len(group), total, machine)
        stacks += [as_stack(group[start : start + size]) for start in range(0, len(group), size)]
    return stacks


def as_stack(cells: Sequence[Cell]) -> list[Cell]:
    return [replace(cell, stack_width=len(cells)) for cell in cells]


def _stack_size(cell: Cell, count: int, total: int, machine: Machine) -> int:
    """Chooses how many runs to stack, of the `count` cells like this one in a sweep of `total`."""
    config, vocab_size = cell.config, cell.corpus.vocab_size
    if summarise(config, vocab_size).behaviour.cannot_stack:
        return 1
    if config.run.stack_size is not None:
        return config.run.stack_size
    if config.run.device == "cuda":
        fits = MEMORY_SHARE * machine.gpu_memory // run_bytes(config, vocab_size)
        limit = min(fits, GPU_SATURATING_FLOPS // step_flops(config, vocab_size))
    else:
        each, workers = activation_bytes(config, vocab_size), config.run.workers or machine.cores
        # Between the two sizes, keeping every core busy gains more than a wider stack does.
        busy = min(CPU_SATURATING_BYTES // each, -(-total // workers))
        fits = MEMORY_SHARE * machine.memory / workers // run_bytes(config, vocab_size)
        limit = min(fits, max(CPU_OVERHEAD_BYTES // each, busy))
    limit = max(1, int(limit))
    if config.run.compile and config.run.device == "cpu":
        # Each width compiles separately, which costs more than a narrow stack does.
        return max(size for size in range(1, limit + 1) if count % size == 0)
    return -(-count // -(-count // limit))


def lease_workers(stacks: Sequence[Sequence[Cell]], machine: Machine) -> list[Worker]:
    """Plans one worker for each GPU or core, since small matmuls gain little from threads.

    Pass every stack of the sweep, finished ones too. The thread count affects rounding, so it must
    not depend on how much work is left.
    """
    run = stacks[0][0].config.run
    on_gpu = any(stack[0].config.run.device == "cuda" for stack in stacks)
    largest = max(len(s) * run_bytes(s[0].config, s[0].corpus.vocab_size) for s in stacks)
    fits = int(MEMORY_SHARE * machine.memory // (PROCESS_BYTES + largest))
    gpus = _roomy_gpus(machine, largest) if on_gpu else []
    automatic = len(gpus) if on_gpu else min(machine.cores, fits)
    count = max(1, min(run.workers or automatic, len(stacks)))
    threads = max(1, int(min(machine.cores // count, thread_limit())))
    return [Worker(threads, gpus[index % len(gpus)] if gpus else None) for index in range(count)]


def _roomy_gpus(machine: Machine, needed: int) -> list[int]:
    """Lists the GPUs that can hold the largest stack, emptiest first."""
    free = machine.gpu_free or dict.fromkeys(range(machine.gpus), machine.gpu_memory)
    order = sorted(free, key=lambda gpu: -free[gpu])
    return [gpu for gpu in order if free[gpu] >= needed] or order[:1]
