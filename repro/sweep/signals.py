"""Turns SIGTERM and Ctrl-C into a checkpoint and a prompt exit."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from repro.errors import Interrupted


class StopSignal:
    """Remembers a signal until training can stop at a checkpoint."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.received: set[int] = set()
        self._polled = False

    def requested(self) -> bool:
        """Tells whether a signal has come. From the first call on, signals wait to be asked for.

        Before that, as while compiling, there is nothing to save and it interrupts at once.
        """
        self._polled = True
        return self.number is not None

    def stop_polling(self) -> None:
        self._polled = False
        if self.number is not None:
            raise Interrupted(self.number)

    def _handle(self, number: int, frame: Any) -> None:
        self.received.add(number)
        first, second_ctrl_c = self.number is None, self.number == number == signal.SIGINT
        if first:
            self.number = number
        if second_ctrl_c or (first and not self._polled):
            raise Interrupted(number)


def requeue_signal() -> signal.Signals | None:
    """Returns the signal on which submitit requeues a job."""
    return getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"), None)


@contextmanager
def stop_signals() -> Iterator[StopSignal]:
    """Catches SIGTERM, Ctrl-C and submitit's signal to requeue, for the length of the block."""
    stop = StopSignal()
    numbers = {signal.SIGTERM}
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        numbers.add(signal.SIGINT)
    # submitit requeues the job from its handler for this one, which must wait for our checkpoint.
    requeue = requeue_signal()
    if requeue is not None and callable(signal.getsignal(requeue)):
        numbers.add(requeue)
    if threading.current_thread() is not threading.main_thread():
        numbers = set()
    previous = {number: signal.signal(number, stop._handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        # On preemption it comes second, after SIGTERM.
        if requeue is not None and requeue in stop.received:
            signal.raise_signal(requeue)
