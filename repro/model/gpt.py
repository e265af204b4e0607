"""The decoder of Wortsman et al.: pre-LayerNorm, no biases, RoPE, GELU and an untied head.

Shapes in names: B sequences, T positions, C width, H heads, D head dim, L layers.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.config.schema import ModelConfig
from repro.errors import UserError
from repro.model.gelu import Gelu
from repro.model.kernels import Attended, Kernel, written_out
from repro.model.layers import Linear, Norm, rope_table, rotate, upcast
from repro.model.seam import Anatomy, Stage, tensor_names
from repro.model.variants import Variant

# The standard deviation of a unit normal cut at +-2.
TRUNCATED_STD = 0.8796256610342398


def _linear(variant: Variant, fan_in: int, fan_out: int) -> Linear:
    linear = variant.linear(fan_in, fan_out)
    if not isinstance(linear, Linear):
        raise UserError(
            f"{type(variant).__name__}.linear() returned a {type(linear).__name__}, which would "
            "miss the recipe's initialisation, Muon and bf16. Return a repro.model.layers.Linear, "
            "or a subclass of it."
        )
    return linear


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, variant: Variant) -> None:
        super().__init__()
        self.config = config
        self.variant = variant
        width = config.width
        self.q, self.k, self.v, self.out = (_linear(variant, width, width) for _ in range(4))
        self.gate = _linear(variant, width, width) if config.gate else None

    def forward(self, x_BTC: Tensor, rope: Tensor, kernel: Kernel) -> Attended:
        split = (*x_BTC.shape[:2], self.config.heads, self.config.head_dim)
        q, k, v = (linear(x_BTC).reshape(split) for linear in (self.q, self.k, self.v))
        q, k, v = upcast(q), upcast(k), self.variant.values(v).to(self.v.weight.dtype)
        if self.config.norm_after_rope:
            q, k = self.variant(rotate(q, rope), rotate(k, rope))
        else:
            q, k = (rotate(x, rope) for x in self.variant(q, k))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        heads_BHTD, max_logit_H = kernel(q, k, v, self.variant)
        mixed_BTC = heads_BHTD.transpose(1, 2).flatten(2)
        if self.gate is not None:
            mixed_BTC = mixed_BTC * torch.sigmoid(self.gate(x_BTC))
        return self.out(mixed_BTC), max_logit_H


class Block(nn.Module):
    def __init__(self, config: ModelConfig, variant: Variant) -> None:
        super().__init__()
        self.attention_norm = Norm(config.width) if variant.pre_norm else nn.Identity()
        self.attention = Attention(config, variant)
        self.mlp_norm = Norm(config.width)
        self.up = _linear(variant, config.width, 4 * config.width)
        self.gelu = Gelu()
        self.down = _linear(variant, 4 * config.width, config.width)

    def forward(self, x_BTC: Tensor, rope: Tensor, kernel: Kernel) -> Attended:
        attended_BTC, max_logit_H = self.attention(self.attention_norm(x_BTC), rope, kernel)
        x_BTC = x_BTC + attended_BTC
        return x_BTC + self.down(self.gelu(self.up(self.mlp_norm(x_BTC)))), max_logit_H

    def probed_weights(self) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The query and key weights as [H, D, C], and the sizes of the gains that act on them."""
        attention, gains = self.attention, {}
        if of_variant := [gain.flatten() for gain in attention.variant.parameters()]:
            gains["qk_gain_max"] = torch.cat(of_variant).abs().max()
        for gain in self.attention_norm.parameters():
            gains["pre_norm_gain_rms"] = gain.square().mean().sqrt()
        split = (attention.config.heads, attention.config.head_dim, -1)
        return attention.q.weight.reshape(split), attention.k.weight.reshape(split), gains


