"""Reads other people's training logs as records, whatever their format."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from repro.errors import UserError
from repro.files.reading import format_suffix, parse_json, parse_json_lines, read_lines
from repro.files.tables import DELIMITERS, MAX_TITLE_LINES, column_key, is_summary_label, read_table
from repro.importers.console_logs import read_console
from repro.importers.log_columns import LogOptions

ENCODING_OPTION = "--encoding "
EVENT_FILES = "*tfevents*"
TRAINER_STATE = "trainer_state.json"
LIGHTNING_TABLE = "metrics.csv"
# In a long-form table, the column that says what each row's `value` is.
METRIC_NAMES = ("key", "tag", "metric", "metricname", "variable")
JSON_LINE = re.compile(r'\s*\{\s*".*\}\s*')

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each with its line or, where there are no lines, its number."""


class NoLossError(UserError):
    """The file holds no loss, or none yet."""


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


def read_records(path: Path, options: LogOptions) -> tuple[Records, bool]:
    """Also tells whether the log is printed lines, as against a table."""
    if path.is_dir() or path.match(EVENT_FILES):
        return _events(path), False

    def lines() -> Iterator[str]:
        return read_lines(path, options.encoding, ENCODING_OPTION, is_log=True)

    head, suffix = [*islice(filter(str.strip, lines()), MAX_TITLE_LINES)], format_suffix(path)
    if not head:
        raise NoLossError(f"{path} is empty.")
    if options.pattern is not None:
        return read_console(lines(), options), True
    if "json" in suffix or all(map(JSON_LINE.fullmatch, filter(str.strip, lines()))):
        is_whole = suffix == ".json" and not (head[1:] and JSON_LINE.fullmatch(head[0]))
        content = _json(path, lines()) if is_whole else parse_json_lines(lines(), path, True)
        return _widened((n, _flat(record, path, n)) for n, record in content), "json" not in suffix
    header = _header(head, options)
    if suffix in (".csv", ".tsv") or any(re.fullmatch(r"(?i).*loss\D*|value", c) for c in header):
        return _widened(_table(path, options.encoding, header)), False
    return read_console(lines(), options), True


def _json(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Reads a list of records, a Trainer's state, or columns: {"step": [...], "loss": [...]}."""
    content = parse_json(lines, path)
    if isinstance(content, dict):
        lists = {name: cells for name, cells in content.items() if isinstance(cells, list)}
        # pandas keys each column by its row.
        lists |= {k: [*v.values()] for k, v in content.items() if isinstance(v, dict) and "0" in v}
        # A shorter list, as of validations, cannot be matched with the steps.
        count = max(map(len, lists.values()), default=0)
        rows = [{k: v[at] for k, v in lists.items() if len(v) == count} for at in range(count)]
        content = content.get("log_history", rows or None)
    if not isinstance(content, list):
        raise UserError(f"{path} holds no list of records or of losses, and is no {TRAINER_STATE}.")
    return enumerate(content, 1)


def _flat(record: Any, path: Path, number: int) -> dict[str, Any]:
    """Flattens a record, so that {"train": {"loss": 1}} gives train/loss."""
    if not isinstance(record, dict):
        raise UserError(f"{path}: record {number} is not a JSON object with a step and a loss.")
    for key in [key for key, value in record.items() if isinstance(value, dict)]:
        record |= {f"{key}/{inner}": value for inner, value in record.pop(key).items()}
    return record


def _widened(records: Records) -> Records:
    """Turns a long-form row, such as {"key": "loss", "value": 2.3}, into {"loss": 2.3}.

    A value with no name is the loss, as in TensorBoard's own CSV download.
    """
    first = list(islice(records, 1))
    names = {column_key(name): name for _, record in first for name in record}
    metric = next((names[key] for key in METRIC_NAMES if key in names), "")
    for line, record in chain(first, records):
        if "value" in names and (metric or not any("loss" in key for key in names)):
            record[str(record.pop(metric, "loss"))] = record.pop(names["value"], "")
        yield line, record


def _header(head: list[str], options: LogOptions) -> list[str]:
    rows = ([cell.strip().strip('"') for cell in re.split(f"[{DELIMITERS}]", x)] for x in head)
    filled = (cells for cells in rows if sum(map(bool, cells)) > 1)
    return next((cells for cells in filled if {*map(options.role, cells)} & {"step", "epoch"}), [])


def _table(path: Path, encoding: str | None, header: list[str]) -> Records:
    # With two names, the reader knows the header from a title above it.
    names = [name for name in header if name and header.count(name) == 1][:2]
    columns = dict(zip(names, names, strict=True))
    rows = read_table(path, columns, names, encoding, ENCODING_OPTION, "", True, is_log=True)
    held: list[tuple[int, dict[str, str]]] = []
    for row in rows:
        held = [*held[-1:], (row.line, row.cells | row.others)]
        yield from held[:-1]
    # A spreadsheet's last row may sum up the others.
    if not held or not any(map(is_summary_label, {*held[-1][1].values()} - {*held[0][1].values()})):
        yield from held[-1:]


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
