"""Command-line overrides, as the commands that take a sweep read them."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from repro.config.compose import clear_errors, compose, expand, make_loader
from repro.config.grid import count_cells
from repro.config.schema import Config

PATH_KEYS = (
    "data.path",
    "data.tokenizer",
    "data.column",
    "data.json_key",
    "out_dir",
    "run.cache_dir",
    "run.stack_file",
)


def quote_path(argument: str) -> str:
    """Spares users Hydra's quoting, for paths with spaces, brackets or accents."""
    key, _, value = argument.partition("=")
    if key not in PATH_KEYS or value.startswith(("'", '"')) or "${" in value:
        return argument
    is_sweep = "," in value and not Path(value).exists()
    parts = value.split(",") if is_sweep else [value]
    return f"{key}=" + ",".join(map(quote, parts))


def quote(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_/][A-Za-z0-9_./-]*", text):
        return text
    # Hydra reads backslashes literally, except before a quote.
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"


def read_sweep(
    command: str,
    description: str,
    arguments: list[str],
    on_count: Callable[[int], None] = lambda count: None,
) -> list[Config]:
    parser = argparse.ArgumentParser(f"repro {command}", description=description)
    parser.add_argument("overrides", nargs="*", help="as for `repro train -m`")
    parser.add_argument("--config-dir", "-cd", help="a folder with more configs")
    parser.add_argument("--multirun", "-m", action="store_true", help="implied")
    args = parser.parse_intermixed_args(arguments)
    loader, overrides = make_loader(args.config_dir), [quote_path(item) for item in args.overrides]
    with clear_errors():
        on_count(count_cells(loader, compose(loader, overrides, multirun=True)))
    return expand(loader, overrides)
