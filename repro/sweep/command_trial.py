"""One execution of a user's command, from its start to its result."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

from filelock import FileLock

from repro.store.command_files import OUTPUT, RUN_VARIABLE
from repro.sweep import keeper
from repro.sweep.command_cells import CommandCell
from repro.sweep.command_log import CommandLog

# The output is read whole each time, so a longer one is read less often.
READ_SECONDS, READING_SHARE = 1.0, 0.02


class CommandTrial:
    """A run's command while it runs. `close` ends every process of it, and frees the run."""

    def __init__(self, cell: CommandCell, lock: FileLock, gpus: str | None) -> None:
        """Takes over the run's `lock`. `gpus` are all that the command may see."""
        self.cell, self.began, self.is_given_up = cell, time.monotonic(), False
        self._read_at = self.began + READ_SECONDS
        variables = {"PYTHONUNBUFFERED": "1", RUN_VARIABLE: str(cell.folder.path)}
        variables |= {} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}
        with ExitStack() as held:
            held.callback(lock.release)
            self.log = CommandLog(cell)
            with (cell.folder.path / OUTPUT).open("wb") as output:
                # In its own session, so that a signal to our process group spares the keeper.
                self._keeper = subprocess.Popen(
                    [sys.executable, "-P", keeper.__file__, *cell.argv], env=os.environ | variables,
                    stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True,
                )  # fmt: skip
            held.enter_context(self._keeper)  # on leaving, closes its input and waits
            self.close = held.pop_all().close

    @property
    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def follow(self) -> None:
        """Copies new losses to the run's logs now and then, and gives up on a hopeless run."""
        if (now := time.monotonic()) < self._read_at:
            return
        self.log.update(has_ended=False)
        if self.cell.config.train.early_stop and self.log.is_hopeless():
            self.is_given_up = True
            self.ask_to_stop()
        self._read_at = now + max(READ_SECONDS, (time.monotonic() - now) / READING_SHARE)

    def ask_to_stop(self) -> None:
        self._keeper.terminate()

    @property
    def crash(self) -> str:
        """Says how the command ended, if that was by a failure."""
        if not (code := self._keeper.returncode) or self.is_given_up:
            return ""
        with suppress(ValueError):
            return f"It was ended by {signal.Signals(code - 128 if code > 0 else -code).name}"
        return f"It exited with code {code}"

    def finish(self) -> None:
        self.log.update(has_ended=True)
        self.log.finish(self.crash and ": ".join([self.crash, *self.log.last_lines()[-1:]]))

    def interrupt(self) -> None:
        """Waits for a command that was asked to stop. Its exit code then says nothing."""
        self._keeper.wait()
        self.log.update(has_ended=False)
        self.log.interrupt()
