"""Strict JSON, and writes that a crash cannot leave half done."""

import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from repro.errors import UserError


def strict(value: Any) -> Any:
    """With NaN and infinities as None, which JSON can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Readers see the old file or the whole new one."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(strict(value), indent=1, allow_nan=False) + "\n")


def read_json(path: Path, newest_format: int) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
        version = int(value["format"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    if version > newest_format:
        raise UserError(f"{path} has format {version}, from a newer repro. Upgrade to read it.")
    return dict(value)


def children(folder: Path) -> list[Path]:
    """Sorted. Unlike `glob`, it does not take a folder that cannot be read for an empty one."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def ensure_writable(folder: Path, fix: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = folder / f".write-test-{uuid.uuid4().hex[:8]}"
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. {fix}") from error
