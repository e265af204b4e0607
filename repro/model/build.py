"""Builds the model that a config describes."""

import importlib
from collections.abc import Callable

from repro.config.arguments import parse_arguments
from repro.config.schema import Config
from repro.errors import UserError
from repro.model.gpt import GPT
from repro.model.seam import check_anatomy
from repro.model.variants import Shape, Variant


def variant_class(config: Config) -> type[Variant]:
    name, target = config.norm["name"], str(config.norm["_target_"])
    module, _, class_name = target.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"norm={name}: cannot import {target} ({error}). Put the module in the --config-dir "
            "folder or on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Variant)):
        raise UserError(f"norm={name}: {target} must be a subclass of repro.Variant.")
    return found


def variant_factory(config: Config) -> Callable[[], Variant]:
    name, target = config.norm["name"], variant_class(config)
    given = {key: value for key, value in config.norm.items() if key not in ("name", "_target_")}
    options = parse_arguments(target, given, "norm")
    shape = Shape(config.model.heads, config.model.head_dim, config.train.seq_len)

    def make() -> Variant:
        try:
            return target(shape, **options)
        except (TypeError, ValueError) as error:
            raise UserError(f"norm={name}: {error}. Check the keys of its YAML file.") from error

    return make


def build_model(config: Config, vocab_size: int) -> GPT:
    """The model with its weights not yet initialised."""
    factory = variant_factory(config)
    model = GPT(config.model, vocab_size, config.train.seq_len, factory, config.loss.center)
    check_anatomy(model, vocab_size)
    return model
