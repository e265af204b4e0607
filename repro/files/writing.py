"""Writes strict JSON and safe CSV, and replaces files so that a crash leaves none half done."""

import csv
import io
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from repro.errors import UserError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def json_safe(value: Any) -> Any:
    """Replaces NaN and infinities by None, which JSON can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a draft that then replaces the file, so that readers never see half of it."""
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
    write_text(path, json.dumps(json_safe(value), indent=1, allow_nan=False) + "\n")


def read_json(path: Path, newest_format: int) -> dict[str, Any] | None:
    """Reads a versioned file.

    Returns None if it is missing or damaged, and refuses a newer format.
    """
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
    """Lists a folder in order.

    Unlike `glob`, it does not take an unreadable folder for an empty one.
    """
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


def refuse_links_out(root: Path, *paths: Path) -> None:
    """Refuses a symlink, at or under these paths, through which a write would leave `root`.

    A folder from someone else can hold links to anywhere.
    """
    inside, left, followed = os.path.realpath(root), list(paths), set()
    while left:
        if os.path.islink(path := left.pop()):
            if not (target := Path(os.path.realpath(path))).is_relative_to(inside):
                raise UserError(
                    f"{path} is a link to {target}, and repro writes nothing outside {root}. "
                    "Remove the link, or put a copy of its target in its place."
                )
            if target not in followed:
                followed.add(target)
                left.append(target)
        elif os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
            left += children(path)


def escape_cell(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip("'").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def unescape_cell(text: str) -> str:
    return (
        text[1:] if text.startswith("'") and text.lstrip("'").startswith(FORMULA_STARTS) else text
    )


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = list({column: None for row in rows for column in row})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_cell, columns))
    writer.writerows([escape_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()
