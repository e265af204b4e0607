"""The ways of taming attention logits. Each is one class here and one file in configs/norm/."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import validate_call
from torch import Tensor, nn

from repro.config.schema import Positive
from repro.model.layers import NORM_EPS, Linear, Norm


@dataclass(frozen=True)
class Shape:
    """The sizes of a layer's attention, which every variant is given."""

    heads: int
    head_dim: int
    seq_len: int
    kv_heads: int | None = None
    """How many heads k and v have, if groups of query heads share them."""


class Variant(nn.Module):
    """Plain attention, and the base of every variant. Each layer has its own instance.

    Methods must not branch on tensor values or change tensors in place: they run under vmap.
    """

    pre_norm = True
    """Whether a LayerNorm precedes the attention."""
    needs_max_logit = False
    """Whether `after_step` runs, which costs a reduction over the logits at every step."""

    @validate_call
    def __init__(self, shape: Shape, cap: Positive | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.scale = shape.head_dim**-0.5
        self.cap = cap

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor) -> tuple[Tensor, Tensor]:
        return q_BTHD, k_BTHD

    def values(self, v_BTHD: Tensor) -> Tensor:
        return v_BTHD

    def linear(self, fan_in: int, fan_out: int) -> Linear:
        """Makes each linear layer of the block."""
        return Linear(fan_in, fan_out)

    def after_step(self, wq: Tensor, wk: Tensor, max_logit_H: Tensor) -> tuple[Tensor, Tensor]:
        """Returns new query and key weights, given the step's largest logit in each head."""
        return wq, wk


class HeadNorm(Variant):
    """LayerNorm (Dehghani et al.) or RMSNorm (Qwen3) of each head, with gains shared by heads."""

    def __init__(self, shape: Shape, center: bool, gain: bool, cap: Positive | None = None) -> None:
        super().__init__(shape, cap)
        self.q_norm = Norm(shape.head_dim, center, gain)
        self.k_norm = Norm(shape.head_dim, center, gain)

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(q_BTHD), self.k_norm(k_BTHD)


class ProjectionNorm(Variant):
    """One norm over all the heads together (OLMo 2)."""

    def __init__(self, shape: Shape, center: bool, gain: bool) -> None:
        super().__init__(shape)
        self.q_norm = Norm(shape.heads * shape.head_dim, center, gain)
        self.k_norm = Norm((shape.kv_heads or shape.heads) * shape.head_dim, center, gain)

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self.q_norm(q_BTHD.flatten(-2)), self.k_norm(k_BTHD.flatten(-2))
        return q.reshape(q_BTHD.shape), k.reshape(k_BTHD.shape)


class QKVNorm(HeadNorm):
    """LayerNorm of q, k and v in place of the pre-norm (Rybakov et al.)."""

    pre_norm = False

    def __init__(self, shape: Shape, gain: bool) -> None:
        super().__init__(shape, center=True, gain=gain)
        self.v_norm = Norm(shape.head_dim, gain=gain)

    def values(self, v_BTHD: Tensor) -> Tensor:
        return self.v_norm(v_BTHD)


class L2Norm(Variant):
    """Cosine attention times one scalar, in place of 1/sqrt(head dim) (Henry et al.)."""

    def __init__(self, shape: Shape, gain: bool) -> None:
        super().__init__(shape)
        self.scale = 1.0
        start = math.log2(shape.seq_len**2 - shape.seq_len)
        self.gain = nn.Parameter(torch.tensor([start])) if gain else start

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor) -> tuple[Tensor, Tensor]:
        return self.gain * _unit(q_BTHD), _unit(k_BTHD)


class Kappa(Variant):
    """Forces large logits, by giving q and k an RMS of sqrt(kappa) (Wortsman et al.)."""

    def __init__(self, shape: Shape, kappa: Positive) -> None:
        super().__init__(shape)
        self.rms = math.sqrt(kappa)
        self.norm = Norm(shape.head_dim, center=False, gain=False)

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor) -> tuple[Tensor, Tensor]:
        return self.rms * self.norm(q_BTHD), self.rms * self.norm(k_BTHD)


class QKClip(Variant):
    """Rescales the weights of each head whose max logit exceeded tau (Kimi K2)."""

    needs_max_logit = True

    def __init__(self, shape: Shape, tau: Positive) -> None:
        super().__init__(shape)
        self.tau = tau

    def after_step(self, wq: Tensor, wk: Tensor, max_logit_H: Tensor) -> tuple[Tensor, Tensor]:
        factor_H = torch.sqrt(self.tau / max_logit_H.clamp(min=self.tau))
        rows = factor_H[:, None].expand(-1, self.shape.head_dim).reshape(-1, 1)
        # A shared key serves other heads too, so then the query takes the whole factor.
        return (wq * rows, wk * rows) if len(wq) == len(wk) else (wq * rows * rows, wk)


class SpectralLinear(Linear):
    """gamma x W / sigma(W), where one power iteration a step tracks sigma."""

    left: Tensor
    right: Tensor

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__(fan_in, fan_out)
        self.gamma = nn.Parameter(torch.ones(1))
        self.register_buffer("left", torch.zeros(fan_out))
        self.register_buffer("right", torch.zeros(fan_in))

    def forward(self, x: Tensor) -> Tensor:
        sigma = (self.left[:, None] * self.weight * self.right).sum()
        return super().forward(x) * (self.gamma / sigma)

    def after_init(self) -> None:
        left, _, right = torch.linalg.svd(self.weight.detach(), full_matrices=False)
        self.left, self.right = left[:, 0].clone(), right[0].clone()

    def after_step(self) -> dict[str, Tensor]:
        left = F.normalize((self.weight * self.right).sum(1), dim=0)
        return {"left": left, "right": F.normalize((left[:, None] * self.weight).sum(0), dim=0)}


class SigmaReparam(Variant):
    """Spectral reparametrisation of every linear layer in the block (Zhai et al.)."""

    def linear(self, fan_in: int, fan_out: int) -> Linear:
        return SpectralLinear(fan_in, fan_out)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + NORM_EPS**2)
