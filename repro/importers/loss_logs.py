"""Finds the loss curves in someone's log, and accounts for its other lines."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from repro.analysis.verdict import SHORT_WINDOW, least_rise
from repro.errors import UserError
from repro.importers import objections
from repro.importers.log_columns import LOSSES, PATTERN_HINT, LogOptions, is_plain, plainest
from repro.importers.log_files import NoLossError, find_logs
from repro.importers.log_parts import count_of, stages_of, training_loss
from repro.importers.log_tables import Table, read_tables
from repro.importers.objections import unclear
from repro.store.outcome import Verdict


@dataclass
class LossLog:
    """The training loss of one run, or of one stage of it, and what else its log says."""

    name: str
    path: Path
    steps: np.ndarray
    losses: np.ndarray
    stage: int = 0
    lrs: np.ndarray | None = None
    grad_norms: np.ndarray | None = None
    validations: dict[int, float] = field(default_factory=dict)
    final_loss: float | None = None
    """The validation loss at the end."""
    notes: list[str] = field(default_factory=list)
    objections: list[Verdict] = field(default_factory=list)
    """What the rest of the log holds against `stable`."""

    @property
    def ending(self) -> float:
        """Returns the final validation loss, or else the median of the last training losses."""
        tail = self.losses[-max(SHORT_WINDOW, len(self.losses) // 20) :]
        return self.final_loss or float(np.nanmedian(tail) if np.isfinite(tail[-1]) else np.nan)

    def points(self) -> "zip[tuple[int, float]]":
        return zip(self.steps.tolist(), self.losses.tolist(), strict=True)


def read_log_source(source: Path, options: LogOptions) -> list[LossLog]:
    """Reads a file, or every log in a folder."""
    logs: list[LossLog] = []
    refusal = UserError(f"{source} holds no runs, metrics.csv or events. Name the log file itself.")
    for path in find_logs(source):
        try:
            logs += read_loss_logs(path, options)
        except NoLossError as error:  # such as the folder of events that holds only hparams
            refusal = error
    if not logs:
        raise refusal
    return logs


def read_loss_logs(path: Path, options: LogOptions) -> list[LossLog]:
    """Reads each stage of each run in one file, in the file's order."""
    return [log for table in read_tables(path, options) for log in _logs_of(path, table)]


def _logs_of(path: Path, table: Table) -> Iterator[LossLog]:
    losses = training_loss(table, path)
    count, is_step = count_of(table, losses.index)
    stages, before = stages_of(table, losses, count, is_step), None
    # A stage can open with a validation at its step 0.
    starts = [0]
    for last, stage in pairwise(stages):
        between = count.loc[last.points.index[-1] + 1 : stage.points.index[0]]
        starts.append((between <= between.iloc[-1]).idxmax())
    for at, (start, end) in enumerate(pairwise([*starts, table.rows.index[-1] + 1])):
        rows, points = table.rows.loc[start : end - 1], stages[at].points
        steps = points["step"].reindex(rows.index, method="ffill")
        if is_step:  # a printed validation can count its own batches
            own = count.loc[start : end - 1]
            steps = np.fmax(own, steps) if table.is_printed else own.fillna(steps)
        name = table.name + f", stage {at + 1}" * (len(stages) > 1)
        log = LossLog(name, path, points["step"].to_numpy(), points["loss"].to_numpy(), at)
        log.objections += objections.of_repeats(stages[at])
        _add_others(log, replace(table, rows=rows), steps.dropna().astype(int), losses)
        _account(log, replace(table, rows=rows), points.index, steps if is_step else None)
        # Without an epoch, a blow-up just as the count starts again looks like a new stage.
        has_fallen = np.median(log.losses[:3]) > log.ending + least_rise(log.ending)
        if before and not has_fallen and log.ending > before.ending + 2 * least_rise(before.ending):
            why = "it stays far above the stage before. --step-column '' joins them as one run"
            log.objections.append(unclear(why))
        yield (before := log)


