"""Hands stacks to worker processes, and outlives any of them."""

import logging
import logging.handlers
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from repro.errors import Interrupted
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from repro.sweep.run_log import OnProgress, record_early_end
from repro.sweep.signals import StopSignal, stop_signals
from repro.sweep.stacking import Worker, as_stack

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
EXIT_SECONDS = 5.0

Splits = dict[RunFolder, list[str]]
"""Why the stack of each run had to be halved."""


class _Process:
    def __init__(self, worker: Worker) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, worker))
        self.process.start()
        far_end.close()
        self.worker = worker
        self.stack: Sequence[Cell] = []
        self.program_key: str | None = None


def run_in_pool(
    stacks: list[list[Cell]], workers: Sequence[Worker], stop: StopSignal, on_progress: OnProgress
) -> None:
    queue = [(stack[0].program_key, stack) for stack in stacks]
    splits: Splits = defaultdict(list)
    stop.requested()
    processes = [_Process(worker) for worker in workers]
    try:
        while queue or any(process.stack for process in processes):
            if stop.requested():
                queue.clear()
                for process in processes:
                    process.process.terminate()
            for process in processes:
                if queue and not process.stack:
                    process.program_key, process.stack = queue.pop(_next(queue, process, processes))
                    with suppress(OSError):  # a dead worker shows when its pipe is read
                        process.pipe.send(process.stack)
            working = {process.pipe: process for process in processes if process.stack}
            ready = wait(list(working), POLL_SECONDS)
            for process in (p for pipe, p in working.items() if pipe in ready):
                try:
                    kind, payload = process.pipe.recv()
                except (EOFError, OSError):
                    processes.remove(process)
                    halves = _after_death(process, stop, splits)
                    queue[:0] = [(half[0].program_key, half) for half in halves]
                    if queue and not stop.requested():
                        processes.append(_Process(process.worker))
                    continue
                if kind == "progress":
                    on_progress(*payload)
                elif kind == "log":
                    _relay(payload)
                else:
                    _record_splits(process.stack, splits)
                    process.stack = []
                    queue += [(payload[0].program_key, payload)] if payload else []
    finally:
        for process in processes:
            process.pipe.close()  # an idle worker exits on this, and cleans up after itself
        for process in processes:
            process.process.join(0 if process.stack else EXIT_SECONDS)
            process.process.kill()
            process.process.join()
    stop.stop_polling()


def _next(queue: list[tuple[str, list[Cell]]], process: _Process, everyone: list[_Process]) -> int:
    """Picks a stack whose program the worker has compiled, or else one that no worker has."""
    keys = [key for key, _ in queue]
    if process.program_key in keys:
        return keys.index(process.program_key)
    taken = {other.program_key for other in everyone}
    return next((index for index, key in enumerate(keys) if key not in taken), 0)


def _after_death(process: _Process, stop: StopSignal, splits: Splits) -> list[list[Cell]]:
    """Returns the halves of a dead worker's stack, to resume. A run that died alone has failed."""
    process.process.join()
    _record_splits(process.stack, splits)
    cells = [cell for cell in process.stack if not cell.folder.result().is_finished]
    if stop.requested() or not cells:
        return []
    code = process.process.exitcode
    death = f"The worker died with exit code {code}."
    if code == -signal.SIGKILL:
        death += " The system may have run out of memory."
    if len(cells) == 1:
        fix = " Try run.workers=1, or split the batch with train.accumulation."
        record_early_end(cells[0], "failed", f"{death}{fix * (code == -signal.SIGKILL)}\n")
        return []
    split = f"A stack of {len(cells)} had to split. {death}"
    log.warning(split)
    for cell in cells:
        splits[cell.folder].append(split)
    middle = len(cells) // 2
    return [as_stack(cells[:middle]), as_stack(cells[middle:])]


def _record_splits(cells: Sequence[Cell], splits: Splits) -> None:
    """Adds to each finished run's result the splits that its worker cannot know of."""
    for folder in (cell.folder for cell in cells if cell.folder in splits):
        if (result := folder.result()).is_finished:
            result.provenance.setdefault("fallbacks", [])[:0] = splits.pop(folder)
            folder.write_result(result)


def _relay(record: logging.LogRecord) -> None:
    """Logs a worker's record here, where it is known which loggers are quiet."""
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


class _PipeHandler(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        _send(self.queue, "log", record)


def _send(pipe: Any, kind: str, payload: Any) -> None:
    with suppress(OSError):  # the parent is gone, and a signal to stop is on its way
        pipe.send((kind, payload))


def _serve(pipe: Connection, worker: Worker) -> None:
    # Ctrl-C reaches the whole process group. The parent passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logger = logging.getLogger("repro")
    logger.addHandler(_PipeHandler(pipe))  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    from repro.sweep.runner import run_stack

    with suppress(Interrupted, EOFError, ConnectionError), stop_signals() as stop:
        while True:
            busy = run_stack(pipe.recv(), worker, stop, lambda *at: _send(pipe, "progress", at))
            _send(pipe, "done", busy)


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
