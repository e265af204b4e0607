"""Turns plain dictionaries into a checked Config."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from repro.config.data import check_data
from repro.config.fields import Range
from repro.config.schema import Config
from repro.errors import UserError


def parse_config(values: Mapping[str, Any]) -> Config:
    config: Config = _parse_section(Config, values, prefix="")
    _check_combinations(config)
    return config


@cache
def _hints(section: Any) -> dict[str, Any]:
    return get_type_hints(section, include_extras=True)


def _parse_section(section: Any, values: Any, prefix: str) -> Any:
    hints = _hints(section)
    known = ", ".join(prefix + name for name in hints)
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.')} is a section, not a value. Set one of: {known}.")
    for name in values.keys() - hints.keys():
        raise UserError(f"There is no setting {prefix}{name}. Use one of: {known}.")
    return section(**{name: _parse(hints[name], values[name], prefix + name) for name in values})


def _parse(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _parse_section(hint, value, key + ".")
    if origin is not Annotated and type(None) in arguments:
        return None if value is None else _parse(arguments[0], value, key)
    if origin is Annotated:
        number = _parse(arguments[0], value, key)
        if isinstance(arguments[1], Range) and number not in arguments[1]:
            raise UserError(f"{key} must be {arguments[1]}, but is {value!r}.")
        return number
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} must be one of {', '.join(arguments)}, but is {value!r}.")
        return value
    if origin is dict:
        return dict(value)
    return _parse_scalar(hint, value, key)


def _parse_scalar(kind: type, value: Any, key: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is str and (is_number or (isinstance(value, str) and value)):
        return str(value)
    # Hydra reads 1e4 as a float.
    if is_number and math.isfinite(value) and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    wanted = {bool: "true or false", str: "text", int: "a whole number", float: "a finite number"}
    raise UserError(f"{key} must be {wanted[kind]}, but is {value!r}.")


def _check_combinations(config: Config) -> None:
    model, train, optim = config.model, config.train, config.optim
    if model.width % model.heads:
        raise UserError(
            f"model.heads={model.heads} does not divide model.width={model.width}. "
            "Choose a width that is a multiple of the number of heads."
        )
    if model.head_dim % 2:
        raise UserError(
            f"RoPE needs an even head dimension, but model.width / model.heads is "
            f"{model.head_dim}. Change either."
        )
    if train.batch_size % train.accumulation:
        raise UserError(
            f"train.accumulation={train.accumulation} does not divide "
            f"train.batch_size={train.batch_size}, which counts the sequences of a whole step."
        )
    if optim.name == "muon" and optim.mup_base_width:
        raise UserError("optim.mup_base_width is defined for AdamW only. Unset it to use Muon.")
    if "_target_" not in config.norm:
        raise UserError(
            f"norm={config.norm.get('name')} names no class. Add `_target_: module.Class` to its "
            "YAML file."
        )
    check_data(config.data)
