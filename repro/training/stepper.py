"""Steps a stack, and takes no fused kernel's word for a crash or a non-finite loss."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from repro.errors import first_line
from repro.training.stack import Snapshot, Stack

T = TypeVar("T")


class Stepper:
    """Steps that have not been read yet can be taken again, with eager attention."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._unread: list[Tensor] = []
        self._before_unread: Snapshot | None = None
        self._step = stack.step

    def step(self) -> None:
        if not self._unread and self.stack.program.is_fused:
            self._before_unread = self.stack.snapshot()
        self._step += 1
        self._confirmed(self._catch_up, lambda _: True)

    def read(self) -> np.ndarray:
        """Waits for the unread steps, and returns their signals as [run, step, signal]."""

        def download() -> np.ndarray:
            self._catch_up()
            return torch.stack(self._unread, dim=1).cpu().numpy()

        def is_finite(signals: np.ndarray) -> bool:
            return bool(np.isfinite(signals[..., :2]).all())  # the loss and the gradient norm

        signals = self._confirmed(download, is_finite)
        self._unread, self._before_unread = [], None
        return signals

    def evaluate(self) -> list[float]:
        return self._confirmed(self.stack.evaluate, lambda losses: math.isfinite(sum(losses)))

    def _catch_up(self) -> None:
        while self.stack.step < self._step:
            self._unread.append(self.stack.train_step())

    def _confirmed(self, work: Callable[[], T], is_finite: Callable[[T], bool]) -> T:
        if not self.stack.program.is_fused:
            return work()
        try:
            if is_finite(outcome := work()):
                return outcome
            fault = "gave a loss or gradient that was not finite"
        except torch.OutOfMemoryError:
            raise  # eager attention would need more
        except Exception as error:
            fault = f"raised {first_line(error)}"
        self.stack.use_eager_attention(f"{fault} by step {self._step}")
        if self._before_unread is not None:
            self.stack.go_back(self._before_unread)
            self._unread, self._before_unread = [], None
        return work()
