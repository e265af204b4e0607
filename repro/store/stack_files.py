"""The resolved configs of one stack, which a command hands to the job that trains it."""

from collections.abc import Sequence
from pathlib import Path

from repro.config.parse import parse_config
from repro.config.schema import Config
from repro.errors import UserError
from repro.files.writing import read_json, write_json
from repro.hashing import digest

STACK_FILE_FORMAT = 1


def write_stack_file(folder: Path, configs: Sequence[Config]) -> Path:
    values = [config.sections for config in configs]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{digest(values)}.json"
    write_json(path, {"format": STACK_FILE_FORMAT, "configs": values})
    return path


def read_stack_file(path: Path) -> list[Config]:
    if (stored := read_json(path, STACK_FILE_FORMAT)) is None:
        raise UserError(f"{path} is missing or damaged. Submit the sweep again.")
    return [parse_config(values) for values in stored["configs"]]
