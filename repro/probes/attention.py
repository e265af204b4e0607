"""Statistics of each attention head: three at every step, and more in a probe."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.numerics import Tensors, soft_cap, upcast

MAX_LOGITS_AT_ONCE = 2**22
SATURATED_PROBABILITY = 0.99
DEAD_HEAD_SATURATION = 0.9

RowBias = Callable[[slice], Tensor]
"""What is added to the given query rows' logits, broadcastable to [B, H, rows, keys].

-inf hides a key. A query that sees no key is left out of every statistic.
"""


class QueryStats(NamedTuple):
    """What attention shows of each query, as [B, H, T] without gradients."""

    max_logit: Tensor
    """Before any cap."""
    entropy: Tensor
    top_weight: Tensor


def query_stats(uncapped: Tensor, logits: Tensor, weights: Tensor, hidden: Tensor) -> QueryStats:
    """Takes the logits before and after any cap and mask, their softmax, and the mask."""
    # log p is the top weight's log plus the logit's distance below the top: one log a row.
    top_weight = weights.amax(-1)
    below_top = (logits - logits.amax(-1, keepdim=True)).masked_fill(weights == 0, 0)
    # Subtracting from 0 gives a saturated row 0.0, where negating would give -0.0.
    entropy = 0 - (weights * below_top).sum(-1) - top_weight.log()
    return QueryStats(uncapped.masked_fill(hidden, -math.inf).amax(-1), entropy, top_weight)


def head_signals(calls: Sequence[QueryStats]) -> Tensors:
    """Reduces each call of causal attention to a step's signals, as [calls, H]."""
    if not calls:
        return {}
    max_logit, entropy, top_weight = (torch.stack(each) for each in zip(*calls, strict=True))
    return {
        "head_max_logit": max_logit.amax((1, 3)),
        "head_entropy": entropy.mean((1, 3)),
        # The first query sees one key, so it has no choice.
        "head_saturated": _is_saturated(top_weight[..., 1:]).mean((1, 3)),
    }


def _is_saturated(top_weight: Tensor) -> Tensor:
    return (top_weight > SATURATED_PROBABILITY) + 0 * top_weight  # keeps NaN


def count_dead(saturated_LH: Tensor) -> Tensor:
    return (saturated_LH > DEAD_HEAD_SATURATION).sum()


def causal_bias(keys: int, device: torch.device) -> RowBias:
    def bias(rows: slice) -> Tensor:
        queries = torch.arange(rows.start, rows.stop, device=device)
        return torch.where(torch.arange(keys, device=device) > queries[:, None], -math.inf, 0.0)

    return bias


@torch.no_grad()
def measure_attention(
    q_BHTD: Tensor,
    k_BHSD: Tensor,
    scale: float,
    bias: RowBias,
    cap: float | None = None,
    v_BHSD: Tensor | None = None,
    max_logits: int = MAX_LOGITS_AT_ONCE,
    score_mod: Callable[[Tensor, slice], Tensor] | None = None,
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Returns statistics as [H] tensors and, given v, the attention's output. NaN in gives NaN out.

    It holds a few query rows' logits at a time. `score_mod` takes those logits and rows, and
    stands in for the cap.
    """
    with _without_autocast(q_BHTD.device.type):
        q, k = upcast(q_BHTD), upcast(k_BHSD)
        batch, heads, queries, _ = q.shape
        k_norm_BHS = k.norm(dim=-1)
        q_norm_BHT = q.norm(dim=-1)
        top_BHT, entropy_BHT, top_weight_BHT, top_key_norm_BHT, visible_BHT = q.new_empty(
            5, batch, heads, queries
        )
        key_seen_BHS = torch.zeros_like(k_norm_BHS, dtype=torch.bool)
        received_BHS = torch.zeros_like(k_norm_BHS)
        top_score_H = q.new_full((heads,), -math.inf)
        output = None if v_BHSD is None else v_BHSD.new_empty(*q.shape[:3], v_BHSD.shape[-1])

        step = max(1, max_logits // (batch * heads * k.shape[2]))
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            offsets = bias(rows)
            hidden = offsets == -math.inf
            logits = q[:, :, rows] @ k.mT * scale
            scores = score_mod(logits, rows) if score_mod else soft_cap(logits, cap)
            if score_mod:
                top_scores = scores.masked_fill(hidden, -math.inf).amax((0, 2, 3))
                top_score_H = top_score_H.maximum(top_scores)
            masked = (scores + offsets).masked_fill_(hidden, -math.inf)
            weights = masked.softmax(-1)
            stats = query_stats(logits, masked, weights, hidden)
            top_BHT[..., rows], entropy_BHT[..., rows], top_weight_BHT[..., rows] = stats
            top_key = logits.masked_fill_(hidden, -math.inf).argmax(-1)
            top_key_norm_BHT[..., rows] = k_norm_BHS.gather(-1, top_key)
            visible_BHT[..., rows] = (~hidden).sum(-1)
            received_BHS += torch.where(visible_BHT[..., rows, None] > 1, weights, 0).sum(-2)
            key_seen_BHS |= ~hidden.all(-2)
            if output is not None and v_BHSD is not None:
                output[:, :, rows] = weights.to(v_BHSD.dtype) @ v_BHSD

        counted = visible_BHT > 0
        cosine = top_BHT / (scale * q_norm_BHT * top_key_norm_BHT).clamp(min=1e-30)
        max_logit = top_BHT.amax((0, 2))
        # A query with one visible key has no choice, so it says nothing about where heads look.
        chooses = visible_BHT > 1
        # Not key 0, which may be padding.
        on_first_BH1 = received_BHS.gather(-1, key_seen_BHS.byte().argmax(-1, keepdim=True))
        return {
            "max_logit": max_logit,
            "max_logit_capped": top_score_H if score_mod else soft_cap(max_logit, cap),
            "entropy": _head_mean(entropy_BHT, counted),
            "uniform_entropy": _head_mean(visible_BHT.log(), counted),
            "saturated": _head_mean(_is_saturated(top_weight_BHT), chooses),
            "first_token": on_first_BH1.sum((0, 2)) / chooses.sum((0, 2)),
            "q_norm": _head_mean(q_norm_BHT, counted),
            "k_norm": _head_mean(k_norm_BHS, key_seen_BHS),
            "qk_cosine": _head_mean(cosine, counted),
        }, output


def _head_mean(values_BHT: Tensor, counted_BHT: Tensor) -> Tensor:
    return torch.where(counted_BHT, values_BHT, 0).sum((0, 2)) / counted_BHT.sum((0, 2))


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    """Keeps a user's autocast from rounding the logits that are measured."""
    has_autocast = torch.amp.is_autocast_available(device)
    return torch.autocast(device, enabled=False) if has_autocast else nullcontext()
