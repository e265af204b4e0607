"""Trains one stack of cells: locks them, resumes them, and contains their failures."""

import gc
import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
from filelock import FileLock, Timeout

from repro.data.cache import cache_root
from repro.errors import Interrupted
from repro.store.checkpoint import Checkpoint, load_checkpoint
from repro.sweep.cells import Cell
from repro.sweep.costs import counts
from repro.sweep.revisions import check_unedited
from repro.sweep.run_log import FolderLog, OnProgress, record_early_end
from repro.sweep.runtime import compiled_marker, tuned_runtime
from repro.sweep.signals import StopSignal
from repro.sweep.stacking import Worker, as_stack
from repro.training.loop import train
from repro.training.stack import Stack, width_for

log = logging.getLogger(__name__)

LOCK_POLL_SECONDS = 0.2


def run_stack(
    cells: Sequence[Cell], worker: Worker, stop: StopSignal, on_progress: OnProgress
) -> list[Cell]:
    """Trains the cells that are free. Returns those that another command is working on."""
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
            _train_or_split(mine, worker, stop, on_progress)
        except Interrupted:
            for cell in mine:
                record_early_end(cell, "interrupted")
            raise
    if busy and not mine:
        time.sleep(LOCK_POLL_SECONDS)
    return busy


def _train_or_split(
    cells: Sequence[Cell],
    worker: Worker,
    stop: StopSignal,
    on_progress: OnProgress,
    splits: Sequence[str] = (),
) -> None:
    """Trains a stack. A crash halves it, which frees memory and isolates the run at fault."""
    cells = [cell for cell in cells if not cell.folder.result().is_finished]
    if not cells:
        return
    try:
        _train(cells, worker, stop, on_progress, splits)
        return
    except Exception as error:
        report = traceback.format_exc()
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            report += "Out of memory: split the batch with train.accumulation.\n"
        elif type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            report += f"Compiling failed with {type(error).__name__}: try run.compile=false.\n"
    stop.stop_polling()
    gc.collect()
    torch.cuda.empty_cache()
    if len(cells) == 1:
        record_early_end(cells[0], "failed", report)
        return
    split = f"A stack of {len(cells)} had to split. {report.strip().splitlines()[-1]}"
    log.warning(split)
    middle = len(cells) // 2
    for half in (cells[:middle], cells[middle:]):
        _train_or_split(as_stack(half), worker, stop, on_progress, [*splits, split])


def _train(
    cells: Sequence[Cell],
    worker: Worker,
    stop: StopSignal,
    on_progress: OnProgress,
    splits: Sequence[str],
) -> None:
    config = cells[0].config
    # A kill between two runs' checkpoints leaves them at different steps.
    by_step: dict[int, list[tuple[Cell, Checkpoint | None]]] = defaultdict(list)
    for cell in cells:
        saved = load_checkpoint(cell.folder, before_step=config.train.steps)
        by_step[saved.step if saved else 0].append((cell, saved))

    while by_step:
        step, group = by_step.popitem()
        width = width_for(config, len(group), cells[0].stack_width)
        stack = Stack([cell.config for cell, _ in group], cells[0].corpus, width)
        check_unedited(cells[0].revision)
        stack.execution["fallbacks"][:0] = splits
        stack.execution |= {
            "device": "cpu" if config.run.device == "cpu" else torch.cuda.get_device_name(),
            "threads": worker.threads,
            "compiled": config.run.compile,
            "stack_size": width,
            "flops_per_token": counts(config, cells[0].corpus.vocab_size).flops_per_token,
        }
        logs = [FolderLog(cell, saved, stack.execution, on_progress) for cell, saved in group]
        if step:
            stack.restore(step, [saved.arrays for _, saved in group if saved])
        for cell, _ in group:
            on_progress(cell.folder.path.name, step)
        del group
        train(stack, logs, stop.requested)
        if config.run.compile:
            with suppress(OSError):
                compiled_marker(cells[0], width).touch()
        stop.stop_polling()
