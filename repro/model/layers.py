"""Layers with explicit dtypes, so that CPU and CUDA compute the same thing."""

from functools import partial

import torch
from torch import Tensor, nn

from repro.numerics import upcast

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0


class Linear(nn.Module):
    """Multiplies in its weight's dtype. Mixed precision is a cast of these weights alone."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(fan_out, fan_in))

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.weight.dtype) @ self.weight.mT

    def after_init(self) -> None:
        """Is called once the weight has its initial value."""

    def after_step(self) -> dict[str, Tensor]:
        """Returns new values for this layer's tensors, by name, after each optimiser step."""
        return {}


class Norm(nn.Module):
    """LayerNorm (`center`) or RMSNorm over the last dimension, in at least fp32."""

    def __init__(
        self,
        size: int,
        center: bool = True,
        gain: bool = True,
        bias: bool = False,
        eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        self.center, self.eps = center, eps
        self.gain = nn.Parameter(torch.ones(size)) if gain else None
        self.bias = nn.Parameter(torch.zeros(size)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = upcast(x)
        if self.center:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)
        x = x if self.gain is None else x * self.gain
        return x if self.bias is None else x + self.bias


def rope_table(seq_len: int, head_dim: int) -> Tensor:
    """Cosines and sines as [2, T, 1, D/2]. The angles are computed in float64."""
    # Even for a model on the meta device, where arithmetic takes seconds to load.
    exact = partial(torch.arange, dtype=torch.float64, device="cpu")
    angles = exact(seq_len)[:, None, None] * ROPE_BASE ** (-exact(0, head_dim, 2) / head_dim)
    return torch.stack([angles.cos(), angles.sin()]).float()


def rotate(x_BTHD: Tensor, table: Tensor) -> Tensor:
    """Applies RoPE, pairing channel i with channel i + D/2."""
    cos, sin = table[:, : x_BTHD.shape[1]]
    first, second = x_BTHD.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
