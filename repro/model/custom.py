"""A model of the user's, behind the seam. Its parts are found from its modules' types."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from repro.model.kernels import Attended
from repro.model.seam import Anatomy, Stage, tensor_names, vector_gains
from repro.model.variants import Variant

# Vocabularies are often rounded up to a multiple of 64 or 128.
MAX_PADDING = 128
# Only its name tells what a matrix is for. One that makes q, k and v at once counts as q and k.
QK_NAME = re.compile(r"(^|[._])(w?[qk]|w?qkv?|query|key)([._]|$)|\.c_attn\.|\.in_proj_weight", re.I)
ATTENTION_NAME = re.compile(r"attn|attention|(^|[._])(w?[vo]|value)([._]|$)", re.I)


@dataclass(frozen=True)
class Behaviour:
    """What only running the model shows."""

    attention_width: int = 0
    head_dim: int = 1
    cannot_stack: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    cautions: Sequence[str] = ()


class Custom(nn.Module):
    def __init__(self, user: nn.Module, vocab_size: int, bf16: bool, center_head: bool) -> None:
        super().__init__()
        self.user, self.vocab_size, self.bf16, self.center_head = (
            user,
            vocab_size,
            bf16,
            center_head,
        )
        self.variants: list[Variant] = []
        self.behaviour = Behaviour()
        self.train()  # transformers hands some models over in eval mode

    def forward(self, tokens_BT: Tensor, bf16: bool = False) -> Attended:
        """The logits. Attention is written out, since no fused kernel has been checked on it."""
        device = tokens_BT.device.type
        with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, torch.bfloat16, bf16, False):
            output = self.user(tokens_BT.contiguous())
        return getattr(output, "logits", output), None

    def stages(self) -> list[Stage]:
        return [Stage(self, lambda model, tokens, _: model(tokens, self.bf16), tensor_names(self))]

    def block_modules(self) -> list[nn.Module]:
        """The members of its largest list of modules that hold matrices, or else all of it."""
        lists = [m for m in self.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        ends = {id(weight) for weight in (*self._embeddings(), self._head())}

        def size(module: nn.Module) -> int:
            return sum(w.numel() for w in module.parameters() if w.ndim > 1 and id(w) not in ends)

        largest = max(lists, key=size, default=None)
        # The layers of one MLP are no list of blocks.
        if largest is None or size(largest) < 0.8 * size(self):
            return [self.user]
        return [member for member in largest.children() if size(member)]

    def _embeddings(self) -> list[Tensor]:
        return [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]

    def _head(self) -> Tensor | None:
        """The last linear layer, if it is as wide as the vocabulary."""
        if callable(named := getattr(self.user, "get_output_embeddings", None)) and named():
            return named().weight
        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        is_head = linears and 0 <= linears[-1].out_features - self.vocab_size < MAX_PADDING
        return linears[-1].weight if is_head else None

    def anatomy(self) -> Anatomy:
        names = {id(weight): name for name, weight in self.named_parameters()}
        embeddings = list(dict.fromkeys(names[id(w)] for w in self._embeddings() if id(w) in names))
        head, ends = (
            names.get(id(self._head())),
            {id(w) for w in (*self._embeddings(), self._head())},
        )
        blocks = [
            [names[id(w)] for w in block.parameters() if w.ndim > 1 and id(w) not in ends]
            for block in self.block_modules()
        ]
        matrices = list(dict.fromkeys(name for block in blocks for name in block))
        found, qk = self.behaviour, [name for name in matrices if QK_NAME.search(name)]
        vo = [name for name in matrices if ATTENTION_NAME.search(name) and name not in qk]
        return Anatomy(
            blocks, embeddings, head, found.attention_width, found.head_dim,
            returns_logits=True, adjusts=self.center_head, cannot_stack=found.cannot_stack,
            cautions=found.cautions, facts={"external": True, **found.facts},
            qk=qk, vo=vo, gains=vector_gains(self),
        )  # fmt: skip

    def initialise(self, seed: int) -> None:
        """The factory has done so, under this seed."""

    def after_step(self, max_logit_LH: Tensor) -> dict[str, Tensor]:
        head = attrgetter(self._head_name)(self)
        return {self._head_name: head - head.mean(0)}

    def place(self, device: torch.device) -> None:
        self._head_name = str(self.anatomy().head)
        self.to(device)

    def tune_for_gpu(self) -> None:
        """The user's code runs as it is written."""