class GPT(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        seq_len: int,
        make_variant: Callable[[], Variant],
        center_head: bool = False,
    ) -> None:
        super().__init__()
        self.center_head = center_head
        self.embedding = nn.Parameter(torch.empty(vocab_size, config.width))
        self.variants = [make_variant() for _ in range(config.depth)]
        self.blocks = nn.ModuleList(Block(config, variant) for variant in self.variants)
        self.final_norm = Norm(config.width)
        self.head = Linear(config.width, vocab_size)
        # Not a buffer: buffers are per run, and a stack shares this table.
        self.rope = rope_table(seq_len, config.head_dim)

    def forward(self, tokens_BT: Tensor, kernel: Kernel = written_out) -> tuple[Tensor, Tensor]:
        """The head's input, and max logits as [L, H] (empty unless the variant asks for them).

        The loss applies the head, so that it need not hold all output logits at once.
        """
        x_BTC, _ = self._embed(tokens_BT)
        max_logits = []
        for block in self.blocks:
            x_BTC, max_logit_H = block(x_BTC, self.rope, kernel)
            if max_logit_H is not None:
                max_logits.append(max_logit_H)
        max_logit_LH = torch.stack(max_logits) if max_logits else x_BTC.new_zeros(0)
        return self.final_norm(x_BTC), max_logit_LH

    def _embed(self, tokens_BT: Tensor) -> Attended:
        return F.embedding(tokens_BT, self.embedding), None

    def stages(self, kernel: Kernel) -> list[Stage]:
        def through(block: Block, x_BTC: Tensor) -> Any:
            return block(x_BTC, self.rope, kernel)

        def stage(path: str, call: Callable[..., Any]) -> Stage:
            part = self.get_submodule(path)
            return Stage(part, call, tensor_names(part, f"{path}."), f"{path}.")

        return [
            Stage(self, GPT._embed, self.anatomy().embeddings),
            *(stage(f"blocks.{layer}", through) for layer in range(len(self.blocks))),
            stage("final_norm", lambda norm, x_BTC: (norm(x_BTC), None)),
        ]

    def anatomy(self) -> Anatomy:
        shape, matrices = self.variants[0].shape, [f"{name}.weight" for name in self.linears()]
        layers = range(len(self.blocks))
        blocks = [[name for name in matrices if name.startswith(f"blocks.{i}.")] for i in layers]
        has_buffers = any(True for _ in self.buffers())
        return Anatomy(
            blocks,
            embeddings=["embedding"],
            head="head.weight",
            attention_width=len(blocks) * shape.heads * shape.head_dim,
            head_dim=shape.head_dim,
            casts=[name for block in blocks for name in block],
            adjusts=has_buffers or self.center_head or self.variants[0].needs_max_logit,
        )

    def place(self, device: torch.device) -> None:
        self.to("meta")
        self.rope = self.rope.to(device)

    def linears(self) -> dict[str, Linear]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Each matrix depends on the seed and its own name alone, so variants start paired."""

        def generator(name: str) -> torch.Generator:
            digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
            return torch.Generator().manual_seed(int.from_bytes(digest[:7], "big"))

        self.embedding.normal_(
            std=self.embedding.shape[1] ** -0.5, generator=generator("embedding")
        )
        for name, linear in self.linears().items():
            std = linear.weight.shape[1] ** -0.5 / TRUNCATED_STD
            nn.init.trunc_normal_(linear.weight, 0.0, std, -2 * std, 2 * std, generator(name))
            linear.after_init()
        if self.center_head:
            self.head.weight.sub_(self.head.weight.mean(0))

    def after_step(self, max_logit_LH: Tensor) -> dict[str, Tensor]:
        """New values, by name, for the tensors that change outside the optimiser."""
        changed = {
            f"{name}.{key}": value
            for name, linear in self.linears().items()
            for key, value in linear.after_step().items()
        }
        attentions = [(n, m) for n, m in self.named_modules() if isinstance(m, Attention)]
        for layer, (name, attention) in enumerate(attentions):
            if attention.variant.needs_max_logit:
                changed[f"{name}.q.weight"], changed[f"{name}.k.weight"] = (
                    attention.variant.after_step(
                        attention.q.weight, attention.k.weight, max_logit_LH[layer]
                    )
                )
        if self.center_head:
            changed["head.weight"] = self.head.weight - self.head.weight.mean(0)
        return changed
