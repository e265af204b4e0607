"""Finds where a log's loss died, however its writer spelt that: as NaN, as 0, or as nothing."""

from typing import NamedTuple

import numpy as np

from repro.analysis.verdict import SHORT_WINDOW

# A loss that comes down to this can go on to 0 by itself, once it is rounded.
NEARLY_ZERO = 0.01
RECENT_POINTS = 20
# Where points come at uneven intervals, one is overdue after this many of the usual ones.
UNEVEN_PATIENCE = 3


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def where(self, chosen: np.ndarray) -> "Series":
        return Series(self.steps[chosen], self.values[chosen])


def with_dead_gradients(loss: Series, norms: Series) -> Series:
    """Makes the loss NaN where a gradient norm that is not finite shows it to have been so.

    That is where the loss is 0, as a transformers Trainer logs NaN, or where the norm stays that
    way to the end. A few such norms beside a sound loss are steps that a loss scaler skipped.
    """
    is_broken = ~np.isfinite(norms.values)
    values = np.where(
        (loss.values == 0) & np.isin(loss.steps, norms.steps[is_broken]), np.nan, loss.values
    )
    if (start := dies_at(norms)) is None:
        return Series(loss.steps, values)
    dead = norms.steps[norms.steps >= start]
    if len(dead) >= SHORT_WINDOW:
        values[np.isin(loss.steps, dead)] = np.nan
    later = dead[dead > loss.steps[-1]]
    return Series(np.append(loss.steps, later), np.append(values, np.full(len(later), np.nan)))


def false_zeros(values: np.ndarray) -> np.ndarray:
    """Marks each 0 that comes out of the blue. It stands for a masked batch, or for NaN."""
    others = np.flatnonzero(values != 0)
    found = np.zeros(len(values), bool)
    if (values < 0).any():  # a policy's loss, which passes through 0
        return found
    for at in others[np.append(values, 1)[others + 1] == 0]:
        rank = int(np.searchsorted(others, at)) + 1
        if not np.median(values[others[max(0, rank - SHORT_WINDOW) : rank]]) < NEARLY_ZERO:
            found[at + 1 : others[rank] if rank < len(others) else None] = True
    return found


def overdue(steps: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Returns those of the `later` steps by which another of `steps` should have come."""
    gaps = np.diff(steps[-RECENT_POINTS:])
    wait = 1.0
    if len(gaps):
        # A first point at step 1, before those at 10, 20 and so on, is no unevenness.
        is_even = (gaps[1:] == gaps[-1]).all()
        wait = gaps[-1] if is_even else UNEVEN_PATIENCE * max(np.median(gaps), gaps[-1])
    return np.unique(later[later >= steps[-1] + wait])


def dies_at(series: Series) -> int | None:
    """Returns the step from which a series is not finite, if it ends so.

    Some writers put NaN in every row without a measurement, so only one that was due counts.
    """
    is_finite = np.isfinite(series.values)
    if is_finite[-1] or not is_finite.any():
        return None
    sound = series.steps[is_finite]
    later = series.steps[series.steps > sound[-1]]
    if not is_finite[series.steps <= sound[-1]].all():
        later = overdue(sound if len(sound) > 1 else np.append(series.steps[0] - 1, sound), later)
    return int(later[0]) if len(later) else None
