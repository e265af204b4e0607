"""A user's command as a run: fills in its placeholders, checks it, and says what identifies it."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from repro.config.identity import COMMAND, COMMAND_FILES, SIZE_FILES, flatten
from repro.config.schema import Config
from repro.config.script_imports import module_files, with_imports
from repro.config.user_code import file_digest
from repro.errors import UserError
from repro.hashing import digest
from repro.iterables import group
from repro.text import listed, parse_size

# `{name}`, or `{{name}}` for those very characters. Other braces, as in JSON, are plain text.
PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|\{([^\W\d]\w*)\}")
OURS = ("lr", "seed", "out")
AXES = ("size", "tokens", "batch")
"""The arguments by which a forecast places a run."""
# Every other setting is for our own trainer.
APPLY = ("optim.lr", "seed", "train.early_stop", "out_dir", "args.", "command.", "run.", "wandb.")


def filled(config: Config, out: str | Path) -> list[str]:
    """Returns the command's arguments. A value is never split, or searched for placeholders."""
    values = {**config.args, "lr": config.optim.lr, "seed": config.seed, "out": out}

    def value(found: re.Match[str]) -> str:
        return found[1] or str(values.get(found[2], found[0]))

    return [PLACEHOLDER.sub(value, argument) for argument in config.command.argv]


def placeholders(arguments: Iterable[str]) -> set[str]:
    return {name for text in arguments for _, name in PLACEHOLDER.findall(text) if name}


def command_problems(config: Config) -> Iterator[str]:
    argv, values = config.command.argv, flatten(config.sections)
    if not argv:
        if config.args or config.command != Config().command:
            yield "args.* and the options for reading a loss need a command. Add `-- COMMAND`."
        return
    defaults = flatten(Config().sections)
    if ignored := [k for k in values if values[k] != defaults.get(k) and not k.startswith(APPLY)]:
        yield (
            f"{listed(ignored, 3)} would set repro's own trainer, and cannot reach your command. "
            "Pass a value to it as +args.NAME=..., with {NAME} in the command."
        )
    if "lr" not in placeholders(argv):
        yield "The command has no {lr}, so its LR cannot be set. Add it, as in --lr={lr}."
    if config.seed and "seed" not in placeholders(argv):
        yield (
            "The command has no {seed}, so every seed would repeat one run. Add it, as in "
            "--seed={seed}, or leave seed= out."
        )
    for name in sorted(placeholders(argv) - {*OURS, *config.args}):
        if any(re.search(rf"(?<![${{]){{{name}}}", text) for text in argv):  # a shell's ${name}
            yield (
                f"The command has {{{name}}}, which has no value. Add +args.{name}=..., or write "
                f"{{{{{name}}}}} to pass the braces on."
            )
    for name, value in config.args.items():
        if name in OURS:
            yield f"repro fills in {{{name}}} itself. Use optim.lr, seed or out_dir instead."
        if not PLACEHOLDER.fullmatch(f"{{{name}}}") or isinstance(value, dict):
            yield f"args.{name} must have a name of letters, digits and _, and a single value."
        if name in AXES and parse_size(str(value)) is None:
            yield f"args.{name} is a forecast's axis, so it must be a count such as 64 or 124m."


def check_distinct(configs: Sequence[Config]) -> None:
    """Refuses to sweep an argument that changes nothing, which would mislabel curves."""
    for same in group(configs, lambda config: (config.out_dir, config.seed, *filled(config, ""))):
        for name, value in same[0].args.items():
            if any(config.args.get(name) != value for config in same):
                raise UserError(
                    f"args.{name} is swept, but the command has no {{{name}}}. Add it there."
                )


class NamedFiles:
    """Digests of the files that commands name, and of what their scripts import, as of now."""

    def __init__(self) -> None:
        self._with_imports = cache(with_imports)

    def of(self, config: Config) -> dict[str, dict[Path, str]]:
        """Returns them by their setting. A file for each size must not split a setting by size."""
        argv, found = config.command.argv, defaultdict[str, dict[Path, str]](dict)
        for before, written, text in zip(("", *argv), argv, filled(config, ""), strict=False):
            names = placeholders([written])
            paths = [Path(name) for name in (text, text.partition("=")[2]) if os.path.isfile(name)]
            paths += module_files(Path(), f"{text}.__main__") if before == "-m" else []
            for named in () if "out" in names else paths:
                for path in self._with_imports(named) if named.suffix == ".py" else [named]:
                    found[SIZE_FILES if "size" in names else COMMAND_FILES][path] = _digest(path)
        return dict(found)


def _digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}, which the command names.") from error


def command_settings(config: Config, files: Mapping[str, Mapping[Path, str]]) -> dict[str, Any]:
    """Returns all that makes a command's run the same run, by dotted key."""
    argv = config.command.argv
    options = {f"command.{k}": v for k, v in vars(config.command).items() if k != "argv"}
    return {
        "norm.name": program_name(argv),
        "optim.lr": config.optim.lr,
        "seed": config.seed,
        COMMAND: shlex.join(argv),
        **{key: digest([*digests.values()]) for key, digests in files.items()},
        **{key: value for key, value in options.items() if value is not None},
        **({"train.early_stop": True} if config.train.early_stop else {}),
        **flatten(config.args, "args."),
    }


def program_name(argv: Sequence[str]) -> str:
    """Names a command by its script or module, and otherwise by its first word."""
    for before, text in zip(("", *argv), argv, strict=False):
        if before == "-m" or re.fullmatch(r"[^-=][^=\n]*\.(py|sh)", text):
            return Path(text).name
    return Path(argv[0]).name
