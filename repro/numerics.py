"""Tensor operations that the model, the probes and the step share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

Tensors = dict[str, Tensor]


def upcast(x: Tensor) -> Tensor:
    """Casts to at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def map_runs(function: Callable[[Tensors, Tensor], Any], weights: Tensors, inputs: Tensor) -> Any:
    """Applies a function of one run's weights and inputs to N runs, given as [N, ...]."""
    if len(inputs) > 1:
        return vmap(function)(weights, inputs)
    # A single run skips vmap, so that code which cannot run under it still trains.
    one = function({name: w.squeeze(0) for name, w in weights.items()}, inputs.squeeze(0))
    return _with_run_axis(one)


def _with_run_axis(outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return outputs[None]
    if isinstance(outputs, dict):
        return {name: x[None] for name, x in outputs.items()}
    return tuple(_with_run_axis(x) for x in outputs)
