"""Gathers a log's records into a table of numbers for each run."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from repro.errors import UserError
from repro.files.tables import Row, read_numbers
from repro.importers.log_columns import PATTERN_HINT, LogOptions, plainest, split_name
from repro.importers.log_files import NoLossError, read_records

MAX_VALUES = 20_000_000
THOUSANDS = re.compile(r"(?<=\d)[.,\s'](?=\d{3}\b)")


@dataclass
class Table:
    name: str
    rows: pd.DataFrame
    """By line. NaN stands for no value, and inf for any that is not finite."""
    roles: dict[str, str | None]
    is_printed: bool
    is_shared: bool
    """Whether its rows are also those of other runs."""

    def having(self, *roles: str) -> list[str]:
        return [name for name in self.rows if self.roles[name] in roles]


def read_tables(path: Path, options: LogOptions) -> list[Table]:
    records, is_printed = read_records(path, options)
    by_run: dict[str, dict[str, dict[int, Any]]] = defaultdict(lambda: defaultdict(dict))
    roles: dict[str, str | None] = {}
    run_column, values = None, 0
    for line, record in records:
        if not record.keys() <= roles.keys():
            roles |= {name: options.role(name) for name in record if name not in roles}
            run_column = next((name for name in roles if roles[name] == "run"), None)
        cells = by_run[str(record.get(run_column, "")).strip() if run_column else ""]
        for name, cell in record.items():
            if roles[name] not in (None, "run") and (cell != "" or roles[name] == "loss"):
                cells[name][line] = _null(name, record, roles) if cell is None else cell
                values += 1
        if values > MAX_VALUES:
            raise UserError(f"{path} has more than {MAX_VALUES:,} numbers, the limit. Split it.")
    runs = dict.fromkeys(split_name(k)[0] for k in roles if roles[k] in ("loss", "held_out"))
    tables = []
    for label, cells in by_run.items():
        columns = {name: _numbers(path, name, roles[name], cells[name]) for name in cells}
        for run in runs:
            own = {name: c for name, c in columns.items() if split_name(name)[0] in (run, "")}
            rows = pd.DataFrame(own).sort_index().dropna(axis=1, how="all")
            name = f"{label} {run}".strip() or str(path)
            table = Table(name, rows, roles, is_printed, len(runs) > 1)
            if table.having("loss") or (table.having("held_out") and not options.loss_column):
                tables.append(table)
    has = f"It has: {', '.join(roles)[:400]}." if roles else "It has no records."
    has += " For a table of final losses, use `repro report`."
    if not tables:
        fix = f"{PATTERN_HINT}." if is_printed else f"Name it with --loss-column. {has}"
        raise NoLossError(f"{path} has no line with a {options.loss_column or 'loss'}. {fix}")
    needs_steps = options.step_column or (options.step_column is None and not is_printed)
    if needs_steps and not tables[0].having("step", "epoch"):
        fix = "Name it with --step-column, or pass --step-column '' to number the rows."
        raise UserError(f"{path} has no {options.step_column or 'step'!r} values. {fix} {has}")
    if options.run_column and not run_column:
        raise UserError(f"{path} has no column {options.run_column!r}. {has}")
    return tables


def _null(name: str, record: dict[str, Any], roles: dict[str, str | None]) -> float | str:
    """JSON has no NaN. But null is a gap in a record about another loss, or with a null LR."""
    losses = [key for key in record if roles[key] in ("loss", "held_out")]
    has_null_lr = any(roles[key] == "lr" and record[key] is None for key in record)
    has_other = plainest([k for k in losses if k == name or record[k] is not None]) != [name]
    is_nan = bool(losses) if roles[name] == "grad_norm" else roles[name] == "loss" and not has_other
    return math.nan if is_nan and not has_null_lr else ""


def _numbers(path: Path, name: str, role: str | None, cells: dict[int, Any]) -> pd.Series:
    # A step is a whole number, so its marks part thousands.
    if role == "step" and not all(str(cell).isdecimal() for cell in cells.values()):
        cells = {line: THOUSANDS.sub("", str(cell)) for line, cell in cells.items()}
    try:
        values = np.fromiter(map(float, cells.values()), float)
        values[~np.isfinite(values)] = np.inf
    except (ValueError, TypeError, OverflowError):
        rows = [Row(line, {name: str(cell)}, False) for line, cell in cells.items()]
        try:
            found = read_numbers(path, rows, name)
        except UserError:
            if role in ("loss", "held_out", "step"):
                raise
            found = [None] * len(rows)  # no verdict needs the others
        values = np.array([n if n is None or math.isfinite(n) else np.inf for n in found], float)
    return pd.Series(values, np.fromiter(cells, int))
