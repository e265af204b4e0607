"""Tests a user's model for a leak of later tokens as it trains, since one can open at any time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from repro.custom.causality import leak_message, stack_leaks
from repro.gpu.stack import GpuStack
from repro.sweep.run_log import FolderLog
from repro.training.step import Arrays, Stack

# Beside the test at a run's end.
MOST_TESTS, LEAST_STEPS_BETWEEN = 10, 100


class LeakGuard:
    """Wraps a run's log. It stops a run that leaks, and fails it in place of finishing it."""

    def __init__(self, log: FolderLog, stack: Stack, run: int) -> None:
        self._log, self._stack, self._run, self._has_leaked = log, stack, run, False
        tenth = stack.config.train.steps / MOST_TESTS
        self._every = LEAST_STEPS_BETWEEN * math.ceil(tenth / LEAST_STEPS_BETWEEN)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)

    def should_stop(self) -> bool:
        self._has_leaked = self._stack.step % self._every == 0 and self._leaks()
        return self._has_leaked or self._log.should_stop()

    def finish(self, final_loss: float, arrays: Callable[[], Arrays]) -> None:
        if self._has_leaked or (math.isfinite(final_loss) and self._leaks()):
            step, config = self._stack.step, self._stack.config
            self._log.refuse(f"Refused at step {step}. {leak_message(config)}")
        else:
            self._log.finish(final_loss, arrays)

    def _leaks(self) -> bool:
        test = partial(stack_leaks, self._stack, self._run)
        return self._stack.with_room(test) if isinstance(self._stack, GpuStack) else test()
