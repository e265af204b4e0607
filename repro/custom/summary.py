"""Builds a config's model once, to check it and to count its weights and FLOPs."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from repro.config.schema import Config
from repro.custom.behaviour import Behaviour, try_block, try_factory
from repro.custom.build import make_model, model_key
from repro.custom.model import UserModel
from repro.errors import UserError
from repro.model.gpt import GPT
from repro.model.interface import ModelParts


@dataclass(frozen=True)
class ModelSummary:
    """What planning a sweep needs to know of a model."""

    parts: ModelParts
    behaviour: Behaviour
    size: int
    """Weights in the blocks' matrices: the paper counts neither embedding nor head."""
    added_size: int
    """Of those, the weights in matrices that a user's Block or Variant makes by itself."""
    parameters: int
    flops_per_token: int
    """Forward and backward, with attention counted over all T x T pairs."""
    channels: int
    """Numbers that enter or leave the blocks' matrices, for each token."""

    @property
    def active_size(self) -> int | None:
        """Returns the part of a mixture's `size` that one token uses, if that is known."""
        idle = self.behaviour.idle_size
        return None if idle is None else self.size - idle


_summaries: dict[str, ModelSummary] = {}


def summarise(config: Config, vocab_size: int) -> ModelSummary:
    key = model_key(config, vocab_size)
    if key not in _summaries:
        _summaries[key] = _summarise(config, vocab_size)
    return _summaries[key]


def _summarise(config: Config, vocab_size: int) -> ModelSummary:
    model = _cheaply_built(config, vocab_size)
    parts, weights = model.parts(), dict(model.named_parameters())
    _check_parts(parts, {name: w.shape for name, w in weights.items()}, vocab_size)
    matrices = [weights[name] for name in parts.block_matrices]
    size, added = sum(matrix.numel() for matrix in matrices), 0
    if isinstance(model, UserModel):
        behaviour = try_factory(config, vocab_size)
    else:
        shape, added = config.model, size - sum(weights[name].numel() for name in parts.casts)
        behaviour = Behaviour(shape.depth * shape.heads, shape.head_dim, model.variants[0].cap)
        behaviour = try_block(config, vocab_size, behaviour) if config.arch.block else behaviour
    head = weights[parts.head].numel() if parts.head else vocab_size * config.model.width
    attention = behaviour.heads * behaviour.head_dim * config.train.seq_len
    return ModelSummary(
        parts,
        behaviour,
        size,
        added,
        parameters=sum(weight.numel() for weight in weights.values()),
        flops_per_token=6 * (size + head) + 12 * attention,
        channels=sum(sum(matrix.shape[-2:]) for matrix in matrices),
    )


def _cheaply_built(config: Config, vocab_size: int) -> GPT | UserModel:
    # A user's code may need real tensors, and then gets them.
    if not config.arch.factory:
        with suppress(RuntimeError), torch.device("meta"):
            return make_model(config, vocab_size)
    return make_model(config, vocab_size)


def _check_parts(parts: ModelParts, shapes: dict[str, torch.Size], vocab_size: int) -> None:
    named = [*parts.block_matrices, *parts.embeddings, *filter(None, [parts.head])]
    faults = [f"{name} is not a matrix" for name in named if len(shapes.get(name, ())) < 2]
    if not (parts.blocks and all(parts.blocks)):
        faults.append("a block has no matrix")
    if parts.head in shapes and shapes[parts.head][0] < vocab_size:
        faults.append(f"the head has fewer than {vocab_size} rows")
    if faults:
        raise UserError(f"The model is not one that can be trained: {'; '.join(faults)}.")
