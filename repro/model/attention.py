"""Causal attention, written out. The GPU's fused kernel has the same signature.

A kernel takes q as [B, H, T, D], and k and v with H heads or a divisor of H. It returns the output
and, if the variant asks for it, each head's largest logit. Given a list as `seen`, it also appends
the statistics of every query. Inputs are rounded to v's dtype, and logits are at least fp32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from repro.model.variants import Variant
from repro.numerics import soft_cap
from repro.probes.attention import QueryStats, query_stats

Attended = tuple[Tensor, Tensor | None]
Kernel = Callable[..., Attended]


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
        seen.append(query_stats(uncapped.detach(), logits.detach(), weights.detach(), future))
    max_logit = logits.detach().amax((0, 2, 3)) if variant.needs_max_logit else None
    return weights.to(v.dtype) @ v, max_logit


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Computes a @ b in at least fp32. Its gradients keep the inputs' precision."""
    if a.dtype.itemsize >= 4:
        return a @ b
    # Not an autograd.Function: compiled under vmap, its backward would be ignored.
    narrow = (a @ b).float()
    return a.detach().float() @ b.detach().float() + (narrow - narrow.detach())


def repeat_heads(shared: Tensor, heads: int, dim: int) -> Tensor:
    """Gives each query head its own copy of the key or value head that its group shares."""
    group = heads // shared.shape[dim]
    return shared if group == 1 else shared.repeat_interleave(group, dim)
