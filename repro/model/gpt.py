"""The decoder. By default it is that of Wortsman et al.; block.py has its parts.

Shapes in names: B sequences, T positions, C width, H heads, L layers.
"""

import hashlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.config.schema import ArchConfig, ModelConfig
from repro.model.block import DEFAULT_ARCH, Attention, Block, make_norm
from repro.model.interface import ModelParts, Stage, tensor_names, vector_gains
from repro.model.kernels import Attended, Kernel, eager
from repro.model.layers import Linear, rope_table
from repro.model.variants import Variant

# The standard deviation of a unit normal cut at +-2.
TRUNCATED_STD = 0.8796256610342398


class GPT(nn.Module):
    """A decoder-only Transformer that meets the `Model` interface."""

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        seq_len: int,
        make_variant: Callable[[], Variant],
        center_head: bool = False,
        arch: ArchConfig = DEFAULT_ARCH,
        block: type[Block] = Block,
    ) -> None:
        super().__init__()
        self.center_head, has_rope = center_head, arch.positions == "rope"
        self.embedding = nn.Parameter(torch.empty(vocab_size, config.width))
        self.positions = None if has_rope else nn.Parameter(torch.empty(seq_len, config.width))
        self.variants = [make_variant() for _ in range(config.depth)]
        self.blocks = nn.ModuleList(block(config, variant, arch) for variant in self.variants)
        self.final_norm = make_norm(config.width, arch)
        if not config.tie_embeddings:
            self.head = Linear(config.width, vocab_size)
        self.head_name = "embedding" if config.tie_embeddings else "head.weight"
        self.table_names = ["embedding"] if has_rope else ["embedding", "positions"]
        # Not a buffer: buffers are per run, and a stack shares this table.
        self.rope = rope_table(seq_len, config.head_dim) if has_rope else None

    @property
    def head_weight(self) -> Tensor:
        return attrgetter(self.head_name)(self)

    def forward(self, tokens_BT: Tensor, kernel: Kernel = eager) -> tuple[Tensor, Tensor]:
        """Returns the head's input, and max logits as [L, H] (empty unless the variant asks for
        them).

        The loss applies the head, so that it need not hold all output logits at once.
        """
        x_BTC, _ = self._embed(tokens_BT, kernel)
        max_logits = []
        for block in self.blocks:
            x_BTC, max_logit_H, *_ = block(x_BTC, self.rope, kernel)
            if max_logit_H is not None:
                max_logits.append(max_logit_H)
        max_logit_LH = torch.stack(max_logits) if max_logits else x_BTC.new_zeros(0)
        return self.final_norm(x_BTC), max_logit_LH

    def _embed(self, tokens_BT: Tensor, kernel: Kernel) -> Attended:
        x_BTC = F.embedding(tokens_BT, self.embedding)
        return x_BTC if self.positions is None else x_BTC + self.positions[: x_BTC.shape[1]], None

    def stages(self) -> list[Stage]:
        def through(block: Block, x_BTC: Tensor, kernel: Kernel) -> Any:
            return block(x_BTC, self.rope, kernel)

        def stage(path: str, call: Callable[..., Any]) -> Stage:
            part = self.get_submodule(path)
            return Stage(part, call, tensor_names(part, f"{path}."), f"{path}.")

        return [
            Stage(self, GPT._embed, self.table_names),
            *(stage(f"blocks.{layer}", through) for layer in range(len(self.blocks))),
            stage("final_norm", lambda norm, x_BTC, kernel: (norm(x_BTC), None)),
        ]

    def gradient(self, objective: Tensor, params: Tensor, *_: Any) -> Tensor:
        return torch.autograd.grad(objective, params)[0]

    def parts(self) -> ModelParts:
        shape, ours = self.variants[0].shape, [f"{name}.weight" for name in self.linears()]
        matrices = [*ours, *(name for name in self._matrices() if name not in ours)]
        layers = range(len(self.blocks))
        blocks = [[name for name in matrices if name.startswith(f"blocks.{i}.")] for i in layers]
        has_buffers = any(True for _ in self.buffers())
        attentions = tuple(f"{n}." for n, m in self.named_modules() if isinstance(m, Attention))
        qk = [f"{attention}{name}.weight" for attention in attentions for name in "qk"]
        return ModelParts(
            blocks,
            embeddings=self.table_names,
            head=self.head_name,
            attention_width=len(blocks) * shape.heads * shape.head_dim,
            head_dim=shape.head_dim,
            # Only our Linear rounds its input to its weight's dtype.
            casts=[name for block in blocks for name in block if name in ours],
            adjusts=has_buffers or self.center_head or self.variants[0].needs_max_logit,
            facts={"attention_cap": cap} if (cap := self.variants[0].cap) else {},
            qk=qk,
            vo=[name for name in matrices if name.startswith(attentions) and name not in qk],
            gains=vector_gains(self),
        )

    def _matrices(self) -> list[str]:
        """Names every matrix, whichever class holds it, but for tables and a variant's gains."""
        skipped = {
            id(weight)
            for module in self.modules()
            if isinstance(module, nn.Embedding | Variant)
            for weight in module.parameters(recurse=False)
        }
        # A bare parameter shaped [1, C] is a gain that broadcasts.
        return [
            name
            for name, w in self.named_parameters()
            if w.ndim > 1 and (name.endswith(".weight") or min(w.shape[-2:]) > 1)
            if id(w) not in skipped
        ]

    def place(self, device: torch.device) -> None:
        self.to("meta")
        self.rope = None if self.rope is None else self.rope.to(device)

    def tune_for_gpu(self) -> None:
        for module in self.modules():
            if isinstance(module, Attention):
                module.tune_for_gpu()

    def linears(self) -> dict[str, Linear]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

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

    def after_step(self, max_logit_LH: Tensor) -> dict[str, Tensor]:
        """Returns new values, by name, for the tensors that change outside the optimiser."""
        changed = {
            f"{name}.{key}": value
            for name, linear in self.linears().items()
            for key, value in linear.after_step().items()
        }
        attentions = [(n, m) for n, m in self.named_modules() if isinstance(m, Attention)]
        for layer, (name, attention) in enumerate(attentions):
            if attention.variant.needs_max_logit:
                clipped = attention.after_step(max_logit_LH[layer])
                changed |= {f"{name}.{key}": value for key, value in clipped.items()}
        if self.center_head:
            changed[self.head_name] = self.head_weight - self.head_weight.mean(0)
        return changed
