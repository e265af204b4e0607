"""Calls the user's factory, which builds a whole model."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from repro.config.arguments import parse_keywords
from repro.config.schema import Config
from repro.config.sources import load
from repro.errors import UserError

SIZES = ("vocab_size", "seq_len", "width", "depth", "heads")


def call_factory(config: Config, vocab_size: int) -> nn.Module:
    name, shape = str(config.arch.factory), config.model
    factory = load(name, "arch.factory")
    values = (vocab_size, config.train.seq_len, shape.width, shape.depth, shape.heads)
    for key in config.arch.arguments.keys() & SIZES:
        raise UserError(f"arch.{key} is passed already: set it under model., train. or data.")
    with blamed(f"Calling {name}({', '.join(SIZES)})"):
        keywords = parse_keywords(factory, config.arch.arguments, "arch", SIZES)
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


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """An error in the user's code as one message, with the line that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{what} failed with {type(error).__name__}: {error} ({place.filename}, line "
            f"{place.lineno})."
        ) from error
