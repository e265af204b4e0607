"""Checks settings against the signature of the class or function that takes them."""

import inspect
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from inspect import Parameter
from typing import Any, get_type_hints

from repro.config.parse import parse_value, unknown_setting
from repro.errors import UserError

# The modules of the base classes that take no settings.
_ROOT_CLASSES = ("torch.nn.", "torch.optim.optimizer", "builtins")
# A parameter without an annotation takes what its default suggests.
_TYPE_OF_DEFAULT = {
    bool: bool, int: float | int | None, float: float | int | None, str: str | float | int | None,
}  # fmt: skip


def parse_arguments(
    target: Callable[..., Any], values: Mapping[str, Any], section: str, passed: Container[str]
) -> dict[str, Any]:
    """Returns `values` as keyword arguments for `target`, except for those that we pass."""
    every, takes_any = signature(target)
    parameters, parsed = {name: p for name, p in every.items() if name not in passed}, {}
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
def signature(target: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """Returns the typed parameters, and whether others are taken too.

    A base class supplies the parameters behind `**kwargs`, and the type of any that has none.
    """
    functions = [target]
    if isinstance(target, type):
        bases = (b for b in target.__mro__ if not b.__module__.startswith(_ROOT_CLASSES))
        functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    found: dict[str, Parameter] = {}
    passes_on, takes_any = True, False
    for own in map(_typed_parameters, functions):
        for name, parameter in own.items():
            if name in found and found[name].annotation is Any:
                found[name] = found[name].replace(annotation=parameter.annotation)
            elif passes_on and parameter.kind is not Parameter.VAR_KEYWORD:
                found.setdefault(name, parameter)
        passes_on = passes_on and any(p.kind is Parameter.VAR_KEYWORD for p in own.values())
        takes_any = takes_any or passes_on  # a class may also keep its **kwargs for itself
    return found, takes_any


def _typed_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    hints = {}
    with suppress(NameError, TypeError):  # a name only for type checkers, or a partial
        hints = get_type_hints(function, include_extras=True)
    return {
        name: p.replace(annotation=hints.get(name, _TYPE_OF_DEFAULT.get(type(p.default), Any)))
        for name, p in inspect.signature(function).parameters.items()
        if name != "self" and p.kind is not Parameter.VAR_POSITIONAL
    }


def _looks_boolean(text: str) -> bool:
    word = text.lower()
    is_synonym = word in ("yes", "no", "on", "off", "y", "n")
    return is_synonym or bool(get_close_matches(word, ["true", "false"], cutoff=0.75))
