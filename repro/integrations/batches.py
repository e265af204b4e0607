"""Keeps a few of a loop's batches, so that a jump can be examined."""

from collections import deque
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map

from repro.analysis.verdict import LossMonitor
from repro.store.records import Record
from repro.tracer.examination import EARLIER_BATCHES, STEPS_BETWEEN, examine

# A slow jump is confirmed some tens of steps after it began.
KEPT_BATCHES = 8


class KeptBatches:
    def __init__(self, loss_fn: Callable[[Any], SupportsFloat]) -> None:
        self._loss_fn, self._count = loss_fn, 0
        self._kept: deque[tuple[int, Any]] = deque(maxlen=KEPT_BATCHES)

    def add(self, step: int, batch: Any) -> None:
        """Keeps a copy, since a loader may fill the same tensor again."""
        if self._count % STEPS_BETWEEN == 0:
            self._kept.append((step, tree_map(_copy, batch)))
        self._count += 1

    def examine(self, batch: Any, monitor: LossMonitor) -> Record | None:
        """Examines the trouble that the monitor has just found, if a batch precedes it."""
        began, losses = monitor.new_trouble or 0, dict(monitor.history)
        earlier = [
            (old, losses[step]) for step, old in self._kept if step < began and step in losses
        ]
        if not earlier:
            return None
        return {"jump": began, **examine(self._loss_fn, batch, earlier[-EARLIER_BATCHES:])}


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
