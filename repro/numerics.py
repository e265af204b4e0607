"""Tensor operations that the model and the probes share."""

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """Casts to at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)
