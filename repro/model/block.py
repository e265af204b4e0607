"""One Transformer block. `arch` chooses its parts, and a variant tames its attention.

Shapes in names: B sequences, T positions, C width, H heads, D head dim.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.config.schema import ArchConfig, ModelConfig
from repro.errors import UserError
from repro.model.attention import Attended, Kernel
from repro.model.gelu import Gelu
from repro.model.layers import Linear, Norm, rotate
from repro.model.variants import Variant
from repro.numerics import upcast

DEFAULT_ARCH = ArchConfig()


def make_norm(width: int, arch: ArchConfig) -> Norm:
    center = arch.norm == "layernorm"
    return Norm(width, center, bias=arch.bias and center, eps=arch.norm_eps)


class Projections(nn.Module):
    """Holds linear layers that the variant makes, and adds any biases outside them."""

    def add_linears(self, variant: Variant, bias: bool, **shapes: tuple[int, int]) -> None:
        for name, (fan_in, fan_out) in shapes.items():
            linear = variant.linear(fan_in, fan_out)
            if not isinstance(linear, Linear):
                raise UserError(
                    f"{type(variant).__name__}.linear() returned a {type(linear).__name__}, which "
                    "would miss the recipe's initialisation, Muon and bf16. Return a "
                    "repro.model.layers.Linear, or a subclass of it."
                )
            self.add_module(name, linear)
            own_bias = nn.Parameter(torch.zeros(fan_out)) if bias else None
            self.register_parameter(f"{name}_bias", own_bias)

    def project(self, name: str, x: Tensor) -> Tensor:
        return self.add_bias(name, getattr(self, name)(x))

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias")
        return y if bias is None else y + bias


class Attention(Projections):
    """Multi-head attention, whose queries, keys and values pass through the variant."""

    q: Linear
    k: Linear
    v: Linear
    q_bias: Tensor | None
    k_bias: Tensor | None

    def __init__(
        self, config: ModelConfig, variant: Variant, arch: ArchConfig = DEFAULT_ARCH
    ) -> None:
        super().__init__()
        self.config = config
        self.variant = variant
        shared_width = config.head_dim * (config.kv_heads or config.heads)
        full, shared = (config.width, config.width), (config.width, shared_width)
        self.add_linears(variant, arch.bias, q=full, k=shared, v=shared, out=full)
        if config.gate:
            self.add_linears(variant, arch.bias, gate=full)
        else:
            self.gate = None

    def forward(self, x_BTC: Tensor, rope: Tensor | None, kernel: Kernel) -> Attended:
        q, k, v = (x.reshape(*x_BTC.shape[:2], -1, self.config.head_dim) for x in self.qkv(x_BTC))
        q, k, v = upcast(q), upcast(k), self.variant.values(v).to(self.v.weight.dtype)
        if rope is None:
            q, k = self.variant(q, k)
        elif self.config.norm_after_rope:
            q, k = self.variant(rotate(q, rope), rotate(k, rope))
        else:
            q, k = (rotate(x, rope) for x in self.variant(q, k))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        heads_BHTD, max_logit_H = kernel(q, k, v, self.variant)
        mixed_BTC = heads_BHTD.transpose(1, 2).flatten(2)
        if self.config.gate:
            mixed_BTC = mixed_BTC * torch.sigmoid(self.project("gate", x_BTC))
        return self.project("out", mixed_BTC), max_logit_H

    def qkv(self, x_BTC: Tensor) -> list[Tensor]:
        return [self.project(name, x_BTC) for name in "qkv"]

    def after_step(self, max_logit_H: Tensor) -> dict[str, Tensor]:
        """Returns the variant's new query and key weights. A bias goes along as one more column."""
        biases = self.q_bias, self.k_bias
        wq, wk = (
            weight if bias is None else torch.cat([weight, bias[:, None]], 1)
            for weight, bias in zip((self.q.weight, self.k.weight), biases, strict=True)
        )
        changed = {}
        for name, new in zip("qk", self.variant.after_step(wq, wk, max_logit_H), strict=True):
            changed[f"{name}.weight"] = new[:, : self.config.width]
            if biases[0] is not None:
                changed[f"{name}_bias"] = new[:, -1]
        return changed


class Block(Projections):
    """One Transformer block.

    For another design, subclass it and override `forward`, which runs under vmap. As a third
    output it may give a dictionary with any of `aux_loss`, `scalars` and `router_logits`.
    """

    def __init__(
        self, config: ModelConfig, variant: Variant, arch: ArchConfig = DEFAULT_ARCH
    ) -> None:
        super().__init__()
        self.arch, width = arch, config.width

        def norm(wanted: bool) -> nn.Module:
            return make_norm(width, arch) if wanted else nn.Identity()

        before, behind = arch.norm_place in ("pre", "both"), arch.norm_place != "pre"
        self.attention_norm = norm(before and variant.pre_norm)
        self.attention = Attention(config, variant, arch)
        self.attention_out_norm = norm(behind)
        self.mlp_norm = norm(before)
        # A gated MLP has three matrices, so it is narrower for the same size.
        is_gated = arch.mlp == "swiglu"
        ratio = arch.mlp_ratio or (8 / 3 if is_gated else 4)
        hidden = 4 * width if ratio == 4 else 8 * max(1, round(ratio * width / 8))
        self.add_linears(variant, arch.bias, up=(width, hidden), down=(hidden, width))
        if is_gated:
            self.add_linears(variant, arch.bias, gate=(width, hidden))
        self.gelu = nn.GELU("tanh") if arch.mlp == "gelu_tanh" else Gelu()
        self.mlp_out_norm = norm(behind)

    def forward(self, x_BTC: Tensor, rope: Tensor | None, kernel: Kernel) -> Attended:
        attended_BTC, max_logit_H = self.attention(self.attention_norm(x_BTC), rope, kernel)
        x_BTC = self._join(x_BTC, attended_BTC, self.attention_out_norm)
        return self._join(x_BTC, self.mlp(self.mlp_norm(x_BTC)), self.mlp_out_norm), max_logit_H

    def mlp(self, x_BTC: Tensor) -> Tensor:
        up = self.project("up", x_BTC)
        if self.arch.mlp == "swiglu":
            return self.project("down", F.silu(self.project("gate", x_BTC)) * up)
        return self.project("down", self.gelu(up))

    def _join(self, residual: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        is_post = self.arch.norm_place == "post"
        return (norm(residual + branch) if is_post else residual + norm(branch)).to(residual.dtype)
