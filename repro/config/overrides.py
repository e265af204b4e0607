"""Quotes command-line overrides for Hydra, and applies overrides to a stored config."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from repro.config.compose import clear_errors, compose, make_loader, to_config
from repro.config.lengths import prefer_overrides
from repro.config.parse import parse_config
from repro.config.schema import Config

PATH_KEYS = (
    "data.path",
    "data.val_path",
    "data.tokenizer",
    "data.column",
    "data.json_key",
    "out_dir",
    "run.cache_dir",
    "run.stack_file",
)

UNPARSED_KEYS = ("data.path", "data.val_path", "run.cache_dir")


def quote_path(argument: str) -> str:
    """Spares users Hydra's quoting, for paths with spaces, brackets or accents."""
    key, _, value = argument.partition("=")
    if key.lstrip("+").startswith("args.") and re.fullmatch(r"[\w.,-]+", value):
        # Hydra would turn `true` into `True`, and a command gets the word as it was typed.
        return f"{key}=" + re.sub(r"(?i)(?<![^,])(true|false|null)(?![^,])", r"'\1'", value)
    if key not in PATH_KEYS or value.startswith(("'", '"')) or "${" in value:
        return argument
    is_sweep = "," in value and not Path(value).exists()
    parts = value.split(",") if is_sweep else [value]
    return f"{key}=" + ",".join(map(quote, parts))


def quote(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_/][A-Za-z0-9_./-]*", text):
        return text
    return _quoted(text)


def literal(text: str) -> str:
    """Quotes text so that neither Hydra nor OmegaConf reads anything into it."""
    return _quoted(re.sub(r"(\\*)\$\{", lambda m: m[1] * 2 + r"\${", text))


def command_overrides(argv: Sequence[str], **options: str | None) -> list[str]:
    """Returns the overrides that name a user's command, and say how to read its output."""
    given = [f"command.{k}={literal(text)}" for k, text in options.items() if text is not None]
    return [f"command.argv=[{','.join(map(literal, argv))}]", *given] if argv else given


def _quoted(text: str) -> str:
    # Hydra reads backslashes literally, except before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Returns the config with these overrides, as if they had been on its command line."""
    values = config.sections
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        if key == "norm":
            values["norm"] = dict(_variant(text))
            continue
        section, _, name = key.partition(".")
        with clear_errors():
            value = text if key in UNPARSED_KEYS else OmegaConf.from_dotlist([f"x={text}"]).x
        values[section][name] = list(value) if OmegaConf.is_list(value) else value
    prefer_overrides(values, {override.lstrip("+").partition("=")[0] for override in overrides})
    return parse_config(values)


@cache
def _variant(name: str) -> dict[str, Any]:
    return to_config(compose(make_loader(), [f"norm={name}"])).norm
