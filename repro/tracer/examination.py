"""Examines a jump of the loss with a few forward passes, which leave no trace in the training.

Earlier batches on today's weights show whether the weights broke. Today's batch in fp32 shows
whether the number format did. analysis/exams.py reads the result.
"""

import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from statistics import fmean
from typing import Any, SupportsFloat

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from repro.tracer.overflow import Overflows

EARLIER_BATCHES, STEPS_BETWEEN = 3, 10
NARROW = (torch.float16, torch.bfloat16)
SHARDED = ("FSDPModule", "FullyShardedDataParallel")


class NeedsOtherRanks(RuntimeError):
    """The other ranks go on training, so a pass that waited for them would hang."""


def examine(
    loss_fn: Callable[[Any], SupportsFloat], batch: Any, earlier: Sequence[tuple[Any, float]]
) -> dict[str, Any]:
    """Takes today's batch, and earlier ones with the losses that they had when trained on."""

    def loss(of: Any, mode: AbstractContextManager[Any]) -> float:
        with _leaving_no_trace(), mode:
            return float(loss_fn(of))

    overflows = Overflows()
    exam: dict[str, Any] = {
        "level": fmean(then for _, then in earlier),
        "earlier": fmean(loss(old, nullcontext()) for old, _ in earlier),
        "batch": loss(batch, overflows),
    }
    with suppress(RuntimeError):  # some kernels exist only for 16 bits
        exam["fp32"] = loss(batch, _Widened())
    return exam | ({"overflow": overflows.first} if overflows.first else {})


class _Widened(TorchDispatchMode):
    """Computes in fp32, whatever the weights' dtype and whatever casts the code makes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (op.is_view or op._schema.is_mutable):
            args, kwargs = tree_map(_widen, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


class _Alone(TorchDispatchMode):
    """Refuses every collective before it starts."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise NeedsOtherRanks(f"the loss waits for other ranks, in {op}")
        return op(*args, **(kwargs or {}))


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Puts back the random generators, and the attributes and buffers of each module that runs."""
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    met: set[int] = set()

    def before(module: nn.Module, _: Any) -> None:
        if has_ranks and _is_sharded(module):
            raise NeedsOtherRanks("the model's weights are sharded over the ranks")
        if id(module) not in met:
            met.add(id(module))
            undo.callback(_restorer(module))
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module.require_forward_param_sync = False  # or it would broadcast its buffers

    with ExitStack() as undo, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # An enclosing autocast would share its casts of the weights with this pass.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        with register_module_forward_pre_hook(before), _Alone() if has_ranks else nullcontext():
            yield


def _is_sharded(module: nn.Module) -> bool:
    """FSDP and DeepSpeed's ZeRO-3 gather weights in hooks, which must not be stopped halfway."""
    is_fsdp = any(kind.__name__ in SHARDED for kind in type(module).__mro__)
    return is_fsdp or any(hasattr(weight, "ds_id") for weight in module.parameters())


def _restorer(module: nn.Module) -> Callable[[], None]:
    attributes, buffers = dict(vars(module)), dict(module._buffers)
    values = [(buffer, buffer.clone()) for buffer in buffers.values() if buffer is not None]

    def restore() -> None:
        for own, saved in ((vars(module), attributes), (module._buffers, buffers)):
            own.clear()
            own.update(saved)
        with torch.no_grad():
            for buffer, value in values:
                if not torch.equal(buffer, value):
                    buffer.copy_(value)

    return restore
