"""Fits each setting's largest usable LR and best LR against size, from final losses alone."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Any

import numpy as np

from repro.curves.curve import Curve
from repro.curves.grouping import SIZE_KEYS, size_free_key
from repro.curves.study import Study, describe
from repro.forecast.power_law import Interval, Point, PowerLaw
from repro.iterables import group
from repro.text import listed, size_label

MIN_SIZES, MIN_MEASURED_SIZES = 3, 2


@dataclass(frozen=True)
class Trend:
    """One LR against size: its points, their fit, and the forecast or the reason to refuse one."""

    points: list[Point]
    law: PowerLaw | None = None
    lr: Interval | None = None
    """At the size that was asked for. None if there is a refusal."""
    refusal: str = ""


@dataclass(frozen=True)
class SettingForecast:
    name: str
    labels: dict[str, Any]
    size: int
    curves: list[Curve]
    """Those with a whole seed, by size."""
    usable: Trend
    best: Trend
    notes: list[str]


def usable_point(curve: Curve, margin: float) -> Point:
    """Measures the largest usable LR against the curve's own best loss, which falls with size."""
    size = curve.size or 0
    usable = curve.usable_lr(curve.best_loss.mean + margin) if curve.best_loss else None
    if usable is None:
        return Point(size, curve.lrs[0], "at most")
    return Point(size, usable.lr, "at least" if usable.at_least else "")


def best_point(curve: Curve) -> Point:
    """Returns the low point of a parabola in log LR, through the best loss and its neighbours."""
    size, best = curve.size or 0, curve.best_lr or curve.lrs[0]
    if best in (curve.lrs[0], curve.lrs[-1]):
        return Point(size, best, "at most" if best == curve.lrs[0] else "at least")
    at = curve.lrs.index(best)
    lrs = curve.lrs[at - 1 : at + 2]
    losses = [curve.means[lr] for lr in lrs]
    # A blow-up says nothing about the shape of the valley.
    if curve.diverged_lrs & set(lrs) or not losses[0] > losses[1] <= losses[2]:
        return Point(size, best)
    bend, slope, _ = np.polyfit(np.log(lrs) - math.log(best), losses, 2)
    return Point(size, best * math.exp(-slope / (2 * bend)))


def _with_seed_error(curve: Curve, measure: Callable[[Curve], Point]) -> Point:
    whole = (run for run in curve.runs if run.seed in curve.whole_seeds)
    seeds = group(whole, lambda run: run.seed)
    logs = [math.log(measure(replace(curve, runs=runs)).lr) for runs in seeds]
    error = stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0.0
    return replace(measure(curve), seed_error=error)


def trend(points: list[Point], size: int, grid: Collection[float]) -> Trend:
    """Fits the points, and extends the fit to `size`. `grid` holds the LRs that were swept."""
    if (count := len({p.size for p in points})) < MIN_SIZES:
        reason = f"it needs whole LR curves at {MIN_SIZES} sizes, and has them at {count}."
        return Trend(points, refusal=reason)
    if len({p.size for p in points if not p.bound}) < MIN_MEASURED_SIZES:
        bounds = listed([f"{p} at {size_label(p.size)}" for p in points if p.bound])
        reason = f"the grid gives only bounds ({bounds}), and it needs values at two sizes."
        return Trend(points, refusal=f"{reason} Sweep LRs beyond those bounds.")
    law = PowerLaw(points)
    lr = law.at(size)
    if abs(law.exponent) <= law.exponent_error:
        reason = (
            f"there is no trend with size: the exponent is {law.exponent:.2f} ± "
            f"{law.exponent_error:.2f}. Add sizes further apart, or seeds."
        )
    elif lr.high / lr.low >= max(grid) / min(grid):
        reason = (
            f"its interval, {lr.low:.2g} to {lr.high:.2g}, spans as much as the whole LR grid. "
            f"Add sizes nearer to {size_label(size)}, or seeds."
        )
    else:
        return Trend(points, law, lr)
    return Trend(points, law, refusal=reason)


def forecast_settings(study: Study, size: int) -> list[SettingForecast]:
    """Makes a forecast for each set of curves that differ only in size."""
    settings = group(study.curves, lambda curve: size_free_key(curve.runs[0]))
    return [_forecast(curves, size, study.margin) for curves in settings]


def _forecast(curves: Sequence[Curve], size: int, margin: float) -> SettingForecast:
    labels = {key: value for key, value in curves[0].labels.items() if key not in SIZE_KEYS}
    if own_name := curves[0].runs[0].settings.get("curve"):
        labels["curve"] = own_name
    others = [describe(k, v) for k, v in labels.items() if k != "norm" and v is not None]
    whole = sorted((c for c in curves if c.size and c.is_swept), key=lambda c: c.size or 0)
    grid = {lr for curve in whole for lr in curve.lrs}
    usable, best = (
        trend([_with_seed_error(curve, measure) for curve in whole], size, grid)
        for measure in (lambda curve: usable_point(curve, margin), best_point)
    )
    name = ", ".join([labels["norm"], *others])
    return SettingForecast(name, labels, size, whole, usable, best, _notes(curves, usable))


def _notes(curves: Sequence[Curve], usable: Trend) -> list[str]:
    def sizes(chosen: Callable[[Curve], bool]) -> str:
        return listed([size_label(c.size) for c in curves if c.size and chosen(c)])

    notes = []
    if unsized := sum(not curve.size for curve in curves):
        notes.append(f"{unsized} curve(s) are left out, because their size is no parameter count.")
    if partial := sizes(lambda c: not c.is_swept):
        notes.append(f"Left out, because no seed has a whole LR curve: {partial}.")
    if edge := sizes(lambda c: c.is_swept and c.best_lr == c.lrs[0]):
        notes.append(
            f"The grid's lowest LR is the best at {edge}. If a lower one is better still, the "
            "usable LR there is too high."
        )
    if usable.lr and usable.law and usable.law.exponent > 0:
        notes.append("The usable LR rises with size, which is unusual. Check the size column.")
    return notes
