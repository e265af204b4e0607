"""Trains one stack of cells: locks them, resumes them, and contains their failures."""

import gc
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from filelock import FileLock, Timeout

from repro.config.identity import model_targets
from repro.custom.summary import summarise
from repro.data.cache import cache_root
from repro.errors import Interrupted, first_line
from repro.gpu.fused_attention import KernelFault
from repro.store.checkpoint import Checkpoint, load_checkpoint
from repro.store.records import Record
from repro.sweep.assembly import make_stack, width_for
from repro.sweep.cells import Cell
from repro.sweep.crashes import Crash, Leftovers, after_crash
from repro.sweep.examining import Examined
from repro.sweep.leak_guard import LeakGuard
from repro.sweep.revisions import check_unedited
from repro.sweep.run_log import FolderLog, OnProgress, Throughput, record_early_end
from repro.sweep.runtime import compiled_marker, tuned_runtime
from repro.sweep.signals import StopSignal
from repro.sweep.worker import Worker
from repro.training.loop import train

LOCK_POLL_SECONDS = 0.2


class GpuFault(Exception):
    """This process can no longer use its GPU, so only a fresh one can go on."""

    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.summary)
        self.crash = crash


def run_stack(
    cells: Sequence[Cell], worker: Worker, stop: StopSignal, on_progress: OnProgress
) -> Leftovers:
    """Trains the cells that are free, and returns what is left to train."""
    mine, busy = [], []
    with ExitStack() as locks, tuned_runtime(worker, cache_root(cells[0].config)):
        for cell in cells:
            try:
                locks.enter_context(FileLock(cell.folder.lock_path).acquire(blocking=False))
                mine.append(cell)
            except Timeout:
                busy.append(cell)
            except OSError:
                record_early_end(cell, "failed", traceback.format_exc())
        try:
            crashed = _train_or_fall_back(mine, worker, stop, on_progress)
        except Interrupted:
            for cell in mine:
                record_early_end(cell, "interrupted")
            raise
    if busy and not mine:
        time.sleep(LOCK_POLL_SECONDS)
    return Leftovers(crashed, [busy] if busy else [])


def _train_or_fall_back(
    cells: Sequence[Cell], worker: Worker, stop: StopSignal, on_progress: OnProgress
) -> list[list[Cell]]:
    """Trains a stack. If it crashes, returns the stacks in which its runs go on."""
    try:
        if left := [cell for cell in cells if not cell.folder.result().is_finished]:
            _train(left, worker, stop, on_progress)
        return []
    except Exception as error:
        crash = _describe(error)
        if crash.source == "gpu":
            raise GpuFault(crash) from error
    stop.stop_polling()
    gc.collect()
    torch.cuda.empty_cache()
    return after_crash(cells, crash)


def _describe(error: Exception) -> Crash:
    details = "".join(traceback.format_exception(error))
    try:
        # Kernels run behind the code, so a fault can surface as any error. The GPU itself knows.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as fault:
        return Crash(f"The GPU failed with {first_line(fault)}.", details, "gpu")
    if isinstance(error, KernelFault):
        return Crash(f"The fused kernel {error}.", details, "kernel")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Crash("Out of memory: split the batch with train.accumulation.", details)
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        name = type(error).__name__
        return Crash(f"Compiling failed with {name}: try run.compile=false.", details)
    details, _, last_line = details.strip().rpartition("\n")
    return Crash(last_line, f"{details}\n")


def _train(
    cells: Sequence[Cell], worker: Worker, stop: StopSignal, on_progress: OnProgress
) -> None:
    # A kill between two runs' checkpoints leaves them at different steps.
    by_step: dict[int, list[tuple[Cell, Checkpoint | None]]] = defaultdict(list)
    for cell in cells:
        saved = load_checkpoint(cell.folder, before_step=cell.config.train.steps)
        by_step[saved.step if saved else 0].append((cell, saved))
    while by_step:
        _train_together(by_step.popitem()[1], worker, stop, on_progress)
        stop.stop_polling()


def _train_together(
    runs: list[tuple[Cell, Checkpoint | None]],
    worker: Worker,
    stop: StopSignal,
    on_progress: OnProgress,
) -> None:
    """Trains runs from one step. As they end, the rest move to a narrower stack."""
    first, step = runs[0][0], runs[0][1].step if runs[0][1] else 0
    config, corpus = first.config, first.corpus
    width = width_for(config, len(runs), first.stack_width)
    execution: Record = {
        "fallbacks": list(first.fallbacks),
        "device": "cpu" if config.run.device == "cpu" else torch.cuda.get_device_name(),
        "threads": worker.threads,
        "compiled": config.run.compile,
        "stack_size": width,
        "flops_per_token": summarise(config, corpus.vocab_size).flops_per_token,
    }
    stack = make_stack([cell.config for cell, _ in runs], corpus, width, execution)
    check_unedited(first.revision)
    throughput = Throughput(config, execution)
    logs = [FolderLog(cell, saved, execution, throughput, on_progress) for cell, saved in runs]
    arrays = [saved.arrays for _, saved in runs if saved]
    for cell, _ in runs:
        on_progress(cell.folder.path.name, step)
    runs.clear()  # or the checkpoints would stay in memory
    while True:
        if arrays:
            stack.restore(step, arrays)
            arrays.clear()
        watched: list[Any] = logs
        if model_targets(config):
            watched = [LeakGuard(log, stack, run) for run, log in enumerate(logs)]
        fewest = next(n for n in range(1, width + 1) if width_for(config, n, width) == width)
        examined: Any = Examined(stack, logs)
        left = train(examined, watched, stop.requested, fewest)
        if config.run.compile:
            with suppress(OSError):
                compiled_marker(first, width).touch()
        if not left:
            return
        step, arrays, logs = stack.step, [*map(stack.export, left)], [logs[run] for run in left]
        del stack, watched, examined  # frees its memory for the next
        width = width_for(config, len(logs), width)
        stack = make_stack([log.cell.config for log in logs], corpus, width, execution)
