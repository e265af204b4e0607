"""Builds the model that a config describes, checks it, and counts its weights and FLOPs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from repro.config.arguments import parse_arguments
from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.config.user_code import file_digest, load, used_files
from repro.errors import UserError
from repro.model.block import Block
from repro.model.custom import Behaviour, UserModel, _try_out, call_factory
from repro.model.extras_trial import try_extras
from repro.model.gpt import GPT
from repro.model.interface import ModelParts, check_parts
from repro.model.variants import Shape, Variant

_behaviours: dict[str, Behaviour] = {}


def model_key(config: Config, vocab_size: int) -> str:
    """Returns a key that is equal for configs whose models have the same shape, code and dtypes."""
    code = [file_digest(path) for path in used_files(model_targets(config)).values()]
    train = config.train.seq_len, config.train.precision
    return repr((config.model, config.arch, code, config.norm, train, vocab_size))


def make_model(config: Config, vocab_size: int, seed: int = 0) -> GPT | UserModel:
    """Builds our decoder or the user's model.

    Modules that draw their own weights do so from `seed`. `initialise` draws the others.
    """
    with torch.random.fork_rng(devices=[]), noting_files(*model_targets(config)):
        torch.default_generator.manual_seed(seed)
        model = (
            _custom(config, vocab_size) if config.arch.factory else build_model(config, vocab_size)
        )
    check_parts(model, vocab_size)
    return model


def _custom(config: Config, vocab_size: int) -> UserModel:
    def build() -> UserModel:
        bf16 = config.train.precision == "bf16"
        return UserModel(call_factory(config, vocab_size), vocab_size, bf16, config.loss.center)

    model, key = build(), model_key(config, vocab_size)
    if key not in _behaviours:
        # On another copy, since running a model can change its buffers.
        _behaviours[key] = _try_out(build(), str(config.arch.factory), config.train.seq_len)
    model.behaviour = _behaviours[key]
    return model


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


def build_model(config: Config, vocab_size: int) -> GPT:
    """Builds our decoder, with its weights not yet initialised."""
    model, arch = config.model, config.arch
    block = load(arch.block, "arch.block", Block) if arch.block else Block
    factory = variant_factory(config)
    return GPT(model, vocab_size, config.train.seq_len, factory, config.loss.center, arch, block)


@dataclass(frozen=True)
class Counts:
    """A model's parts and size, counted from the built module."""

    parts: ModelParts
    size: int
    """Weights in the blocks' matrices: the paper counts neither embedding nor head."""
    added_size: int
    """Of those, the weights in matrices that a user's Block or Variant makes by itself."""
    parameters: int
    flops_per_token: int
    """Forward and backward, with attention counted over all T x T pairs."""
    channels: int
    """Numbers that enter or leave the blocks' matrices, for each token."""
    routers_train: bool | None = None
    """Whether the router logits that it gives have gradients. None if it gives none."""
    active_size: int | None = None
    """Of a mixture's `size`, the weights that one token uses, if that is known."""


_known: dict[str, Counts] = {}


def count(config: Config, vocab_size: int) -> Counts:
    """Counts a model once for each shape. That also checks that it can be built."""
    key = model_key(config, vocab_size)
    if key not in _known:
        _known[key] = _count(config, vocab_size)
    return _known[key]


def _cheaply_built(config: Config, vocab_size: int) -> GPT | UserModel:
    # A user's code may need real tensors, and then gets them.
    if not config.arch.factory:
        with suppress(RuntimeError), torch.device("meta"):
            return make_model(config, vocab_size)
    return make_model(config, vocab_size)


def _count(config: Config, vocab_size: int) -> Counts:
    model = _cheaply_built(config, vocab_size)
    parts, weights = model.parts(), dict(model.named_parameters())
    matrices = [weights[name] for name in parts.block_matrices]
    size = sum(matrix.numel() for matrix in matrices)
    head = weights[parts.head].numel() if parts.head else vocab_size * config.model.width
    if isinstance(model, UserModel):
        routers, copies = model.behaviour.routers, 1
    else:
        routers, copies = _try_block(config, vocab_size), config.model.depth
    idle = routers.get("idle_size")
    return Counts(
        parts,
        size,
        added_size=0
        if config.arch.factory
        else size - sum(weights[n].numel() for n in parts.casts),
        parameters=sum(weight.numel() for weight in weights.values()),
        flops_per_token=6 * (size + head) + 12 * parts.attention_width * config.train.seq_len,
        channels=sum(sum(matrix.shape[-2:]) for matrix in matrices),
        routers_train=routers.get("routers_train"),
        active_size=None if idle is None else size - copies * idle,
    )


def _try_block(config: Config, vocab_size: int) -> dict[str, Any]:
    """Tries the extras of a user's Block. The blocks are all alike, so one stands for them."""
    if not config.arch.block:
        return {}
    model: Any = make_model(replace(config, model=replace(config.model, depth=1)), vocab_size)
    model.initialise(0)
    try:
        with torch.random.fork_rng(devices=[]), noting_files(*model_targets(config)):
            tokens_BT = torch.randint(vocab_size, (2, config.train.seq_len))
            return try_extras(model, model.blocks, tokens_BT)
    except UserError:
        raise
    except Exception:  # A Block may run only on a GPU. Training reports any error.
        return {}


def check_settings(config: Config, vocab_size: int) -> None:
    """Refuses a setting that acts on weights that the model does not have."""
    parts, optim, loss = count(config, vocab_size).parts, config.optim, config.loss
    on_own_head = {
        "optim.head_lr_factor": optim.head_lr_factor != 1,
        "optim.mup_base_width": optim.mup_base_width,
    }
    on_head = {**on_own_head, "loss.center": loss.center, "loss.mu_loss": loss.mu_loss}
    for key in (key for key, is_set in on_head.items() if is_set):
        if parts.head is None:
            raise UserError(f"{key} needs the head, but the model ends in no nn.Linear. Unset it.")
        if key in on_own_head and parts.head in parts.embeddings:
            raise UserError(
                f"{key} gives the head an LR of its own, but it is tied to the embedding. Unset "
                "it, or untie them (model.tie_embeddings=false)."
            )
    if loss.router_z and not count(config, vocab_size).routers_train:
        raise UserError(
            "loss.router_z needs router_logits with gradients, but the model gives none. Return "
            "them beside its output, or unset it."
        )
    for group, names in parts.lr_groups.items():
        if optim.lr_factor(group) != 1 and not names:
            raise UserError(
                f"optim.{group}_lr_factor finds no such weights in the model. Unset it."
            )
