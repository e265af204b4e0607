"""Finds what rules `stable` out, although the training loss that is judged may look well.

Each series is by step, and holds inf for any value that is not finite.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from repro.analysis.verdict import BLOW_UP_MARGINS, MIN_POINTS, SHORT_WINDOW, decide, least_rise
from repro.importers.log_parts import Stage
from repro.store.outcome import DIVERGED, SPIKED, UNCLEAR, Verdict
from repro.text import readable

# A loss that comes down to this can go on to 0 by itself, once it is rounded.
NEARLY_ZERO = 0.01
RECENT_POINTS = 20
# Where points come at uneven intervals, one is overdue after this many of the usual ones.
UNEVEN_PATIENCE = 3
BLOW_UP_NATS = 1.0


def unclear(reason: str) -> Verdict:
    return Verdict(UNCLEAR, None, reason)


def ends_early(step: int) -> Verdict:
    return unclear(f"the loss ends at step {step} while the log goes on")


def blown_up(level: float) -> float:
    return level + max(BLOW_UP_MARGINS * least_rise(level), BLOW_UP_NATS)


def false_zeros(loss: pd.Series) -> np.ndarray:
    """Marks each 0 that comes out of the blue. It stands for a masked batch, or for NaN."""
    values = loss.reset_index(drop=True)
    usual = values[values != 0].clip(upper=1).rolling(SHORT_WINDOW, 1).median()
    is_sudden = (values == 0) & (usual.reindex(values.index).ffill() >= NEARLY_ZERO)
    return np.asarray(is_sudden & (values.min() >= 0))  # a policy's loss passes through 0


def overdue(steps: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Returns those of the `later` steps by which another of `steps` should have come."""
    gaps, wait = np.diff(np.unique(steps)[-RECENT_POINTS:]), 1.0
    if len(gaps):
        # A first point at step 1, before those at 10, 20 and so on, is no unevenness.
        is_even = (gaps[1:] == gaps[-1]).all()
        wait = gaps[-1] if is_even else UNEVEN_PATIENCE * max(np.median(gaps), gaps[-1])
    return np.unique(later[later >= steps[-1] + wait])


def without_fillers(series: pd.Series, rows: int) -> pd.Series:
    """Some tables have NaN in every row with no measurement. Only one that was due counts."""
    sound = series.index[series < np.inf]
    if len(series) < rows or 2 * len(sound) > len(series):
        return series
    due = overdue(np.append(series.index[0], sound), series.index) if len(sound) else sound
    return series[(series < np.inf) | series.index.isin(due)]


def of_nans(other: pd.Series, loss: pd.Series, role: str | None) -> Iterator[Verdict]:
    """A few bad gradients are steps that a loss scaler skipped. A loss's part may be unused."""
    dead = other.index[np.flatnonzero(other < np.inf).max(initial=-1) + 1 :]
    # A progress bar shows NaN until the first step.
    broken = other.index[(other == np.inf) & (other.index > 0)]
    is_last = len(dead) and dead[-1] >= loss.index[-1] + (role == "grad_norm")
    is_lasting = len(other) > len(dead) >= (1 if role == "held_out" else SHORT_WINDOW)
    if role and (is_last or is_lasting):
        yield Verdict(DIVERGED, int(dead[0]), f"the {other.name} is not finite")
    elif len(broken) and role != "grad_norm":
        yield unclear(f"the {other.name} is not finite at step {broken[0]}, yet training went on")


def of_rises(other: pd.Series, loss: pd.Series) -> Iterator[Verdict]:
    """Finds a blow-up in a validation loss, or in a training loss on lines of another form."""
    # The batches of one validation make one point.
    other, loss = other[other < np.inf].groupby(level=0).mean(), loss[loss < np.inf]
    if other.empty or loss.empty:
        return
    means = loss.expanding().mean().asof(other.index)
    # Under the training loss's own name, it is at most a mean of the losses so far.
    first = means.iloc[0] if other.name == loss.name else np.inf
    levels = other.rolling(SHORT_WINDOW, 1).median().shift(fill_value=first)
    # Overfitting raises it slowly, while the training loss falls far.
    if not 2 * loss.iloc[-SHORT_WINDOW:].median() < loss.asof(other.idxmin()):
        is_a_sum = len(other) > 1 and other.iloc[0] > blown_up(loss.max())
        gap = np.inf if is_a_sum else blown_up(means.iloc[-1])
        levels.iloc[-1] = min(other.min(), levels.iloc[-1], gap)
    for step, value in other[other > levels.map(blown_up)].iloc[:1].items():
        rise = f"the {other.name} rose to {readable(value)} at step {step}"
        fix = f"Judge it with --loss-column {other.name!r}, or choose the lines with --pattern"
        yield unclear(f"{rise}, unlike the training loss. {fix}")


def of_repeats(stage: Stage) -> Iterator[Verdict]:
    """Judges what a restart undid, and the losses that share a step."""
    for part in stage.undone:
        verdict = decide(part.itertuples(index=False))
        if verdict.name in (SPIKED, DIVERGED):
            yield Verdict(SPIKED, verdict.step, f"{verdict.reason}; a checkpoint undid that")
    points = stage.points if stage.of_ranks is None else stage.of_ranks
    at_step = points.groupby("step")["loss"]
    if MIN_POINTS <= at_step.ngroups < 0.75 * len(points):
        apart, highest = abs((at_step.last() - at_step.first()).median()), at_step.max()
        has_failed = decide(highest.items()).name in (SPIKED, DIVERGED)
        if has_failed or 2 * apart > least_rise(highest.median()):
            yield unclear(
                "the losses that share a step disagree, so it may hold several runs. Name what "
                "tells them apart with --run-column, or pass --step-column '' for one run"
            )
