"""Finds the loss curves in someone's log."""

import math
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from repro.errors import UserError
from repro.files.tables import Row, read_numbers
from repro.importers.dead_runs import (
    Series,
    dies_at,
    false_zeros,
    overdue,
    with_dead_gradients,
)
from repro.importers.log_columns import LogOptions, choose_loss, choose_step, plainest, split_name
from repro.importers.log_files import find_logs, read_records

MAX_VALUES = 20_000_000
MAX_STEP = 2**53


class NoLossError(UserError):
    pass


@dataclass
class LossLog:
    """One run's training loss by step, and what else its log says of it."""

    name: str
    steps: np.ndarray
    losses: np.ndarray
    final_loss: float | None = None
    """The validation loss at the last step."""
    peak_lr: tuple[int, float] | None = None
    """Its step and value."""
    grad_norms: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    path: Path | None = None
    dead_validation_step: int | None = None
    doubt: str = ""
    """Why the log cannot tell whether the run lived, if it cannot."""
    is_outlasted: bool = False
    """Whether most of the other runs in its table go on after it."""

    def points(self) -> "zip[tuple[int, float]]":
        return zip(self.steps.tolist(), self.losses.tolist(), strict=True)


@dataclass
class _Column:
    role: str
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    cells: list[Any] = field(default_factory=list)
    blank_lines: "array[int]" = field(default_factory=lambda: array("q"))

    def numbers(self, path: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lines that hold a number, and their numbers."""
        lines = np.array(self.lines, dtype=np.int64)
        try:
            return lines, np.fromiter(map(float, self.cells), float)
        except (ValueError, TypeError, OverflowError):
            cells = list(map(str, self.cells))
        if self.role == "step":  # a whole number, so its commas part thousands
            cells = [re.sub(r"(?<=\d)[,\s'](?=\d{3}\b)", "", cell) for cell in cells]
        rows = [Row(line, {name: c}, False) for line, c in zip(self.lines, cells, strict=True)]
        values = read_numbers(path, rows, name)
        has = np.array([value is not None for value in values], dtype=bool)
        return lines[has], np.array(values, dtype=float)[has]


def read_log_source(source: Path, options: LogOptions) -> list[LossLog]:
    """Reads a file, or every log in a folder."""
    logs: list[LossLog] = []
    refusal = UserError(
        f"{source} holds no runs, trainer_state.json, metrics.csv or TensorBoard events. Name the "
        "log file itself, with --pattern if its lines do not name their step and loss."
    )
    for path in find_logs(source):
        try:
            logs += read_loss_logs(path, options)
        except NoLossError as error:  # such as the folder of events that holds only hparams
            refusal = error
    if not logs:
        raise refusal
    return logs


def read_loss_logs(path: Path, options: LogOptions) -> list[LossLog]:
    """Reads each run in one file, in the file's order."""
    by_run, names = _collect(path, options)
    roles = {
        column.role for columns in by_run.values() for column in columns.values() if column.cells
    }
    has = f"It has: {', '.join(names)[:400]}." if names else "It has no records."
    if "loss" not in roles and (options.loss_column or "held_out" not in roles):
        raise NoLossError(
            f"{path} has no {options.loss_column or 'loss'!r} values. {has} Name the loss with "
            "--loss-column. For a table of final losses, use `repro report`."
        )
    if "step" not in roles and options.step_column != "":
        raise UserError(
            f"{path} has no {options.step_column or 'step'!r} values. {has} Name the step with "
            "--step-column, or pass --step-column '' to number the rows."
        )
    if options.run_column and not any(map(options.is_run, names)):
        raise UserError(f"{path} has no column {options.run_column!r}. {has}")
    logs = []
    for label, columns in by_run.items():
        counters = [name for name, column in columns.items() if column.role == "step"]
        steps = None
        if counters:
            steps = columns[choose_step(counters)].numbers(path, choose_step(counters))
        series: dict[str, dict[str, _Column]] = {split_name(name)[0]: {} for name in names}
        for name, column in columns.items():
            series[split_name(name)[0]][name] = column
        is_shared = sum(any(c.role == "loss" for c in own.values()) for own in series.values()) > 1
        side_by_side = []
        for run, own in series.items():
            name = " ".join(filter(None, [label, run])) or str(path)
            if log := _loss_log(path, name, own, steps, bool(options.loss_column), is_shared):
                side_by_side.append(log)
        _mark_outlasted(side_by_side)
        logs += side_by_side
    if not logs:
        raise NoLossError(f"{path} has no loss values. {has}")
    return logs


def _collect(path: Path, options: LogOptions) -> tuple[dict[str, dict[str, _Column]], list[str]]:
    """Returns the cells that matter, by run and column, and the names of all columns."""
    by_run: dict[str, dict[str, _Column]] = defaultdict(dict)
    roles: dict[str, str | None] = {}
    run_column, values = None, 0
    for line, record in read_records(path, options):
        if not record.keys() <= roles.keys():
            roles |= {name: options.role(name) for name in record if name not in roles}
            if run_column is None:
                run_column = next((name for name in record if roles[name] == "run"), None)
        columns = by_run[str(record.get(run_column, "")).strip() if run_column else ""]
        for name, cell in record.items():
            role = roles[name]
            if role is None or role == "run":
                continue
            if cell is None:
                cell = math.nan if _null_is_nan(name, record, roles) else ""
            if cell == "" and role != "loss":
                continue
            column = columns.get(name) or columns.setdefault(name, _Column(role))
            if cell == "":
                column.blank_lines.append(line)
                continue
            column.lines.append(line)
            column.cells.append(cell)
            values += 1
        if values > MAX_VALUES:
            raise UserError(
                f"{path} has more than {MAX_VALUES:,} steps, losses, LRs and gradient norms, "
                "which is the limit. Split it by run, or keep fewer columns."
            )
    return by_run, list(roles)


def _null_is_nan(name: str, record: dict[str, Any], roles: dict[str, str | None]) -> bool:
    """JSON has no NaN. But null is a gap in a record about another loss, or with a null LR."""
    filled = [key for key, value in record.items() if value is not None]
    losses = [key for key in (name, *filled) if roles[key] in ("loss", "held_out")]
    has_null_lr = any(roles[key] == "lr" for key in record.keys() - filled)
    has_other_loss = any(key != name for key in plainest(losses))
    if roles[name] == "grad_norm":
        return not has_null_lr and any(roles[key] == "loss" for key in record)
    return roles[name] == "loss" and not (has_null_lr or has_other_loss)


def _loss_log(
    path: Path,
    name: str,
    columns: dict[str, _Column],
    counter: tuple[np.ndarray, np.ndarray] | None,
    is_named: bool,
    is_shared: bool,
) -> LossLog | None:
    """Makes one run's log. If its table `is_shared`, a blank cell may be in another run's row."""

    def having(role: str) -> list[str]:
        names = [key for key, column in columns.items() if column.role == role and column.cells]
        # A single value, such as a Trainer's closing train_loss, is a summary.
        return [key for key in names if len(columns[key].cells) > 1] or names

    candidates = having("loss") or ([] if is_named else having("held_out"))
    if not candidates:
        return None
    key, notes = choose_loss(candidates, path), list[str]()
    if columns[key].role == "held_out":
        notes.append(f"it has no training loss, so {key!r} is judged")
    rows = np.union1d(np.array(columns[key].lines), np.array(columns[key].blank_lines))
    step_lines, steps = counter or (rows, np.arange(1.0, len(rows) + 1))

    def series(key: str, notes: list[str]) -> Series:
        lines, values = columns[key].numbers(path, key)
        return Series(*_in_order(path, _steps_at(path, lines, step_lines, steps), values, notes))

    def optional(role: str) -> Series | None:
        """No verdict needs these, so one that is unclear is left out."""
        names = plainest(having(role))
        try:
            found = series(names[0], []) if len(names) == 1 else None
        except UserError:
            return None
        return found if found and len(found.steps) else None

    loss = series(key, notes)
    if not len(loss.steps):
        return None
    held_out, lrs, norms = optional("held_out"), optional("lr"), optional("grad_norm")
    loss = with_dead_gradients(loss, norms) if norms else loss
    is_zero = false_zeros(loss.values)
    log = LossLog(name, *loss.where(~is_zero), notes=notes, path=path)
    if is_zero.any():
        notes.append(f"{is_zero.sum()} loss(es) of exactly 0, as writers log NaN, are left out")

    # Rows that hold no loss, though they are of a training step, and rows that may be of anything.
    worked = np.concatenate([loss.steps[is_zero], *(each.steps for each in (lrs, norms) if each)])
    blank = steps[np.isin(step_lines, rows) & (not is_shared)]
    others = np.concatenate([blank, held_out.steps if held_out else []])
    # One such row can close a log. With no other column, nothing suggests that.
    if len(overdue(log.steps, worked)) or len(overdue(log.steps, others)) > (len(columns) > 2):
        log.doubt = ends_early(log)
    elif not log.losses.any():
        log.doubt = "every loss is exactly 0, which is how some writers log NaN"
    if held_out:
        _add_validations(log, held_out)
    if lrs and np.isfinite(lrs.values).all():
        log.peak_lr = int(lrs.steps[lrs.values.argmax()]), float(lrs.values.max())
    if norms and np.array_equal(norms.steps, log.steps):
        log.grad_norms = norms.values
    return log


def ends_early(log: LossLog) -> str:
    return f"the loss ends at step {log.steps[-1]} while the log goes on"


def _add_validations(log: LossLog, held_out: Series) -> None:
    log.dead_validation_step = dies_at(held_out)
    if held_out.steps[-1] >= log.steps[-1] and math.isfinite(held_out.values[-1]):
        log.final_loss = float(held_out.values[-1])
    # A column that is NaN in every row was never filled.
    if not np.isfinite(held_out.values).any() and len(held_out.steps) < len(log.steps):
        log.doubt = log.doubt or "no validation loss is finite"


def _mark_outlasted(logs: list[LossLog]) -> None:
    """Where most runs reach a table's end, one that does not may have gone blank with NaN.

    Where most do not, they were just of different lengths.
    """
    end = np.array([max((log.steps[-1] for log in logs), default=0)])
    short = [log for log in logs if len(overdue(log.steps, end - 1))]
    for log in short:
        log.is_outlasted = 2 * len(short) <= len(logs)


def _steps_at(
    path: Path, lines: np.ndarray, step_lines: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    found = np.append(steps, math.nan)[np.searchsorted(step_lines, lines)]
    is_whole = np.isin(lines, step_lines) & (np.abs(found) < MAX_STEP) & (found == found.round())
    if not is_whole.all():
        raise UserError(
            f"{path}, line {lines[is_whole.argmin()]}: a loss has no whole number for its step. "
            "Mend it, name another --step-column, or pass --step-column '' to number the rows."
        )
    return found.astype(np.int64)


def _in_order(
    path: Path, steps: np.ndarray, values: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    distinct, first = np.unique(steps, return_index=True)
    if len(distinct) == len(steps):
        return distinct, values[first]
    # A run that went back to a checkpoint replaces what it had logged since.
    later = np.minimum.accumulate(steps[::-1])[::-1]
    kept = np.append(steps[:-1] < later[1:], True)
    changes = np.diff(steps)
    starts_again = ((changes < 0) & (steps[1:] <= steps[0])).any()
    if starts_again or (changes == 0).sum() > max(1, len(steps) / 4):
        raise UserError(
            f"{path} goes through the same steps more than once, so it may hold several runs. "
            "Name the column that tells them apart with --run-column, or give each its own file. "
            "For one run, name another --step-column, or pass --step-column '' to number the rows."
        )
    notes.append(f"{(~kept).sum()} point(s) that a restart logged again are left out")
    return steps[kept], values[kept]
