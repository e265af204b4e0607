"""Moves signals, which are named tensors of [N, ...], off the device and into records."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.numerics import Tensors

Record = dict[str, Any]


def over_micro_batches(parts: Sequence[Tensors]) -> Tensors:
    """Joins the signals of a step's micro-batches: the largest of logits, the mean of the rest."""
    if len(parts) == 1:
        return parts[0]
    each = {name: torch.stack([signals[name] for signals in parts]) for name in parts[0]}
    maxima = "head_max_logit", "after_step_logit"
    return {name: x.amax(0) if name in maxima else x.mean(0) for name, x in each.items()}


def download(signals: Tensors) -> list[Record]:
    """Copies the signals from the device in one transfer, as a record for each run."""
    columns = [x.tolist() for x in unpack(pack(signals).cpu(), signals).values()]
    return [dict(zip(signals, row, strict=True)) for row in zip(*columns, strict=True)]


def pack(signals: Tensors) -> Tensor:
    return torch.cat([x.float().reshape(len(x), -1) for x in signals.values()], 1)


def unpack(packed: Tensor, like: Tensors) -> Tensors:
    """Undoes `pack`. Counts and indices become integers again."""
    parts = packed.split([x.shape[1:].numel() for x in like.values()], 1)
    return {
        name: (part if x.is_floating_point() else part.long()).reshape(x.shape)
        for (name, x), part in zip(like.items(), parts, strict=True)
    }
