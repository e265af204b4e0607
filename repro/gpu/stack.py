"""A Stack with the fused attention kernel and a CUDA graph. It gives up either if need be."""

import gc
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from repro.custom.extras import is_extra
from repro.errors import first_line
from repro.gpu.cuda_graph import Step, checked_replay
from repro.gpu.fused_attention import KernelFault
from repro.gpu.kernel_check import choose_kernel
from repro.gpu.tuning import tune
from repro.model.attention import eager
from repro.numerics import Tensors
from repro.training.signals import Record, pack, unpack
from repro.training.step import Stack

log = logging.getLogger(__name__)

T = TypeVar("T")
NO_ROOM = "needed too much memory"


class GpuStack(Stack):
    """Also runs on a CPU, where Triton's interpreter can stand in for a GPU.

    It keeps `attention`, `cuda_graph` and `fallbacks` in `execution` up to date.
    """

    def __init__(self, *arguments: Any, execution: Record) -> None:
        super().__init__(*arguments)
        self.execution = execution
        if self.is_on_gpu:
            tune(self, torch.cuda.get_device_properties(self.device).total_memory)
        variants, wanted = getattr(self.model, "variants", ()), self.config.run.attention
        self.kernel, fault = choose_kernel(variants, self.precision.dtype, self.device, wanted)
        execution["attention"] = "written_out" if self.kernel is eager else "fused"
        if fault:
            self._note(f"The fused kernel {fault}, so the stack used eager attention.")
        self.may_capture = self.config.tries_graph
        self._replay: Step | None = None
        self._plain_signals: Tensors | None = None

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def host_tensor(self, array: np.ndarray) -> Tensor:
        """Pins the array, so that copying it to the GPU does not make this process wait."""
        tensor = super().host_tensor(array)
        return tensor.pin_memory() if self.is_on_gpu else tensor

    def seed_random_numbers(self, seed: int) -> None:
        super().seed_random_numbers(seed)
        if self.is_on_gpu:
            torch.cuda.manual_seed(seed)

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # Triton's fused multiply-add would round a huge logit unlike its row's maximum.
        return super().compiled(function, emulate_precision_casts=self.is_on_gpu, **options)

    def train_step(self) -> Tensors:
        # The first step is plain. It compiles, and shows which signals there are.
        if self.may_capture and self._plain_signals:
            self.may_capture = False
            if not any(map(is_extra, self._plain_signals)):  # they may come from Python's state
                self._capture()
        self.execution["cuda_graph"] = self._replay is not None
        if self._replay is None or self._plain_signals is None:
            self._plain_signals = super().train_step()
            return self._plain_signals
        self.load_inputs(self.step + 1)
        # The next replay overwrites the graph's output.
        packed, like = self._replay(), self._plain_signals
        return self.with_room(lambda: unpack(packed.clone(), like))

    def read(self, steps: Sequence[Tensors]) -> list[list[Record]]:
        runs = self.with_room(partial(super().read, steps))
        self._suspect_kernel(row[x] for rows in runs for row in rows for x in ("loss", "grad_norm"))
        return runs

    def evaluate(self) -> list[float]:
        losses = self.with_room(super().evaluate)
        self._suspect_kernel(losses)
        return losses

    def probe(self) -> list[Record]:
        return self.with_room(super().probe)

    def with_room(self, work: Callable[[], T]) -> T:
        """Does the work, and gives up the graph's memory if the work needs it."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if self._replay is None:
                raise
        self._replay = None
        if self.step < self.config.train.steps:
            self._drop_graph(NO_ROOM)
        return work()

    def _suspect_kernel(self, values: Iterable[float]) -> None:
        """Keeps the fused kernel's NaN from becoming a verdict. Only eager attention's counts."""
        if self.kernel is not eager and not all(map(math.isfinite, values)):
            raise KernelFault(f"gave a loss or gradient that was not finite by step {self.step}")

    def _capture(self) -> None:
        done, optimizer = self.step, self.optimizer
        if done + 2 > self.config.train.steps:  # the check takes two steps' inputs
            return
        state = [optimizer.alive, self.params, *self.buffers.values(), *optimizer.state.values()]
        fault, self.grads = "gave another result than the plain step", None
        try:
            self._replay = checked_replay(
                lambda: pack(self.compute_step()), state, lambda n: self.load_inputs(done + n)
            )
        except torch.OutOfMemoryError:
            fault = NO_ROOM
        except Exception as error:
            fault = f"raised {first_line(error)}"
        self.step = done
        if self._replay is None:
            self.grads = None
            self._drop_graph(fault)

    def _drop_graph(self, fault: str) -> None:
        gc.collect()  # an error's traceback holds tensors, in a cycle
        self._note(f"The CUDA graph {fault}, so the stack went on without it.")

    def _note(self, fallback: str) -> None:
        if self.is_on_gpu:
            torch.cuda.synchronize()  # raises if the GPU has failed, which no fallback mends
        if fallback not in self.execution["fallbacks"]:
            self.execution["fallbacks"].append(fallback)
            log.warning(fallback)
