"""The decoder. By default it is that of Wortsman et al.; block.py has its layers.

Shapes in names: B sequences, T positions, C width, H heads, L layers.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.config.schema import ArchConfig, ModelConfig
from repro.model.attention import Kernel, eager
from repro.model.block import DEFAULT_ARCH, Attention, Block, make_norm
from repro.model.interface import EachRun, Model, ModelParts, one_run, vector_gains
from repro.model.layers import Linear, Norm, rope_table
from repro.model.probing import probe_gpt
from repro.model.variants import Variant
from repro.numerics import Tensors, map_runs
from repro.probes.attention import QueryStats, head_signals

# The standard deviation of a unit normal cut at +-2.
TRUNCATED_STD = 0.8796256610342398


class GPT(Model):
    """A decoder-only Transformer."""

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        seq_len: int,
        make_variant: Callable[[], Variant],
        center_head: bool = False,
        arch: ArchConfig = DEFAULT_ARCH,
        block: type[Block] = Block,
        logs_heads: bool = False,
    ) -> None:
        super().__init__()
        self.center_head, self.logs_heads = center_head, logs_heads
        has_rope = arch.positions == "rope"
        self.embedding = nn.Parameter(torch.empty(vocab_size, config.width))
        self.positions = None if has_rope else nn.Parameter(torch.empty(seq_len, config.width))
        self.variants = [make_variant() for _ in range(config.depth)]
        self.blocks = nn.ModuleList(block(config, variant, arch) for variant in self.variants)
        self.final_norm = make_norm(config.width, arch)
        if not config.tie_embeddings:
            self.head = Linear(config.width, vocab_size)
        self.head_name = "embedding" if config.tie_embeddings else "head.weight"
        self.table_names = ["embedding"] if has_rope else ["embedding", "positions"]
        # Not a buffer: each run of a stack has its own buffers, and all share this table.
        self.rope = rope_table(seq_len, config.head_dim) if has_rope else None
        has_buffers = any(True for _ in self.buffers())
        self.has_after_step = has_buffers or center_head or self.variants[0].needs_max_logit

    def forward(
        self, tokens_BT: Tensor, kernel: Kernel = eager, each_run: EachRun = one_run
    ) -> tuple[Tensor, Tensors]:
        """Returns the head's input, and the attention's signals as [L, H]."""
        x_BTC = each_run(GPT.embed, self, tokens_BT)
        by_layer = []
        for block in self.blocks:
            x_BTC, signals = each_run(self.layer, block, x_BTC, kernel)
            by_layer.append(signals)
        return each_run(Norm.forward, self.final_norm, x_BTC), self.join_layers(by_layer)

    def embed(self, tokens_BT: Tensor) -> Tensor:
        x_BTC = F.embedding(tokens_BT, self.embedding)
        return x_BTC if self.positions is None else x_BTC + self.positions[: x_BTC.shape[1]]

    def layer(
        self, block: Callable[..., tuple[Tensor, Tensor | None]], x_BTC: Tensor, kernel: Kernel
    ) -> tuple[Tensor, Tensors]:
        seen: list[QueryStats] = []
        kernel = partial(kernel, seen=seen) if self.logs_heads else kernel
        x_BTC, max_logit_H = block(x_BTC, self.rope, kernel)
        signals = head_signals(seen)
        if max_logit_H is not None:
            signals["after_step_logit"] = max_logit_H[None]
        return x_BTC, signals

    def join_layers(self, by_layer: Sequence[Tensors]) -> Tensors:
        names = dict.fromkeys(name for signals in by_layer for name in signals)
        return {name: torch.cat([s[name] for s in by_layer if name in s], -2) for name in names}

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draws each matrix from the seed and its own name alone, so that variants start paired."""

        def generator(name: str) -> torch.Generator:
            digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
            return torch.Generator().manual_seed(int.from_bytes(digest[:7], "big"))

        for name in self.table_names:
            table = self.get_parameter(name)
            table.normal_(std=table.shape[1] ** -0.5, generator=generator(name))
        for name, linear in self.linears().items():
            std = linear.weight.shape[1] ** -0.5 / TRUNCATED_STD
            nn.init.trunc_normal_(linear.weight, 0.0, std, -2 * std, 2 * std, generator(name))
            linear.after_init()
        if self.center_head:
            self.head_weight.sub_(self.head_weight.mean(0))

    def after_step(self, max_logit_LH: Tensor) -> Tensors:
        changed = {
            f"{name}.{key}": value
            for name, linear in self.linears().items()
            for key, value in linear.after_step().items()
        }
        for layer, (name, attention) in enumerate(self.attentions().items()):
            if attention.variant.needs_max_logit:
                clipped = attention.after_step(max_logit_LH[layer])
                changed |= {f"{name}.{key}": value for key, value in clipped.items()}
        if self.center_head:
            changed[self.head_name] = self.head_weight - self.head_weight.mean(0)
        return changed

    def probe(self, weights: Tensors, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
        tokens_NBT = tokens_BT.expand(len(weights["embedding"]), -1, -1)
        return map_runs(partial(self.probe_run, output_cap=output_cap), weights, tokens_NBT)

    probe_run = probe_gpt

    def become_template(self, device: torch.device) -> None:
        self.to("meta")
        self.rope = None if self.rope is None else self.rope.to(device)

    def parts(self) -> ModelParts:
        matrices, ours = self.matrices(), {f"{name}.weight" for name in self.linears()}
        layers = range(len(self.blocks))
        blocks = [[name for name in matrices if name.startswith(f"blocks.{i}.")] for i in layers]
        attentions = tuple(f"{name}." for name in self.attentions())
        qk = [f"{attention}{name}.weight" for attention in attentions for name in "qk"]
        vo = [name for name in matrices if name.startswith(attentions) and name not in qk]
        # Only our Linear rounds its input to its weight's dtype.
        casts = [name for block in blocks for name in block if name in ours]
        return ModelParts(
            blocks, self.table_names, self.head_name, qk, vo, vector_gains(self), casts
        )

    def matrices(self) -> list[str]:
        return [f"{name}.weight" for name in self.linears()]

    def linears(self) -> dict[str, Linear]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

    def attentions(self) -> dict[str, Attention]:
        return {name: m for name, m in self.named_modules() if isinstance(m, Attention)}

    @property
    def head_weight(self) -> Tensor:
        return attrgetter(self.head_name)(self)
