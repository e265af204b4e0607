"""Reads other people's training logs as records, whatever their format."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from repro.errors import UserError
from repro.files.reading import (
    MAX_RECORD_CHARACTERS,
    bounded_lines,
    check_record_size,
    format_suffix,
    open_text,
    parse_json_lines,
)
from repro.files.tables import DELIMITERS, MAX_TITLE_LINES, read_table

ENCODING_OPTION = "--encoding "
EVENT_FILES = "*tfevents*"
TRAINER_STATE = "trainer_state.json"

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each with its line or, where there are no lines, its number."""


def find_logs(source: Path) -> list[Path]:
    """Returns a file itself, a Trainer's latest state, or each folder of TensorBoard events."""
    if not source.is_dir():
        return [source]
    states = sorted(source.glob(f"checkpoint-*/{TRAINER_STATE}"), key=lambda p: (len(str(p)), p))
    if found := [path for path in (*states, source / TRAINER_STATE) if path.is_file()]:
        return found[-1:]
    return sorted({path.parent for path in source.rglob(EVENT_FILES)})


def read_records(path: Path, encoding: str | None, is_step: Callable[[str], bool]) -> Records:
    """Yields a log's records.

    `is_step` knows the name of a column of steps, which marks a table's header.
    """
    if path.is_dir() or path.match(EVENT_FILES):
        return _events(path)
    with open_text(path, encoding, ENCODING_OPTION) as stream:
        head = list(islice(bounded_lines(stream, path), MAX_TITLE_LINES))
    suffix, opening = format_suffix(path), "".join(head).lstrip()[:1]
    is_json = "json" in suffix or (opening in ("{", "[") and suffix not in (".csv", ".tsv"))
    if not (opening and is_json):
        return _table(path, encoding, head, is_step)
    try:
        first = _parse(next(line for line in head if line.strip()), path)
    except json.JSONDecodeError:
        return (_json_lines if suffix in (".jsonl", ".ndjson") else _json)(path, encoding)
    is_whole = not isinstance(first, dict) or "log_history" in first
    return (_json if is_whole else _json_lines)(path, encoding)


def _table(
    path: Path, encoding: str | None, head: list[str], is_step: Callable[[str], bool]
) -> Records:
    split = (re.split(f"[{DELIMITERS}]", line) for line in head)
    lines = ([cell.strip().strip('"') for cell in cells] for cells in split)
    header = next((c for c in lines if any(map(is_step, c)) and sum(map(bool, c)) > 1), [])
    # With two names, the reader knows the header from a title above it.
    names = [*filter(is_step, header)][:1] + [c for c in header if re.fullmatch(r"[\w/]+", c)][-1:]
    columns = {name: name for name in names}
    for row in read_table(path, columns, list(columns), encoding, ENCODING_OPTION, "", True):
        yield row.line, row.others | row.cells


def _parse(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise UserError(f"{where} is nested too deeply to be a log.") from None


def _json_lines(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding, ENCODING_OPTION) as stream:
        for number, record in parse_json_lines(bounded_lines(stream, path), path, True):
            yield number, _flat(record, path, number)


def _json(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding, ENCODING_OPTION) as stream:
        text = stream.read(MAX_RECORD_CHARACTERS + 1)
    check_record_size(len(text), path)
    try:
        content = _parse(text, path)
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Check that it is whole.") from error
    records = content.get("log_history") if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise UserError(f"{path} is neither a list of records nor a {TRAINER_STATE}.")
    return ((number, _flat(record, path, number)) for number, record in enumerate(records, 1))


def _flat(record: Any, path: Path, number: int) -> dict[str, Any]:
    """Flattens a record, so that {"train": {"loss": 1}} gives train/loss."""
    if not isinstance(record, dict):
        raise UserError(f"{path}: record {number} is not a JSON object with a step and a loss.")
    for key in [key for key, value in record.items() if isinstance(value, dict)]:
        record |= {f"{key}/{inner}": value for inner, value in record.pop(key).items()}
    return record


def _events(path: Path) -> Records:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise UserError(
            f"{path} holds TensorBoard events. To read them, run `pip install tensorboard`."
        ) from error
    files = sorted(filter(Path.is_file, path.glob(EVENT_FILES))) if path.is_dir() else [path]
    events = (e for file in files for e in LegacyEventFileLoader(str(file.absolute())).Load())
    for number, event in enumerate(events, 1):
        record = {}
        for value in event.summary.value:
            if value.HasField("simple_value"):
                record[value.tag] = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                record[value.tag] = make_ndarray(value.tensor).item()
        if record:
            yield number, record | {"step": event.step}
