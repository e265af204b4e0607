"""Builds the model that a config describes: our GPT, with any parts of the user's, or theirs."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from repro.config.arguments import parse_arguments
from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.config.user_code import file_digests, load
from repro.custom.gpt import CustomGPT
from repro.custom.model import UserModel
from repro.errors import UserError, as_user_error
from repro.model.build import build_model
from repro.model.gpt import GPT
from repro.training.precision import PRECISIONS

SIZES = ("vocab_size", "seq_len", "width", "depth", "heads")


def make_model(config: Config, vocab_size: int, seed: int = 0) -> GPT | UserModel:
    """Modules that draw their own weights do so from `seed`. `initialise` draws the others."""
    targets = model_targets(config)
    with torch.random.fork_rng(devices=[]), noting_files(*targets):
        torch.default_generator.manual_seed(seed)
        if not config.arch.factory:
            return build_model(config, vocab_size, CustomGPT if targets else GPT)
        # vmap loops over the runs for such a call, which is right, and no user can change it.
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        precision = PRECISIONS[config.train.precision]
        return UserModel(
            call_factory(config, vocab_size), vocab_size, precision, config.loss.center
        )


def model_key(config: Config, vocab_size: int) -> str:
    """Returns a key that is equal for configs whose models have the same shape, code and dtypes."""
    code = [*file_digests(model_targets(config)).values()]
    train = config.train.seq_len, config.train.precision
    return repr((config.model, config.arch, code, config.norm, train, vocab_size))


def call_factory(config: Config, vocab_size: int) -> nn.Module:
    """Calls `arch.factory` with the model's sizes and its own arguments."""
    name, shape = str(config.arch.factory), config.model
    factory = load(name, "arch.factory")
    values = (vocab_size, config.train.seq_len, shape.width, shape.depth, shape.heads)
    for key in config.arch.arguments.keys() & SIZES:
        raise UserError(f"arch.{key} is passed already: set it under model., train. or data.")
    with as_user_error(f"Calling {name}({', '.join(SIZES)})"):
        keywords = parse_arguments(factory, config.arch.arguments, "arch", SIZES)
        # By name where the factory allows it, so that their order does not matter.
        sizes = dict(zip(SIZES, values, strict=True))
        try:
            call = inspect.signature(factory).bind(**sizes, **keywords)
        except TypeError:
            call = inspect.signature(factory).bind(*values, **keywords)
        module: Any = factory(*call.args, **call.kwargs)
    if not isinstance(module, nn.Module):
        raise UserError(f"{name} must return an nn.Module, but returned {type(module).__name__}.")
    return module.to("cpu", torch.float32)
