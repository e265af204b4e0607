"""Steps a stack, and takes no fused kernel's word for a crash or a non-finite loss."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from repro.training.kernel_check import first_line
from repro.training.stack import Snapshot, Stack

T = TypeVar("T")


class Stepper:
    """Steps that have not been read yet can be taken again, with attention written out."""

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

    def read(self) -> list[list[list[float]]]:
        """Waits for the unread steps: [run][step] holds STEP_SIGNALS, `stalest`, GUARD_SIGNALS."""

        def download() -> list[list[list[float]]]:
            self._catch_up()
            return torch.stack(self._unread, dim=1).tolist()

        def is_finite(signals: list[list[list[float]]]) -> bool:
            return all(math.isfinite(x) for run in signals for step in run for x in step[:2])

        signals = self._confirmed(download, is_finite)
        self._unread, self._before_unread = [], None
        return signals

    def evaluate(self) -> list[float]:
        return self._confirmed(self.stack.evaluate, lambda losses: math.isfinite(sum(losses)))

    def _catch_up(self) -> None:
        while self.stack.step < self._step:
            signals = self.stack.train_step(), self.stack.stalest(), self.stack.guards.signals
            self._unread.append(torch.cat(signals, 1))

    def _confirmed(self, work: Callable[[], T], is_finite: Callable[[T], bool]) -> T:
        if not self.stack.program.is_fused:
            return work()
        try:
            if is_finite(outcome := work()):
                return outcome
            fault = "gave a loss or gradient that was not finite"
        except torch.OutOfMemoryError:
            raise  # written out, it would need more
        except Exception as error:
            fault = f"raised {first_line(error)}"
        self.stack.write_out_attention(f"{fault} by step {self._step}")
        if self._before_unread is not None:
            self.stack.go_back(self._before_unread)
            self._unread, self._before_unread = [], None
        return work()
