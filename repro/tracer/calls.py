"""Puts calls of SDPA and FlexAttention in one form, and measures them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from repro.errors import UserError
from repro.probes.attention import causal_bias, measure_attention

# Models write "hidden" as a large finite number, from BERT's -10,000 to the dtype's minimum.
HIDDEN_BELOW = -9000.0
MEANS_OVER_CHOOSERS = ("saturated", "first_token")


@dataclass(frozen=True)
class Measured:
    """Statistics as [head], with the numbers of queries that they are means over."""

    stats: dict[str, Tensor]
    queries: Tensor
    choosers: Tensor
    """Queries that see more than one key."""

    def pooled(self, other: "Measured") -> "Measured":
        stats = {}
        for name, value in self.stats.items():
            values = torch.stack([value, other.stats[name]])
            counts = torch.stack(
                [m.choosers if name in MEANS_OVER_CHOOSERS else m.queries for m in (self, other)]
            )
            mean = torch.where(counts > 0, values * counts, 0).sum(0) / counts.sum(0)
            stats[name] = values.amax(0) if name.startswith("max_") else mean
        return Measured(stats, self.queries + other.queries, self.choosers + other.choosers)


@dataclass(frozen=True)
class Call:
    """The queries, keys, scale and mask of one attention call."""

    query: Tensor
    key: Tensor
    scale: float
    mask: Tensor | Callable[[slice], Tensor] | None = None
    """Boolean or additive. A function gives the part for some query rows."""
    is_causal: bool = False
    cap: float | None = None
    score_mod: Callable[[Tensor, slice], Tensor] | None = None

    @torch.no_grad()
    def measure(self, real_queries: Tensor | None) -> Measured:
        query, key = self.query, self.key
        if query.is_nested:
            raise TypeError("nested tensors cannot be read; pass a padded batch")
        if query.ndim > 3 and key.ndim > 3 and 1 < key.shape[-3] < query.shape[-3]:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
        leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        q, k = (_as_bhtd(x.expand(*leading, *x.shape[-2:])) for x in (query, key))
        if real_queries is not None and real_queries.shape != (q.shape[0], q.shape[2]):
            raise UserError(
                f"padding_mask has shape {tuple(real_queries.shape)}, but a layer attends from "
                f"{q.shape[0]} sequences of {q.shape[2]} tokens. Leave it out for this model."
            )
        keys = k.shape[2]
        causal = causal_bias(keys, q.device)
        visible_BHT = torch.zeros(q.shape[:3], device=q.device)

        def bias(rows: slice) -> Tensor:
            total = causal(rows) if self.is_causal else q.new_zeros(1, keys, dtype=torch.float32)
            if callable(self.mask):
                total = with_mask(total, self.mask(rows))
            elif self.mask is not None:
                whole = self.mask.expand(*leading, q.shape[2], keys)
                total = with_mask(total, _as_bhtd(whole[..., rows, :]))
            if real_queries is not None:
                total = with_mask(total, real_queries[:, None, rows, None].to(q.device, torch.bool))
            visible_BHT[..., rows] = (total != -math.inf).sum(-1)
            return total

        stats, _ = measure_attention(q, k, self.scale, bias, self.cap, score_mod=self.score_mod)
        return Measured(stats, (visible_BHT > 0).sum((0, 2)), (visible_BHT > 1).sum((0, 2)))


def with_mask(bias: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, -math.inf)
    return torch.where(mask <= HIDDEN_BELOW, -math.inf, bias + mask)


def sdpa_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call:
    """Takes the arguments of `scaled_dot_product_attention`."""
    # torch's CausalBias, whose module takes seconds to import.
    if materialize := getattr(attn_mask, "_materialize", None):
        attn_mask = materialize(query.device)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Call(query, key, scale, attn_mask, is_causal)


def _as_bhtd(x: Tensor) -> Tensor:
    """Reshapes to [B, H, T, D].

    Three dimensions are single heads, and more than four hold groups of heads.
    """
    x = x[None] if x.ndim == 2 else x
    return x[:, None] if x.ndim == 3 else x.flatten(1, -3)


def is_flex(func: Any) -> bool:
    return getattr(func, "__name__", "") == "flex_attention"


def run_flex(operator: Any, args: tuple[Any, ...]) -> Any:
    """Traces FlexAttention, since only then does a bias in its score_mod get gradients."""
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
    """Takes the arguments of the operator behind `flex_attention`."""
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
