"""FlexAttention, which `watch` meets as the higher-order operator behind `flex_attention`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from repro.probes.calls import HIDDEN_BELOW, Call


def is_flex(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "flex_attention"


def run_flex(operator: Any, args: tuple[Any, ...]) -> Any:
    """Only tracing gives gradients to what a score_mod closes over, such as a learned bias."""
    if not torch.is_grad_enabled():
        return operator(*args)
    with torch.compiler.set_stance("default"):
        # Tracing fills in the remaining arguments.
        return _traced(operator)(*args[:7])


@cache
def _traced(operator: Any) -> Callable[..., Any]:
    return torch.compile(lambda *args: operator(*args), backend="eager")


def flex_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    *_: Any,
) -> Call:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    batches, heads, queries, keys = (
        torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])
    )

    def modify(logits: Tensor, rows: slice) -> Tensor:
        with TransformGetItemToIndex():
            for_all = _vmap_for_bhqkv(score_mod, prefix=(0,))
            return for_all(logits, batches, heads, queries[rows], keys)

    def visible(rows: slice) -> Tensor:
        with TransformGetItemToIndex():
            allowed = _vmap_for_bhqkv(block_mask[-1], ())(batches, heads, queries[rows], keys)
        # A score_mod can hide keys too.
        zeros = torch.zeros(allowed.shape, device=query.device)
        return allowed & ~(modify(zeros, rows) <= HIDDEN_BELOW)

    return Call(query, key, scale, visible, score_mod=modify)
