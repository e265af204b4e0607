"""A CPU that rounds as unpredictably as a GPU, and faults to plant in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from repro.gpu.fused_attention import fused
from repro.gpu.kernel_check import attention_outcome
from repro.model.attention import Kernel, eager
from repro.model.variants import Variant
from repro.training.schedule import hyper_columns
from repro.training.step import Stack
from studies.gpu_checks import Device

# Every weight moves by this share of itself before every step: about ten of fp32's last places.
JITTER = 1e-6


@dataclass(frozen=True)
class Fault:
    """What goes wrong: in the attention kernel, or in the hyperparameters of a step."""

    kernel: Callable[[Kernel], Kernel] = lambda kernel: kernel
    hyper: Callable[[Callable[[int], np.ndarray], int], np.ndarray] = lambda of, step: of(step)


def on_inputs(change: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> Fault:
    return Fault(
        lambda kernel: lambda q, k, v, *rest, **seen: kernel(*change(q, k, v), *rest, **seen)
    )


def _nan_when_huge(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.where(q.abs() < 100, torch.nan), k, v


FAULTS = {
    "": Fault(),
    "logits 25% too large": on_inputs(lambda q, k, v: (1.25 * q, k, v)),
    "values 25% too large": on_inputs(lambda q, k, v: (q, k, 1.25 * v)),
    "no gradient for the keys": on_inputs(lambda q, k, v: (q, k.detach() + 0 * k, v)),
    "queries and keys clipped at 3": on_inputs(lambda q, k, v: (q.clamp(-3, 3), k.clamp(-3, 3), v)),
    "NaN from a huge query": on_inputs(_nan_when_huge),
    "all runs get the first one's LR": Fault(hyper=lambda of, step: of(step)[:, :1]),
    "all runs get the last one's LR": Fault(hyper=lambda of, step: of(step)[:, -1:]),
    "the schedule stops at step 2": Fault(hyper=lambda of, step: of(min(step, 2))),
}


@dataclass
class EmulatedGpu(Device):
    """Runs the Triton kernel in bf16 in its interpreter, and trains eagerly on jittered weights.

    The fault spares the plain steps with which a graph is compared.
    """

    fault: str = ""

    @property
    def kernel_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def attend(self, variant: Variant, *inputs: Tensor) -> dict[str, Tensor]:
        with interpreting_bf16():
            return attention_outcome(FAULTS[self.fault].kernel(fused), variant, *inputs)

    def make_stack(self, runs: Sequence[str]) -> Stack:
        stack = super().make_stack([f"{run} run.compile=false" for run in runs])
        fault = FAULTS[self.fault if stack.configs[0].run.cuda_graph else ""]
        noise = torch.Generator().manual_seed(2 * self.draw + len(self.executions) - 1)
        load_inputs, params, hyper = stack.load_inputs, stack.params, stack._hyper
        columns = partial(hyper_columns, stack.configs)

        def before_step(step: int) -> None:
            load_inputs(step)
            params.mul_(1 + JITTER * torch.randn(params.shape, generator=noise))
            hyper.copy_(torch.from_numpy(fault.hyper(columns, step)))

        stack.load_inputs = before_step  # type: ignore[method-assign]
        stack.kernel = fault.kernel(eager)
        return stack


@contextmanager
def interpreting_bf16() -> Iterator[None]:
    """Mends Triton's interpreter, which truncates to bf16 and multiplies its bits as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder: Any, x: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return cast(builder, widened(x), to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def wide_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(builder, widened(a), widened(b), *rest)

    call, prepared = InterpretedFunction.__call__, set()

    def quick_call(function: Any, *args: Any, **kwargs: Any) -> Any:
        """Half of the interpreter's time goes to preparing a module again at every call."""
        if function.fn.__module__ in prepared:
            return function.rewrite()(*args, **kwargs)
        prepared.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    with (
        patch.object(InterpretedFunction, "__call__", quick_call),
        patch.multiple(InterpreterBuilder, cast_impl=rounding_cast, create_dot=wide_dot),
        np.errstate(all="ignore"),  # the kernel masks its overflows
    ):
        yield
