"""Finds a log's training losses, and cuts them into parts where their count starts again."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from repro.analysis.verdict import MIN_POINTS
from repro.errors import UserError
from repro.importers.log_columns import REPORTED, counter_order, is_plain, plainest, words_of
from repro.importers.log_tables import Table

# The points before a checkpoint that are needed to judge what followed it.
CONTEXT_POINTS = 100
# Ranks overtake each other by up to this many logged steps.
OVERTAKING_STEPS = 2


class Stage(NamedTuple):
    points: pd.DataFrame
    """The `step` and the `loss`, by line."""
    undone: list[pd.DataFrame]
    """The points up to each return to a checkpoint."""
    of_ranks: pd.DataFrame | None = None
    """The points of every rank, where `points` holds their means."""


def training_loss(table: Table, where: object) -> pd.Series:
    """Returns the losses on lines of the usual form: one name for the loss, and one set of counts.

    Trainers also print settings, summaries and even their source. Steps outnumber those.
    """
    counters = table.rows[table.having("step")].notna()
    kinds = pd.Series(counters.to_numpy() @ 2.0 ** np.arange(counters.shape[1]), counters.index)
    names = [name for name in table.having("loss") if name != REPORTED]
    names = names or table.having("held_out") or [REPORTED]
    forms = [form for name in names for _, form in table.rows[name].dropna().groupby(kinds)]
    most = max(map(len, forms))
    least = most / 2 if table.is_printed else min(1, most - 1)
    names = plainest(dict.fromkeys(form.name for form in forms if len(form) > least))
    if len(names) > 1 and not is_plain(names[0]):
        raise UserError(f"{where} has several losses: {names[:20]}. Name one with --loss-column.")
    forms.sort(key=lambda form: (-len(form), not kinds[form.index[0]], len(words_of(form.name))))
    usual = next(form for form in forms if form.name in names)
    for form in forms:  # one that takes over from the usual form is no aside
        is_long = len(form) >= MIN_POINTS and is_plain(form.name) and kinds[form.index[0]]
        if is_long and usual.loc[form.index[0] : form.index[-1]].empty:
            usual = pd.concat([usual, form]).sort_index().rename(usual.name)
    return usual


def count_of(table: Table, lines: pd.Index) -> tuple[pd.Series, bool]:
    """Returns the count on each line that has one, and whether it can label the losses."""
    own, count = table.rows.loc[lines], pd.Series(np.nan, table.rows.index)
    # A counter that never moves is a setting, such as a batch's size.
    names = [name for name in table.having("step") if own[name].nunique() != 1 or len(lines) == 1]
    for name in sorted(names, key=lambda name: (-own[name].count(), counter_order(name))):
        count = count.fillna(table.rows[name].where(table.rows[name].abs() < 2**53))
    if count[lines].isna().any() and count.ffill()[lines].diff().ne(0).mean() > 0.9:
        count = count.ffill()  # each loss has its step on a line above it
    steps, epoch = count[lines].to_numpy(), table.having("epoch")[:1]
    # An epoch is often named on a line of its own, at its start or its end.
    epochs = table.rows[epoch].ffill().max(axis=1)
    epochs = epochs.fillna(epochs.min() - 1).replace([np.nan, np.inf], 0)
    if np.isnan(steps).any():
        return epochs, bool(epoch) and epochs[lines].is_unique and not (epochs % 1).any()
    falls, at = _falls(steps), epochs[lines].to_numpy()
    if (at[falls] > at[falls - 1]).any():  # the steps start again in each epoch
        count += (steps.max() + (steps.min() == 0)) * (epochs - at.min()).round()
    falls = _falls(count[lines].to_numpy(), OVERTAKING_STEPS)
    if len(falls) > max(2, len(steps) / MIN_POINTS) and len(set(steps)) < len(steps):
        return epochs, False  # a number that goes back every few lines marks no parts
    return count, not (steps % 1).any()


def stages_of(table: Table, losses: pd.Series, count: pd.Series, is_step: bool) -> list[Stage]:
    points = pd.DataFrame({"step": count[losses.index], "loss": losses})
    if not table.is_printed and points["step"].is_unique:  # a table may be sorted in any way
        points = points.sort_values("step").set_index(points.index)
    ranks = table.rows.loc[losses.index, table.having("rank")[:1]].max(axis=1).fillna(0)
    # Ranks are numbered from 0 or 1, and go through the same steps.
    if is_step and 1 < ranks.nunique() == ranks.max() + (ranks.min() == 0):
        each = [_cut(own, is_step) for _, own in points.groupby(ranks)]
        if len({(len(own), own[0].points["step"].iloc[0]) for own in each}) == 1:
            return [_mean_over(same) for same in zip(*each, strict=True)]
    return _cut(points, is_step)


def _falls(counts: np.ndarray, slack: float = 0) -> np.ndarray:
    """Returns the places where the count goes back by more than `slack` logged steps."""
    changes = np.diff(counts)
    interval = np.median(changes[changes > 0]) if (changes > 0).any() else 0
    return np.flatnonzero(changes < -slack * interval) + 1


def _cut(points: pd.DataFrame, is_step: bool) -> list[Stage]:
    # Where most losses are written several times, by ranks or a progress bar, each counts once.
    same = points.groupby(points["loss"].ne(points["loss"].shift()).cumsum())
    copies = int(same.size().median()) if same.ngroups > MIN_POINTS else 1
    points = points[same.cumcount(ascending=False) % copies == 0]
    counts, kept, stages = points["step"].to_numpy(), np.arange(0), list[Stage]()
    for start, stop in pairwise([0, *_falls(counts, OVERTAKING_STEPS * is_step), len(counts)]):
        ahead, kept = counts[start:stop] - counts[start], kept[counts[kept] < counts[start]]
        # A checkpoint lies after the stage's first count, and after the part's own first interval.
        if len(kept) and counts[start] >= 2 * ahead[(ahead > 0).argmax()]:
            before, undone, _ = stages.pop()
            undone.append(before.iloc[max(0, len(kept) - CONTEXT_POINTS) :].copy())
        else:
            kept, undone = kept[:0], []
        kept = np.append(kept, np.arange(start, stop))
        labels = np.maximum.accumulate(counts[kept]) if is_step else np.arange(len(kept)) + 1
        stages.append(Stage(points.iloc[kept].assign(step=labels.astype(int)), undone))
    return stages


def _mean_over(ranks: tuple[Stage, ...]) -> Stage:
    points = pd.concat(rank.points for rank in ranks).reset_index(names="line")
    means = points.groupby("step", as_index=False).agg({"line": "min", "loss": "mean"})
    undone = [part for rank in ranks for part in rank.undone]
    return Stage(means.set_index(np.sort(means["line"]))[["step", "loss"]], undone, points)
