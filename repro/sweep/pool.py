"""Hands stacks to worker processes, and outlives any of them."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from repro.sweep.cells import Cell
from repro.sweep.crashes import Crash, after_crash
from repro.sweep.run_log import OnProgress
from repro.sweep.signals import StopSignal
from repro.sweep.worker import Worker, serve, spawning

POLL_SECONDS = 0.1
EXIT_SECONDS = 5.0
# The exit code after SIGKILL, which Windows has no name for.
KILLED = -9


class _Process:
    def __init__(self, worker: Worker) -> None:
        context = spawning()
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, worker))
        self.process.start()
        far_end.close()
        self.worker = worker
        self.stack: Sequence[Cell] = []
        self.program_key: str | None = None


def run_in_pool(
    stacks: list[list[Cell]], workers: Sequence[Worker], stop: StopSignal, on_progress: OnProgress
) -> None:
    queue = list(stacks)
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
                    process.stack = queue.pop(_next(queue, process, processes))
                    process.program_key = process.stack[0].program_key
                    with suppress(OSError):  # a dead worker shows when its pipe is read
                        process.pipe.send(process.stack)
            working = {process.pipe: process for process in processes if process.stack}
            ready = wait(list(working), POLL_SECONDS)
            for process in (p for pipe, p in working.items() if pipe in ready):
                try:
                    kind, payload = process.pipe.recv()
                except (EOFError, OSError):
                    kind, payload = "died", None
                if kind == "progress":
                    on_progress(*payload)
                elif kind == "log":
                    _relay(payload)
                elif kind == "done":
                    process.stack = []
                    queue = [*payload.crashed, *queue, *payload.busy]
                else:
                    process.process.join()  # only then is its GPU's memory free
                    processes.remove(process)
                    if not stop.requested():
                        queue[:0] = after_crash(process.stack, payload or _death(process))
                        processes += [_Process(process.worker)] if queue else []
    finally:
        for process in processes:
            process.pipe.close()  # an idle worker exits on this, and cleans up after itself
        for process in processes:
            process.process.join(0 if process.stack else EXIT_SECONDS)
            process.process.kill()
            process.process.join()
    stop.stop_polling()


def _next(queue: list[list[Cell]], process: _Process, everyone: list[_Process]) -> int:
    """Picks a stack whose program the worker has compiled, or else one that no worker has."""
    keys = [stack[0].program_key for stack in queue]
    if process.program_key in keys:
        return keys.index(process.program_key)
    taken = {other.program_key for other in everyone}
    return next((index for index, key in enumerate(keys) if key not in taken), 0)


def _death(process: _Process) -> Crash:
    """Says why a worker died that did not say so itself."""
    code = process.process.exitcode
    death = f"The worker died with exit code {code}."
    if code == KILLED:
        return Crash(
            f"{death} The system may have run out of memory: try run.workers=1, or split the batch "
            "with train.accumulation."
        )
    # After a GPU's fault, freeing a tensor can abort the process.
    return Crash(death, source="other" if process.worker.gpu is None else "gpu")


def _relay(record: logging.LogRecord) -> None:
    """Logs a worker's record here, where it is known which loggers are quiet."""
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)
