"""Builds the model that a config describes."""

from collections.abc import Callable

from repro.config.arguments import parse_arguments
from repro.config.schema import Config
from repro.config.sources import load
from repro.errors import UserError
from repro.model.gpt import GPT, Block
from repro.model.variants import Shape, Variant


def variant_class(config: Config) -> type[Variant]:
    return load(str(config.norm["_target_"]), f"norm={config.norm['name']}", Variant)


def variant_factory(config: Config) -> Callable[[], Variant]:
    name, target = config.norm["name"], variant_class(config)
    given = {key: value for key, value in config.norm.items() if key not in ("name", "_target_")}
    options = parse_arguments(target, given, "norm")
    model = config.model
    shape = Shape(model.heads, model.head_dim, config.train.seq_len, model.kv_heads)

    def make() -> Variant:
        try:
            return target(shape, **options)
        except (TypeError, ValueError) as error:
            raise UserError(f"norm={name}: {error}. Check the keys of its YAML file.") from error

    return make


def build_model(config: Config, vocab_size: int) -> GPT:
    """Our decoder, with its weights not yet initialised."""
    model, arch = config.model, config.arch
    block = load(arch.block, "arch.block", Block) if arch.block else Block
    factory = variant_factory(config)
    return GPT(model, vocab_size, config.train.seq_len, factory, config.loss.center, arch, block)
