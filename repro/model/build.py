"""Builds our GPT from the classes that a config names."""

from collections.abc import Callable

from repro.config.arguments import parse_arguments
from repro.config.schema import Config
from repro.config.user_code import load
from repro.errors import UserError
from repro.model.block import Block
from repro.model.gpt import GPT
from repro.model.variants import Shape, Variant


def build_model(config: Config, vocab_size: int, kind: type[GPT] = GPT) -> GPT:
    """Builds the decoder, with its weights not yet initialised."""
    block = load(config.arch.block, "arch.block", Block) if config.arch.block else Block
    return kind(
        config.model, vocab_size, config.train.seq_len, variant_factory(config),
        config.loss.center, config.arch, block, config.probes_each_step,
    )  # fmt: skip


def variant_class(config: Config) -> type[Variant]:
    return load(str(config.norm["_target_"]), f"norm={config.norm['name']}", Variant)


def variant_factory(config: Config) -> Callable[[], Variant]:
    """Checks the variant's arguments, and returns a function that makes one for a layer."""
    name, target = config.norm["name"], variant_class(config)
    given = {key: value for key, value in config.norm.items() if key not in ("name", "_target_")}
    options = parse_arguments(target, given, "norm", passed=["shape"])
    model = config.model
    shape = Shape(model.heads, model.head_dim, config.train.seq_len, model.kv_heads)

    def make() -> Variant:
        try:
            return target(shape, **options)
        except (TypeError, ValueError) as error:
            raise UserError(f"norm={name}: {error}. Check the keys of its YAML file.") from error

    return make
