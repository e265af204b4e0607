"""Predicts the largest safe LR from early attention logits. docs/forecast.md has the method."""

import math
from dataclasses import dataclass

import numpy as np

from repro.analysis.causes import AttentionLogitGrowth
from repro.analysis.runs import Run
from repro.analysis.series import series
from repro.curves.curve import Curve
from repro.curves.power_law import Interval
from repro.errors import UserError
from repro.store.outcome import DEGRADED, DIVERGED

EARLY_SHARE = 0.1
DRAWS = 4000
QUADRATIC_TERMS = 3


@dataclass(frozen=True)
class Forecast:
    size: int
    fitted_sizes: list[int]
    early_logit: dict[float, Interval]
    critical_logit: Interval
    safe_lr: Interval
    """Clamped to the grid: a value at either end means "at most" or "at least"."""


def early_logit(run: Run) -> float:
    """Returns block 0's largest logit, at the first probe after a tenth of the run."""
    if not run.is_finished or (logs := run.logs) is None:
        return math.nan
    steps, logits = series(logs.probes, "max_logit")
    later = logits[steps >= EARLY_SHARE * run.settings.get("train.steps", steps.max(initial=0))]
    return float(later[0, 0].max()) if len(later) else math.nan


def attention_is_the_cause(curves: list[Curve]) -> bool:
    """Tells whether attention is blamed for at least half of the failed runs that have logs."""
    causes = [
        run.cause
        for curve in curves
        for run in curve.runs
        if run.folder and run.has_verdict(DEGRADED, DIVERGED)
    ]
    return 2 * causes.count(AttentionLogitGrowth.name) >= len(causes) > 0


def forecast(curves: list[Curve], size: int) -> Forecast:
    """Predicts the safe LR at `size`. `curves` are one setting at three or more sizes."""
    sizes = sorted({curve.runs[0].facts.size or 0 for curve in curves})
    points = np.array(
        [
            (run.facts.size, run.lr, math.log(logit))
            for curve in curves
            for run in curve.runs
            if 0 < (logit := early_logit(run)) < math.inf
        ]
    ).reshape(-1, 3)
    generator = np.random.default_rng(0)
    draws = {}
    for lr in np.unique(points[:, 1]).tolist():
        at_lr = points[points[:, 1] == lr]
        if len(set(at_lr[:, 0])) >= QUADRATIC_TERMS < len(at_lr):
            draws[lr] = _predict(np.log(at_lr[:, 0] / size), at_lr[:, 2], generator)
    if len(draws) < 2:
        raise UserError(
            "A forecast needs finished, probed runs at two or more LRs, each at four sizes, or at "
            f"three sizes with two seeds. These runs have {len(sizes)} size(s)."
        )

    logits = {lr: Interval.from_logs(values) for lr, values in draws.items()}
    for lr, span in logits.items():
        if math.log(span.high) - math.log(span.low) > np.ptp(points[:, 2]):
            raise UserError(
                f"The early logit at LR {lr:g} could be anything from {span.low:.2g} to "
                f"{span.high:.2g}, a wider range than all runs cover. Add sizes or seeds."
            )

    critical = np.array([c for curve in curves if (c := _critical(curve, points)) is not None])
    if len(critical) < 2:
        raise UserError(
            "A forecast needs at least two sizes whose loss rises inside the grid, to learn which "
            "logit is unsafe. Add higher LRs."
        )
    spread = critical.std(ddof=1) * math.sqrt(1 + 1 / len(critical))
    critical_draws = critical.mean() + spread * generator.standard_t(len(critical) - 1, DRAWS)

    log_lrs = np.log(list(draws))
    rising = np.maximum.accumulate(np.stack(list(draws.values()), axis=1), axis=1)
    safe = [np.interp(c, row, log_lrs) for c, row in zip(critical_draws, rising, strict=True)]
    safe_lr = Interval.from_logs(np.array(safe))
    if math.isclose(safe_lr.high / safe_lr.low, max(draws) / min(draws)):
        raise UserError("The safe LR's interval spans the whole LR grid. Add sizes or seeds.")
    return Forecast(size, sizes, logits, Interval.from_logs(critical_draws), safe_lr)


def _predict(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Draws from a quadratic least-squares fit's prediction for a new run at x = 0."""
    design = np.vander(x, QUADRATIC_TERMS, increasing=True)
    coefficients = np.linalg.lstsq(design, y)[0]
    freedom = len(y) - QUADRATIC_TERMS
    variance = ((y - design @ coefficients) ** 2).sum() / freedom
    spread = math.sqrt(variance * (1 + np.linalg.inv(design.T @ design)[0, 0]))
    return np.asarray(coefficients[0] + spread * generator.standard_t(freedom, DRAWS))


def _critical(curve: Curve, points: np.ndarray) -> float | None:
    """Returns the log of the early logit at this size's own largest usable LR."""
    usable = curve.edge
    own = points[points[:, 0] == curve.runs[0].facts.size]
    if usable is None or usable.at_least or not len(own):
        return None
    lrs = np.unique(own[:, 1])
    means = [own[own[:, 1] == lr, 2].mean() for lr in lrs]
    return float(np.interp(math.log(usable.lr), np.log(lrs), means))
