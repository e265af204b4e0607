"""Compiles a sweep's later stacks on spare cores, so that a GPU does not wait for each in turn.

Helper processes take one step of each stack on weights that they throw away. That fills the
compiler's cache on disk, where the worker then finds its code.
"""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from repro.data.cache import cache_root
from repro.sweep.assembly import make_stack
from repro.sweep.cells import Cell
from repro.sweep.costs import GPU_PROCESS_BYTES, run_bytes
from repro.sweep.machine import Machine
from repro.sweep.runtime import compiled_marker, tuned_runtime
from repro.sweep.stacking import MEMORY_SHARE
from repro.sweep.worker import Worker, spawning

MOST_HELPERS = 4
# What a helper takes of the host: PyTorch with CUDA's libraries, and the compiler.
HELPER_CORES, HELPER_BYTES = 2, 2**32

Helper = tuple[Worker, list[Sequence[Cell]]]
"""The worker whose settings one helper takes, and the stacks that it compiles."""


def plan_helpers(
    queue: Sequence[Sequence[Cell]], workers: Sequence[Worker], machine: Machine
) -> list[Helper]:
    """Plans as many helpers as fit beside the workers.

    A CPU gets none, as its cores are all training.
    """
    gpu = workers[0].gpu
    programs = {(stack[0].program_key, len(stack)): stack for stack in queue}
    later = [
        stack
        for stack in list(programs.values())[len(workers) :]
        if stack[0].config.run.device == "cuda" and stack[0].config.run.compile
        if not compiled_marker(stack[0], len(stack)).exists()
    ]
    if gpu is None or not later:
        return []
    needs = (len(s) * run_bytes(s[0].config, s[0].corpus.vocab_size) for s in queue)
    each = GPU_PROCESS_BYTES + max(needs)
    count = min(
        MOST_HELPERS,
        len(later),
        int(MEMORY_SHARE * machine.gpu_memory // each) - sum(w.gpu == gpu for w in workers),
        int(MEMORY_SHARE * machine.memory // HELPER_BYTES) - len(workers),
        machine.cores // HELPER_CORES - len(workers),
    )
    return [(workers[0], later[index::count]) for index in range(count)]


@contextmanager
def compiling_ahead(plans: Sequence[Helper]) -> Iterator[Callable[[], None]]:
    """Gives a function that starts the helpers. Any that are left at the end are stopped."""
    context = spawning()
    helpers = [context.Process(target=compile_stacks, args=plan) for plan in plans]

    def start() -> None:
        for helper in helpers:
            if helper.pid is None:
                helper.start()

    try:
        yield start
    finally:
        for helper in filter(lambda helper: helper.pid, helpers):
            helper.terminate()
            helper.join()


def compile_stacks(worker: Worker, stacks: Sequence[Sequence[Cell]]) -> None:
    """Runs in a helper. It is silent, since the worker will meet and report any failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(HELPER_CORES)
    for cells in stacks:
        if (parent := multiprocessing.parent_process()) and not parent.is_alive():
            return
        configs = [cell.config for cell in cells]
        with suppress(Exception), tuned_runtime(worker, cache_root(configs[0])):
            make_stack(configs, cells[0].corpus).train_step()
