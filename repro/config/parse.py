"""Turns plain dictionaries into a checked Config, and refuses settings that clash."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from repro.config.command import command_problems
from repro.config.identity import flatten
from repro.config.lengths import TOKENS, with_lengths
from repro.config.schema import (
    OPTIMIZERS,
    SCHEDULES,
    Config,
    Count,
    DataConfig,
    ModelConfig,
)
from repro.errors import UserError

# By the first word of pydantic's error type.
_WANTED = {
    "bool": "true or false", "int": "a whole number", "float": "a finite number",
    "finite": "a finite number", "string": "text", "dataclass": "a section of settings",
}  # fmt: skip
_BOUNDS = {"greater than or equal to": "at least", "greater than": "above", "less than": "below"}


def parse_config(values: Mapping[str, Any]) -> Config:
    tokens = None
    if isinstance(train := values.get("train"), Mapping):
        tokens = parse_value(Count | None, train.get("tokens"), TOKENS)
        values = {**values, "train": {key: x for key, x in train.items() if key != "tokens"}}
    for section, key in (("loss", "z_loss"), ("optim", "weight_decay")):
        if isinstance(own := values.get(section), Mapping) and own.get(key) == "auto":
            rest = {name: value for name, value in own.items() if name != key}
            values = {**values, section: rest, "auto_keys": [*values.get("auto_keys", ()), key]}
    config = with_lengths(parse_value(Config, values), tokens)
    check_combinations(config)
    return config


def parse_value(hint: Any, value: Any, key: str = "") -> Any:
    """Returns `value` as the type `hint`, or refuses it by its `key`."""
    from pydantic import ValidationError

    try:
        (parsed,) = _adapter(hint).validate_python([value])
    except ValidationError as error:
        first = error.errors()[0]
        where = key or ".".join(map(str, first["loc"][1:]))
        if first["type"] == "unexpected_keyword_argument":
            raise unknown_setting(where) from None
        wanted = first["msg"].removeprefix("Input should be ").replace("'", "")
        for pydantics, ours in _BOUNDS.items():
            wanted = wanted.replace(pydantics, ours)
        if first["type"] == "literal_error":
            wanted = "one of " + wanted.replace(" or ", ", ")
        wanted = _WANTED.get(first["type"].split("_")[0], wanted)
        raise UserError(f"{where} must be {wanted}, but is {first['input']!r}.") from None
    _refuse_guesses(value, parsed, key)
    return parsed


def unknown_setting(key: str, known: Iterable[str] = ()) -> UserError:
    known = list(known) or [*flatten(Config().sections), TOKENS]
    section, _, name = key.rpartition(".")
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    (nearest,) = get_close_matches(key, elsewhere or (section and siblings) or known, 1, cutoff=0)
    listed = f" {section} has: {', '.join(siblings)}." if section and siblings else ""
    return UserError(f"There is no setting {key}. Did you mean {nearest}?{listed}")


@cache
def _adapter(hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    rules = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    if hint is Config:
        rules |= ConfigDict(extra="forbid", allow_inf_nan=False, str_min_length=1)
    # In a list, because a dataclass takes rules only from what holds it.
    return TypeAdapter(list[hint], config=rules)


def _refuse_guesses(given: Any, parsed: Any, key: str) -> None:
    """Refuses text or a boolean that pydantic has converted to another type.

    pydantic reads `true` as 1 and `n` as false. Its strict mode would refuse steps=1e4.
    """
    if dataclasses.is_dataclass(parsed) and isinstance(given, Mapping):
        for name, value in given.items():
            _refuse_guesses(value, getattr(parsed, name, None), f"{key}.{name}".lstrip("."))
    elif isinstance(given, bool | str) and type(parsed) in {bool, int, float} - {type(given)}:
        raise UserError(f"{key} must be {_WANTED[type(parsed).__name__]}, but is {given!r}.")


def check_combinations(config: Config) -> None:
    of_model = _of_users_model(config) if config.arch.factory else _of_design(config)
    for problem in (*command_problems(config), *of_model, *_of_training(config)):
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


def check_data(data: DataConfig) -> None:
    """Refuses settings that are each valid, but do not go together."""
    is_built_in = data.source in ("stdlib", "packages")
    if not is_built_in and data.path is None:
        raise UserError(f"data={data.source} needs data.path=... to say what to read.")
    if is_built_in and data.path is not None:
        corpus = "the default corpus" if data.source == "stdlib" else "data=packages"
        raise UserError(f"data.path is set, but {corpus} ignores it. Add data=files.")
    if data.val_path is not None and data.source != "files":
        raise UserError(f"data.val_path goes with data=files, and data={data.source} ignores it.")
