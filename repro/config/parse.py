"""Turns plain dictionaries into a checked Config."""

import dataclasses
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from repro.config.combinations import check_combinations
from repro.config.identity import flatten
from repro.config.schema import Config
from repro.errors import UserError

# By the first word of pydantic's error type.
_WANTED = {
    "bool": "true or false", "int": "a whole number", "float": "a finite number",
    "finite": "a finite number", "string": "text", "dataclass": "a section of settings",
}  # fmt: skip


def parse_config(values: Mapping[str, Any]) -> Config:
    config: Config = parse_value(Config, values)
    check_combinations(config)
    return config


def parse_value(hint: Any, value: Any, key: str = "") -> Any:
    """`value` as the type `hint`. Without a `key` it is the whole config."""
    from pydantic import ValidationError

    try:
        (parsed,) = _adapter(hint).validate_python([value])
    except ValidationError as error:
        first = error.errors()[0]
        where = key or ".".join(map(str, first["loc"][1:]))
        if first["type"] == "unexpected_keyword_argument":
            raise unknown_setting(where) from None
        wanted = first["msg"].removeprefix("Input should be ").replace("'", "")
        if first["type"] == "literal_error":
            wanted = "one of " + wanted.replace(" or ", ", ")
        wanted = _WANTED.get(first["type"].split("_")[0], wanted)
        raise UserError(f"{where} must be {wanted}, but is {first['input']!r}.") from None
    _refuse_guesses(value, parsed, key)
    return parsed


def unknown_setting(key: str, known: Iterable[str] = ()) -> UserError:
    known = list(known) or [*flatten(vars(Config()))]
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
    """pydantic reads `true` as 1 and `n` as false. Its strict mode would refuse steps=1e4."""
    if dataclasses.is_dataclass(parsed) and isinstance(given, Mapping):
        for name, value in given.items():
            _refuse_guesses(value, getattr(parsed, name, None), f"{key}.{name}".lstrip("."))
    elif isinstance(given, bool | str) and type(parsed) in {bool, int, float} - {type(given)}:
        raise UserError(f"{key} must be {_WANTED[type(parsed).__name__]}, but is {given!r}.")
