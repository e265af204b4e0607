"""Per-head statistics of attention, computed a few query rows at a time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from repro.numerics import soft_cap, upcast

MAX_LOGITS_AT_ONCE = 2**22
SATURATED_PROBABILITY = 0.99

RowBias = Callable[[slice], Tensor]
"""What is added to the given query rows' logits, broadcastable to [B, H, rows, keys].

-inf hides a key. A query that sees no key is left out of every statistic.
"""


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

    `score_mod` takes the given query rows' logits, and stands in for the cap.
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
            weights = (scores + offsets).masked_fill_(hidden, -math.inf).softmax(-1)
            top_BHT[..., rows], top_key = logits.masked_fill_(hidden, -math.inf).max(-1)
            top_key_norm_BHT[..., rows] = k_norm_BHS.gather(-1, top_key)
            entropy_BHT[..., rows] = torch.special.entr(weights).sum(-1)
            top_weight_BHT[..., rows] = weights.amax(-1)
            visible_BHT[..., rows] = (~hidden).sum(-1)
            received_BHS += torch.where(visible_BHT[..., rows, None] > 1, weights, 0).sum(-2)
            key_seen_BHS |= ~hidden.all(-2)
            if output is not None and v_BHSD is not None:
                output[:, :, rows] = weights.to(v_BHSD.dtype) @ v_BHSD

        counted = visible_BHT > 0
        saturated = (top_weight_BHT > SATURATED_PROBABILITY) + 0 * top_weight_BHT  # keeps NaN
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
            "saturated": _head_mean(saturated, chooses),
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
