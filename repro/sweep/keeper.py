"""Runs a command, and sees to it that none of its processes outlives it, or outlives the sweep.

It is a process of its own, since a sweep that is killed can clean nothing up. SIGTERM asks the
command to stop. When the keeper's input closes, as it does if the sweep dies, it kills at once.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import psutil

GRACE_SECONDS, POLL_SECONDS = 5.0, 0.02
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
CANNOT_RUN = 127


def keep(command: list[str]) -> int:
    """Returns the command's exit code, or 128 plus the signal that ended it."""
    asked, abandoned = threading.Event(), threading.Event()

    def await_sweep() -> None:
        os.read(0, 1)
        abandoned.set()

    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # an orphan then stays our descendant, even a daemon
    try:
        dies_with_keeper = partial(_prctl, PR_SET_PDEATHSIG, signal.SIGKILL)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=dies_with_keeper)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.")
        return CANNOT_RUN
    threading.Thread(target=await_sweep, daemon=True).start()
    while process.poll() is None and not asked.is_set() and not abandoned.wait(POLL_SECONDS):
        pass
    deadline = time.monotonic() + GRACE_SECONDS
    if not abandoned.is_set():
        _signal_all(signal.SIGTERM)
    while _signal_all(0) and time.monotonic() < deadline and not abandoned.wait(POLL_SECONDS):
        pass
    while _signal_all(signal.SIGKILL):
        time.sleep(POLL_SECONDS)
    code = process.wait()
    return code if code >= 0 else 128 - code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _signal_all(number: int) -> bool:
    """Signals every living descendant. Returns whether there was one."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                found = True
    return found


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
