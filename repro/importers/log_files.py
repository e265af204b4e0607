"""Reads other people's training logs as records, whatever their format."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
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
from repro.files.tables import DELIMITERS, MAX_TITLE_LINES, column_key, is_summary_label, read_table
from repro.importers.console_logs import PATTERN_HINT, read_console
from repro.importers.log_columns import STEP_NAMES, LogOptions, split_name

ENCODING_OPTION = "--encoding "
EVENT_FILES = "*tfevents*"
TRAINER_STATE = "trainer_state.json"
LIGHTNING_TABLE = "metrics.csv"
# In a long-form table, the column that says what each row's `value` is.
METRIC_NAMES = ("key", "tag", "metric", "metricname", "variable")

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each with its line or, where there are no lines, its number."""


def find_logs(source: Path) -> list[Path]:
    """Returns a file itself, a Trainer's latest state, or each run's events or metrics.csv."""
    if not source.is_dir():
        return [source]
    states = sorted(source.glob(f"checkpoint-*/{TRAINER_STATE}"), key=lambda p: (len(str(p)), p))
    if found := [path for path in (*states, source / TRAINER_STATE) if path.is_file()]:
        return found[-1:]
    events = {path.parent for path in source.rglob(EVENT_FILES)}
    tables = {path for path in source.rglob(LIGHTNING_TABLE) if path.parent not in events}
    return sorted(events | tables)


def read_records(path: Path, options: LogOptions) -> Records:
    if path.is_dir() or path.match(EVENT_FILES):
        return _events(path)

    def lines() -> Iterator[str]:
        with open_text(path, options.encoding, ENCODING_OPTION) as stream:
            yield from bounded_lines(stream, path)

    head, suffix = list(islice(lines(), MAX_TITLE_LINES)), format_suffix(path)
    is_table = suffix in (".csv", ".tsv")
    if options.pattern is None and not is_table and (reader := _json_reader(path, head)):
        return _widened(reader(path, options.encoding), options)
    if options.pattern is not None or not is_table:
        if (records := read_console(path, lines, options)) is not None:
            return records
        cells = (cell for line in head for cell in _cells(line))
        if any(map(str.strip, head)) and not any(map(options.role, cells)):
            raise UserError(
                f"{path} has no header with a step or a loss, and no lines that name them, as "
                f"`step 10 loss 2.3` does. {PATTERN_HINT}"
            )
    return _widened(_table(path, options.encoding, head, options.is_step), options)


def _json_reader(path: Path, head: list[str]) -> Callable[[Path, str | None], Records] | None:
    """Tells JSON from JSON Lines, and both from printed lines that merely open with a bracket."""
    suffix, text = format_suffix(path), "".join(head).lstrip()
    if not text or not ("json" in suffix or re.match(r'(\[\s*)?\{\s*"', text)):
        return None
    try:
        first = _parse(text.partition("\n")[0], path)
    except json.JSONDecodeError:
        return _json_lines if suffix in (".jsonl", ".ndjson") else _json
    is_whole = not isinstance(first, dict) or "log_history" in first
    return (
        _json
        if is_whole or (len(text.strip().splitlines()) == 1 and _rows_of(first))
        else _json_lines
    )


def _rows_of(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Turns {"step": [...], "loss": [...]} into records. pandas keys each column by its row."""
    lists = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    if all(isinstance(cells, dict) and "0" in cells for cells in columns.values()):
        lists = {name: list(cells.values()) for name, cells in columns.items()}
    # A shorter list, as of validations, cannot be matched with the steps.
    count = max(map(len, lists.values()), default=0)
    whole = {name: cells for name, cells in lists.items() if len(cells) == count}
    # One record can hold a list too, beside its step.
    if any(
        isinstance(cell, int | float)
        for name, cell in columns.items()
        if column_key(name) in STEP_NAMES
    ):
        return []
    return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]


def _widened(records: Records, options: LogOptions) -> Records:
    """Turns a long-form row, such as {"key": "loss", "value": 2.3}, into {"loss": 2.3}."""
    first = list(islice(records, 1))
    names = {column_key(name): name for _, record in first for name in record}
    metric = next((names[key] for key in METRIC_NAMES if key in names), None)
    if metric is None or "value" not in names or options.is_run(metric):
        yield from chain(first, records)
        return
    for line, record in chain(first, records):
        name, value = str(record.pop(metric, "")), record.pop(names["value"], "")
        yield line, {name: value} | record


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"') for cell in re.split(f"[{DELIMITERS}]", line)]


def _table(
    path: Path, encoding: str | None, head: list[str], is_step: Callable[[str], bool]
) -> Records:
    lines = map(_cells, head)
    header = next((c for c in lines if any(map(is_step, c)) and sum(map(bool, c)) > 1), [])
    # With two names, the reader knows the header from a title above it.
    names = [*filter(is_step, header)][:1] + [c for c in header if re.fullmatch(r"[\w/]+", c)][-1:]
    columns = {name: name for name in names}
    rows = read_table(path, columns, list(columns), encoding, ENCODING_OPTION, "", True)
    held: list[tuple[int, dict[str, str]]] = []
    renamed: dict[str, str] = {}
    for row in rows:
        record = row.others | row.cells
        renamed = renamed or {name: _told_apart(name, record) for name in record}
        held = [*held[-1:], (row.line, dict(zip(renamed.values(), record.values(), strict=True)))]
        yield from held[:-1]
    # A spreadsheet's last row may sum up the others.
    if len(held) < 2 or not any(
        is_summary_label(cell) and cell != held[0][1][name] for name, cell in held[1][1].items()
    ):
        yield from held[-1:]


def _told_apart(name: str, names: Collection[str]) -> str:
    """Makes a repeated column, such as "gpt - loss.1", that of another run: "gpt (2) - loss"."""
    first, _, number = name.rpartition(".")
    if first not in names or not number.isdecimal():
        return name
    run, metric = split_name(first)
    return f"{run} ({int(number) + 1}) - {metric}".strip()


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
    records = content
    if isinstance(content, dict):
        records = content.get("log_history", _rows_of(content) or None)
    if not isinstance(records, list):
        raise UserError(f"{path} holds no list of records or of losses, and is no {TRAINER_STATE}.")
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
