"""Forms of the model and the loss that a GPU runs faster. They differ only in rounding."""

from dataclasses import replace

import torch
from torch import Tensor

from repro.model.block import Attention
from repro.model.layers import Linear
from repro.training.step import Stack

# A GPU's fastest matmuls need aligned rows, which T5's 32,100 tokens do not give.
HEAD_ROWS = 64
# Output logits and their gradient take 4 bytes each in compiled bf16. They get 1/16 of the memory.
BYTES_PER_LOGIT = 4 * 16


class JoinedAttention(Attention):
    """Makes q, k and v in one matmul, which fills a GPU better and reads x once."""

    def qkv(self, x_BTC: Tensor) -> list[Tensor]:
        weights: list[Tensor] = [self.q.weight, self.k.weight, self.v.weight]
        joined = x_BTC.to(weights[0].dtype) @ torch.cat(weights).mT
        parts = joined.split([weight.shape[0] for weight in weights], -1)
        return [self.add_bias(name, part) for name, part in zip("qkv", parts, strict=True)]


def tune(stack: Stack, memory: int) -> None:
    """Joins q, k and v, pads the head, and keeps output logits rather than recompute them."""
    for module in stack.model.modules():
        if type(module) is Attention and all(type(getattr(module, x)) is Linear for x in "qkv"):
            module.__class__ = JoinedAttention
    stack.loss = replace(stack.loss, row_multiple=HEAD_ROWS)
    if stack.config.run.compile and stack.precision.is_mixed:
        fitting = memory // BYTES_PER_LOGIT // len(stack.configs)
        stack.loss = replace(stack.loss, max_logits=max(stack.loss.max_logits, fitting))
