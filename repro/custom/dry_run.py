"""Runs a model with code of the user's on weights of our choice, to see what it computes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from repro.config.schema import Config, LossConfig
from repro.custom.build import make_model
from repro.model.interface import call_with

Weights = Mapping[str, Tensor]
"""Every parameter and buffer, by name."""

# Outputs that differ by less than this share of the largest are the same.
TOLERANCE = 1e-4
# A few times fp32's rounding error, and how many times its effect still counts as rounding.
JITTER, JITTER_MARGIN = 1e-6, 10
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)


def sample_model(config: Config, vocab_size: int) -> Any:
    """Builds the model at seed 0. Our decoder's blocks are all alike, so two stand for them."""
    depth = config.model.depth if config.arch.factory else min(config.model.depth, 2)
    config = replace(config, model=replace(config.model, depth=depth), loss=LossConfig())
    model = make_model(config, vocab_size)
    model.initialise(0)
    return model


def sample_tokens(config: Config, vocab_size: int) -> Tensor:
    shape = 2, config.train.seq_len
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def random_steps(model: nn.Module) -> dict[str, Tensor]:
    """Draws a change for each parameter that trains, as large as a usual initial value."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(w.shape, generator=generator) * (w.shape[-1] if w.ndim > 1 else 9) ** -0.5
        for name, w in model.named_parameters()
        if w.requires_grad
    }


def jittered(model: nn.Module, weights: Weights) -> dict[str, Tensor]:
    """Changes the parameters as rounding might. A model with huge logits magnifies that."""
    generator, changed = torch.Generator().manual_seed(0), dict(weights)
    for name, _ in model.named_parameters():
        noise = torch.randn(weights[name].shape, generator=generator).to(weights[name])
        changed[name] = weights[name] * (1 + JITTER * noise)
    return changed


@torch.no_grad()
def outputs(model: Any, weights: Weights, tokens_BT: Tensor, training: bool = False) -> Tensor:
    """Returns [B, T, ...], with no dropout. Changes neither `weights` nor the random state."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, DROPOUTS):
            module.eval()
    own = {**weights, **{name: weights[name].clone() for name, _ in model.named_buffers()}}
    try:
        with torch.random.fork_rng([tokens_BT.device] if tokens_BT.is_cuda else []):
            torch.default_generator.manual_seed(0)
            if tokens_BT.is_cuda:
                torch.cuda.manual_seed(0)
            return call_with(own, type(model).outputs, model, tokens_BT).float()
    finally:
        model.train()


@torch.no_grad()
def aux_losses(model: Any, weights: Weights, tokens_BT: Tensor) -> list[Tensor]:
    """Returns the auxiliary losses of a training pass. The model keeps these weights."""
    for name, tensor in weights_of(model).items():
        tensor.copy_(weights[name])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = model.train().extras(tokens_BT)
    return [extras.aux_loss for extras in found if extras.aux_loss is not None]


def largest(values: Tensor) -> float:
    """Returns the largest finite magnitude. A model may rule a token out with -inf."""
    return values.nan_to_num(0, 0, 0).abs().max().item()
