"""A model's size and arithmetic, counted from the built module."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from repro.config.schema import Config
from repro.model.custom import Custom
from repro.model.gpt import GPT
from repro.model.seam import Anatomy
from repro.training.models import make_model, model_key


@dataclass(frozen=True)
class Counts:
    anatomy: Anatomy
    size: int
    """Weights in the blocks' matrices: the paper counts neither embedding nor head."""
    parameters: int
    flops_per_token: int
    """Forward and backward, with attention counted over all T x T pairs."""
    channels: int
    """Numbers that enter or leave the blocks' matrices, for each token."""


_known: dict[str, Counts] = {}


def count(config: Config, vocab_size: int) -> Counts:
    """Also checks that the model can be built."""
    key = model_key(config, vocab_size)
    if key not in _known:
        _known[key] = _count(config, vocab_size)
    return _known[key]


def _cheaply_built(config: Config, vocab_size: int) -> GPT | Custom:
    # A user's code may need real tensors, and then gets them.
    if not config.arch.factory:
        with suppress(RuntimeError), torch.device("meta"):
            return make_model(config, vocab_size)
    return make_model(config, vocab_size)


def _count(config: Config, vocab_size: int) -> Counts:
    model = _cheaply_built(config, vocab_size)
    parts, weights = model.anatomy(), dict(model.named_parameters())
    matrices = [weights[name] for name in parts.block_matrices]
    size = sum(matrix.numel() for matrix in matrices)
    head = weights[parts.head].numel() if parts.head else vocab_size * config.model.width
    return Counts(
        parts,
        size,
        parameters=sum(weight.numel() for weight in weights.values()),
        flops_per_token=6 * (size + head) + 12 * parts.attention_width * config.train.seq_len,
        channels=sum(sum(matrix.shape[-2:]) for matrix in matrices),
    )
