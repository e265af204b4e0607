"""Hands stacks to worker processes, and outlives any of them."""

import logging
import logging.handlers
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from repro.errors import Interrupted
from repro.sweep.cells import Cell
from repro.sweep.run_log import OnProgress, record_early_end
from repro.sweep.signals import StopSignal, stop_signals
from repro.sweep.stacking import Worker

POLL_SECONDS = 0.1
EXIT_SECONDS = 5.0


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
                    _record_death(process, stop)
                    if queue and not stop.requested():
                        processes.append(_Process(process.worker))
                    continue
                if kind == "progress":
                    on_progress(*payload)
                elif kind == "log":
                    _relay(payload)
                else:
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


def _record_death(process: _Process, stop: StopSignal) -> None:
    process.process.join()
    if not stop.requested():
        code = process.process.exitcode
        hint = " The system may have run out of memory: try run.workers=1." if code == -9 else ""
        for cell in process.stack:
            record_early_end(cell, "failed", f"The worker died with exit code {code}.{hint}\n")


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