def _add_others(log: LossLog, table: Table, steps: pd.Series, usual: pd.Series) -> None:
    """Puts the other columns at their steps, and weighs every other loss."""

    def by_step(column: pd.Series) -> pd.Series:
        column = column.reindex(steps.index).set_axis(steps).dropna()
        if table.is_printed:
            return column
        return objections.without_fillers(column.sort_index(kind="stable"), len(log.steps))

    def latest(role: str) -> pd.Series:
        columns = (by_step(table.rows[name]) for name in plainest(table.having(role)))
        return max(columns, key=len, default=pd.Series(dtype=float)).groupby(level=0).last()

    lrs, norms, held_out = map(latest, ("lr", "grad_norm", "held_out"))
    loss = pd.Series(log.losses, log.steps, name=usual.name)
    # A transformers Trainer logs NaN as 0.
    loss = loss.mask((loss == 0) & loss.index.isin(norms.index[norms == np.inf]), np.inf)
    if (is_zero := objections.false_zeros(loss)).any():
        log.notes.append(f"{is_zero.sum()} loss(es) of exactly 0, as writers log NaN, are left out")
        loss = loss[~is_zero]
    if is_zero[-1]:
        log.objections.append(objections.ends_early(loss.index[-1]))
    if not loss.any():
        log.objections.append(unclear("every loss is exactly 0, which is how some writers log NaN"))
    log.steps, log.losses = loss.index.to_numpy(), loss.replace(np.inf, np.nan).to_numpy()
    log.lrs = None if lrs.empty else lrs.asof(log.steps).to_numpy()
    log.grad_norms = None if norms.empty else norms.asof(log.steps).to_numpy()
    log.validations = held_out.replace(np.inf, np.nan).to_dict()
    if len(held_out) and held_out.index[-1] >= log.steps[-1] and held_out.iloc[-1] < np.inf:
        log.final_loss = float(held_out.iloc[-1])
    if not table.having("loss"):
        log.notes.append(f"it has no training loss, so {usual.name!r} is judged")
    for name in table.having("grad_norm", *LOSSES):
        role, column = table.roles[name], table.rows[name]
        is_part = role == "other" or (role == "loss" and not is_plain(name))
        log.objections += objections.of_nans(by_step(column), loss, None if is_part else role)
        # On a line of its own, the word before may be no part of the name: "stopped with loss 9".
        if role == "held_out" or (role == "loss" and (not is_part or name.endswith(" loss"))):
            is_judged = column.index.isin(usual.index) if is_part else column.eq(usual)
            log.objections += objections.of_rises(by_step(column.mask(is_judged)), loss)


def _account(log: LossLog, table: Table, lines: pd.Index, steps: pd.Series | None) -> None:
    """Looks for a loss that went blank, and counts the printed lines that could not be read."""
    rows = table.rows
    own, places = (lines.to_numpy(), rows.index) if steps is None else (log.steps, steps)
    is_read = rows[table.having(*LOSSES)].notna().any(axis=1)
    is_work = rows[table.having("lr", "grad_norm")].notna().any(axis=1)
    is_later = (rows.index > lines[-1]) & (steps is not None)
    is_idle = ~is_read & (is_later if table.is_printed else not table.is_shared)
    worked, idled = (objections.overdue(own, np.array(places[x])) for x in (is_work, is_idle))
    # One line with only a step can close a log. With no other column, nothing suggests that.
    if len(worked) or len(idled) > (table.is_printed or len(table.roles) > 2):
        log.objections.append(objections.ends_early(log.steps[-1]))
    if table.is_printed:
        unread, read = rows.get("unread", pd.Series(dtype=float)).dropna(), is_read.sum()
        note = f"{read:,} of the {read + len(unread):,} lines that name a loss were read"
        log.notes.append(note + "".join(f", but not line {n:,}" for n in unread.index[-1:]))
        # Several alike in one place may have been losses. Those that recur are a summary's.
        unread = unread.loc[lines[0] :]
        gaps = pd.Series(lines.searchsorted(unread.index)).groupby(unread.to_numpy())
        has_stretch = ((gaps.size() >= SHORT_WINDOW) & (gaps.nunique() == 1)).any()
        if has_stretch or len(lines) < 3 or (len(unread) > read and not table.having("loss")):
            log.objections.append(unclear(f"too few of its losses could be read. {PATTERN_HINT}"))
