"""Checks settings against the signature of the class that takes them."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from inspect import Parameter
from typing import Any, get_type_hints

from repro.config.parse import parse_value, unknown_setting
from repro.errors import UserError

_TYPE_OF_DEFAULT = {bool: bool, int: float | int | None, float: float | int | None}


def parse_arguments(target: type, values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Keyword arguments for `target`, whose first argument is not a setting."""
    return _parse(target, *signature(target), values, section)


def parse_keywords(
    function: Callable[..., Any], values: Mapping[str, Any], section: str, passed: Container[str]
) -> dict[str, Any]:
    """Keyword arguments for a function or a class, whose `passed` arguments are not settings."""
    own = [p for p in _typed_parameters(function, skip=0) if p.name not in passed]
    named = {p.name: p for p in own if p.kind is not Parameter.VAR_KEYWORD}
    return _parse(function, named, len(named) < len(own), values, section)


def _parse(
    target: Callable[..., Any],
    parameters: Mapping[str, Parameter],
    takes_any: bool,
    values: Mapping[str, Any],
    section: str,
) -> dict[str, Any]:
    parsed = {}
    for name, value in values.items():
        key, parameter = f"{section}.{name}", parameters.get(name)
        if parameter is None and not takes_any:
            raise unknown_setting(key, [f"{section}.{n}" for n in parameters or ["name"]])
        hint = parameter.annotation if parameter else Any
        if hint is Any and isinstance(value, str) and _looks_boolean(value):
            raise UserError(
                f"{key}={value} is text, which Python takes as true. Write true or false, or "
                f"annotate `{name}: str` in {target.__name__}."
            )
        is_default = parameter is not None and value is parameter.default
        parsed[name] = value if is_default else parse_value(hint, value, key)
    return parsed


@cache
def signature(target: type) -> tuple[dict[str, Parameter], bool]:
    """The parameters with their types, and whether others are taken too.

    A base class supplies those behind `**kwargs`, and the type of any that has none.
    """
    found: dict[str, Parameter] = {}
    passes_on, takes_any = True, False
    for base in target.__mro__:
        if "__init__" not in vars(base) or base.__module__.startswith(("torch.", "builtins")):
            continue
        own = list(_typed_parameters(vars(base)["__init__"]))
        for parameter in own:
            if parameter.name in found and found[parameter.name].annotation is Any:
                found[parameter.name] = found[parameter.name].replace(
                    annotation=parameter.annotation
                )
            elif passes_on and parameter.kind is not Parameter.VAR_KEYWORD:
                found.setdefault(parameter.name, parameter)
        passes_on = passes_on and any(p.kind is Parameter.VAR_KEYWORD for p in own)
        # A class may also keep its **kwargs for itself.
        takes_any = takes_any or passes_on
    return found, takes_any


def _typed_parameters(init: Any, skip: int = 2) -> Iterator[Parameter]:
    hints = {}
    with suppress(NameError, TypeError):  # a name only for type checkers, or a partial
        hints = get_type_hints(init, include_extras=True)
    for parameter in list(inspect.signature(init).parameters.values())[skip:]:
        if parameter.kind is not Parameter.VAR_POSITIONAL:
            implied = _TYPE_OF_DEFAULT.get(type(parameter.default), Any)
            if isinstance(parameter.default, str):
                implied = str | float | int | None
            yield parameter.replace(annotation=hints.get(parameter.name, implied))


def _looks_boolean(text: str) -> bool:
    word = text.lower()
    is_synonym = word in ("yes", "no", "on", "off", "y", "n")
    return is_synonym or bool(get_close_matches(word, ["true", "false"], cutoff=0.75))
