"""A worker's process. It imports torch only once it has set up its signals and logging."""

import logging
import logging.handlers
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnContext
from typing import Any, TypeVar

from tqdm import tqdm

from repro.errors import Interrupted
from repro.sweep.signals import requeue_signal, stop_signals

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    """One process that trains stacks, with its threads and its GPU."""

    threads: int
    gpu: int | None = None


def spawning() -> SpawnContext:
    """Returns the context in which processes start. A forked one could not use CUDA."""
    # A child adopts this process's start method, and would not know joblib's "loky".
    if multiprocessing.get_start_method(True) not in (
        None,
        *multiprocessing.get_all_start_methods(),
    ):
        multiprocessing.set_start_method("spawn", force=True)
    return multiprocessing.get_context("spawn")


def on_workers(work: Callable[[Worker], T], workers: Sequence[Worker]) -> T:
    """Does the same work on all workers at once, and returns the first one's result."""
    # This process must stay off the GPU, or it would hold memory that training needs.
    if len(workers) == 1 and workers[0].gpu is None:
        return work(workers[0])
    with ProcessPoolExecutor(len(workers), spawning()) as pool:
        return next(pool.map(work, workers))


class _PipeHandler(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        _send(self.queue, "log", record)


def _send(pipe: Any, kind: str, payload: Any) -> None:
    with suppress(OSError):  # the parent is gone, and a signal to stop is on its way
        pipe.send((kind, payload))


def serve(pipe: Connection, worker: Worker) -> None:
    # Ctrl-C and Slurm's signals reach every process. The parent passes them on as SIGTERM.
    for number in filter(None, (signal.SIGINT, requeue_signal())):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logger = logging.getLogger("repro")
    logger.addHandler(_PipeHandler(pipe))  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    # The compiler's hidden progress bars would make a semaphore, which leaks if this process dies.
    tqdm.set_lock(threading.RLock())
    # CUDA's allocator logs each shortage, also those that it or the stack recovers from.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from repro.sweep.stack_training import GpuFault, run_stack

    with suppress(Interrupted, EOFError, ConnectionError), stop_signals() as stop:
        try:
            while True:
                left = run_stack(pipe.recv(), worker, stop, lambda *at: _send(pipe, "progress", at))
                _send(pipe, "done", left)
        except GpuFault as fault:
            _send(pipe, "died", fault.crash)
            os._exit(1)  # cleaning up would only raise more errors


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
