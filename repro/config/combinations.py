"""Refuses settings that are each allowed, but make no sense together."""

from collections.abc import Iterator

from repro.config.data import check_data
from repro.config.schema import OPTIMIZERS, SCHEDULES, Config, ModelConfig
from repro.errors import UserError


def check_combinations(config: Config) -> None:
    of_model = _of_users_model(config) if config.arch.factory else _of_design(config)
    for problem in (*of_model, *_of_training(config)):
        raise UserError(problem)
    check_data(config.data)


def _of_design(config: Config) -> Iterator[str]:
    model, has_rope = config.model, config.arch.positions == "rope"
    if model.width % model.heads:
        yield (
            f"model.heads={model.heads} does not divide model.width={model.width}. "
            "Choose a width that is a multiple of the number of heads."
        )
    if has_rope and model.head_dim % 2:
        yield (
            f"RoPE needs an even head dimension, but model.width / model.heads is "
            f"{model.head_dim}. Change either."
        )
    if model.kv_heads and model.heads % model.kv_heads:
        yield f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}."
    if model.norm_after_rope and not has_rope:
        yield "model.norm_after_rope=true needs RoPE, but arch.positions is learned. Change either."
    if "_target_" not in config.norm:
        yield (
            f"norm={config.norm.get('name')} names no class. Add `_target_: module.Class` to its "
            "YAML file."
        )


def _of_users_model(config: Config) -> Iterator[str]:
    changed = [
        f"model.{name}"
        for name in ("kv_heads", "tie_embeddings", "gate", "norm_after_rope")
        if getattr(config.model, name) != getattr(ModelConfig, name)
    ]
    if config.norm != Config().norm:
        changed.append(f"norm={config.norm.get('name')}")
    if config.run.attention == "fused":
        changed.append("run.attention=fused")
    for setting in changed:
        yield (
            f"{setting} cannot change the model that {config.arch.factory} builds. Leave it at its "
            "default, and give the factory an argument under arch. instead."
        )
    if config.probe.each_step is True:
        yield (
            "probe.each_step=true needs our attention, which the model that "
            f"{config.arch.factory} builds does not use. Set probe.every=1 to probe it at every "
            "step instead."
        )


def _of_training(config: Config) -> Iterator[str]:
    train, optim = config.train, config.optim
    if train.batch_size % train.accumulation:
        yield (
            f"train.accumulation={train.accumulation} does not divide "
            f"train.batch_size={train.batch_size}, which counts the sequences of a whole step."
        )
    for key, value, names in (
        ("name", optim.name, OPTIMIZERS),
        ("schedule", optim.schedule, SCHEDULES),
    ):
        if value not in names and "." not in value:
            listed = ", ".join(names)
            yield f"optim.{key} must be one of {listed}, or module.Class, but is {value!r}."
    if optim.schedule == "wsd" and optim.warmup + optim.cooldown > 1:
        yield (
            f"optim.warmup={optim.warmup:g} and optim.cooldown={optim.cooldown:g} are more than "
            "all the steps. Shorten either."
        )
