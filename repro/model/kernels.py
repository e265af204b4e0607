"""Causal attention in two forms with one signature: `eager` and `fused`.

Each takes q as [B, H, T, D], and k and v with H heads or a divisor of H. It returns the output
and, if the variant asks for it, each head's largest logit. Given a list, it also appends the
statistics of every query to it. Inputs are rounded to v's dtype; logits are at least fp32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from repro.model.fused_attention import attend, why_unsuited
from repro.model.variants import Variant
from repro.numerics import soft_cap
from repro.probes.attention import SATURATED_PROBABILITY

Attended = tuple[Tensor, Tensor | None]
Kernel = Callable[..., Attended]


class QueryStats(NamedTuple):
    """A kernel's by-products for each query, as [B, H, T] without gradients."""

    max_logit: Tensor
    """Before any cap."""
    entropy: Tensor
    top_weight: Tensor


def eager(
    q: Tensor, k: Tensor, v: Tensor, variant: Variant, seen: list[QueryStats] | None = None
) -> Attended:
    """Holds all T x T logits. Runs on any device, with any variant, under vmap."""
    k, v = (repeat_heads(x, q.shape[1], dim=1) for x in (k, v))
    uncapped = _wide_product(q.to(v.dtype), k.to(v.dtype).mT) * variant.scale
    positions = torch.arange(q.shape[-2], device=q.device)
    future = positions > positions[:, None]
    # The cap comes first: it would turn the mask's -inf into -cap.
    logits = soft_cap(uncapped, variant.cap).masked_fill(future, -torch.inf)
    weights = logits.softmax(-1)
    if seen is not None:
        seen.append(_query_stats(uncapped.detach(), logits.detach(), weights.detach(), future))
    max_logit = logits.detach().amax((0, 2, 3)) if variant.needs_max_logit else None
    return weights.to(v.dtype) @ v, max_logit


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Computes a @ b in at least fp32.

    For bf16 inputs its gradients are bf16 products, as in `fused`.
    """
    if a.dtype != torch.bfloat16:
        return a @ b
    # Not an autograd.Function: compiled under vmap, its backward would be ignored.
    narrow = (a @ b).float()
    return a.detach().float() @ b.detach().float() + (narrow - narrow.detach())


def _query_stats(uncapped: Tensor, logits: Tensor, weights: Tensor, future: Tensor) -> QueryStats:
    # log p is the top weight's log plus the logit's distance below the top: one log a row.
    top_weight = weights.amax(-1)
    below_top = (logits - logits.amax(-1, keepdim=True)).masked_fill(future, 0)
    entropy = -(weights * below_top).sum(-1) - top_weight.log()
    return QueryStats(uncapped.masked_fill(future, -torch.inf).amax(-1), entropy, top_weight)


def fused(
    q: Tensor, k: Tensor, v: Tensor, variant: Variant, seen: list[QueryStats] | None = None
) -> Attended:
    """Runs our Triton kernel, which holds one tile of the logits at a time."""
    output, _, totals, max_logits, entropies = attend(
        q.to(v.dtype), k.to(v.dtype), v, variant.scale, variant.cap
    )
    if seen is not None:
        seen.append(QueryStats(max_logits, entropies, 1 / totals))
    wanted = variant.needs_max_logit
    return output, soft_cap(max_logits.amax((0, 2)), variant.cap) if wanted else None


def choose_kernel(
    variants: Sequence[Variant], dtype: torch.dtype, device: torch.device, wanted: str
) -> tuple[Kernel, str | None]:
    """Returns the kernel for `run.attention`, and the reason if that asks for `fused` in vain."""
    if not variants or wanted == "written_out" or (wanted == "auto" and device.type != "cuda"):
        return eager, None
    if reason := next(filter(None, (why_unsuited(v, dtype, device) for v in variants)), None):
        return eager, reason if wanted == "fused" else None
    return fused, None


def repeat_heads(shared: Tensor, heads: int, dim: int) -> Tensor:
    """Gives each query head its own copy of the key or value head that its group shares."""
    group = heads // shared.shape[dim]
    return shared if group == 1 else shared.repeat_interleave(group, dim)


def summarise_heads(stats: QueryStats) -> Tensor:
    """Reduces a kernel's by-products to `max_logit`, `entropy` and `saturated`, as [H, 3]."""
    # The first query sees one key, so it has no choice.
    top_weight_BHT = stats.top_weight[..., 1:]
    saturated_BHT = (top_weight_BHT > SATURATED_PROBABILITY) + 0 * top_weight_BHT  # keeps NaN
    signals = stats.max_logit.amax((0, 2)), stats.entropy.mean((0, 2)), saturated_BHT.mean((0, 2))
    return torch.stack(signals, 1)
