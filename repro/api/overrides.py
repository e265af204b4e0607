"""Writes the arguments of a Python call as Hydra's overrides."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from repro.config.identity import flatten
from repro.config.overrides import PATH_KEYS, command_overrides, literal, quote_path

Overrides = str | Iterable[str] | Mapping[str, Any]
Argv = str | Iterable[str | os.PathLike[str]]

READING_OPTIONS = ("pattern", "loss_column", "step_column")


def as_overrides(given: Iterable[Overrides], command: Argv, settings: dict[str, Any]) -> list[str]:
    """Takes overrides as they are typed, or as a mapping in which a list is an axis to sweep."""
    options = {name: settings.pop(name, None) for name in READING_OPTIONS}
    texts: list[str] = []
    for each in (*given, settings):
        if isinstance(each, Mapping):
            texts += [f"{key}={_axis(key, value)}" for key, value in flatten(each).items()]
        else:
            texts += map(quote_path, [each] if isinstance(each, str) else each)
    argv = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    return [*texts, *command_overrides(argv, **options)]


def _axis(key: str, value: Any) -> str:
    is_swept = isinstance(value, Iterable) and not isinstance(value, str)
    return ",".join(_value(key, each) for each in (value if is_swept else [value]))


def _value(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{_axis(key, value)}]"
    is_text = isinstance(value, str) and not value.startswith("${")
    if isinstance(value, os.PathLike) or (
        is_text and key.lstrip("+").startswith((*PATH_KEYS, "args."))
    ):
        return literal(str(value))
    return "null" if value is None else str(value)
