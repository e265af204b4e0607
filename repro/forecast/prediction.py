"""Extends each setting's trends to the run that was asked about, or says why it cannot."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from repro.curves.axes import (
    AXES,
    SAME,
    Place,
    group_settings,
    levels,
    place,
    place_label,
    setting_labels,
    setting_name,
    span_label,
    value_label,
)
from repro.curves.curve import Curve
from repro.curves.power_law import Interval
from repro.curves.study import Study
from repro.curves.trends import MAX_SCATTER, MIN_LEVELS, Trend
from repro.errors import UserError
from repro.text import listed

# How many times beyond its data the forecast's error was measured, roughly: see docs/forecast.md.
MEASURED_REACH = 10
# Beyond these it gives no number.
MAX_REACH, MAX_BATCH_REACH = 100, 4
# A second edge is given at this share of the margin, which can be all that a larger model gains.
TIGHT_SHARE = 0.1
# An axis that varies and is not asked about gives an answer for each of its values, up to here.
MAX_ANSWERS = 6


@dataclass(frozen=True)
class Prediction:
    """One LR at the target, or the reason to give none."""

    trend: Trend
    lr: Interval | None = None
    refusal: str = ""


@dataclass(frozen=True)
class SettingForecast:
    name: str
    labels: dict[str, Any]
    target: Place
    """What was asked, and the sweep's own value on the other axes."""
    reach: dict[str, float]
    """How many times beyond the swept range each asked value lies. It is 1 inside."""
    curves: list[Curve]
    """Those with a whole seed."""
    margin: float
    usable: Prediction
    tight: Prediction
    best: Prediction
    notes: list[str]

    @property
    def tight_margin(self) -> float:
        return TIGHT_SHARE * self.margin


def forecast_settings(study: Study, asked: Place) -> list[SettingForecast]:
    """Makes a forecast for each set of curves that differ only on the axes that are asked about."""
    forecasts = []
    for family in group_settings(study.curves, AXES):
        places = [place(curve) for curve in family]
        swept = {axis: [at[axis] for at in places] for axis in places[0] if axis not in asked}
        advice = " ".join(
            f"The runs differ in {axis} too ({span_label(axis, values)}): pass --{axis}."
            for axis, values in swept.items()
            if len(levels(values)) > 1
        )
        settings = group_settings(family, asked)
        if len(settings) > MAX_ANSWERS and advice:
            raise UserError(f"That question has {len(settings):,} answers. {advice}")
        forecasts += [_forecast(curves, asked, study.margin, advice) for curves in settings]
    return forecasts


def reach(values: Collection[float], target: float) -> float:
    return max(1.0, target / max(values), min(values) / target)


def predict(trend: Trend, target: Place, grid: Collection[float]) -> Prediction:
    """Extends a trend to the target. `grid` holds the LRs that were swept."""
    if (law := trend.law) is None:
        return Prediction(trend, refusal=trend.obstacle)
    if not law.plane.can_follow(law.plane.logs(target) - law.plane.middle):
        reason = (
            f"{' and '.join(law.axes)} vary together in these runs, and the target is off their "
            "line. Sweep one of them alone, or ask about a run in the same proportion."
        )
        return Prediction(trend, refusal=reason)
    lr = law.at(target)
    if lr.high / lr.low >= max(grid) / min(grid):
        reason = "its interval is as wide as the whole LR grid. Add runs nearer to it, or seeds."
        return Prediction(trend, refusal=reason)
    return Prediction(trend, lr)


def _out_of_range(axis: str, values: Sequence[float], target: float, is_straight: bool) -> str:
    """Says why a sweep over these values cannot speak of the target. Empty if it can.

    `is_straight` says that the best LR keeps close to its law within the sweep.
    """
    if not values:
        return "no seed has a whole LR curve."
    if any(reach([value], target) <= SAME for value in values):
        return ""
    count, span = len(levels(values)), span_label(axis, values)
    if count == 1:
        return (
            f"{axis} did not vary: every run has {span}. Sweep {MIN_LEVELS} values of it, or leave "
            f"out --{axis} for an answer that holds at {span}."
        )
    if count < MIN_LEVELS:
        return (
            f"it needs whole LR curves at {MIN_LEVELS} values of {axis}, and has them at {count}."
        )
    far = reach(values, target)
    # On Step Law's runs, a law that was extended to 4 times the batch came out 3 times too high.
    if axis == "batch" and far > (MAX_BATCH_REACH * SAME if is_straight else SAME):
        return (
            f"batch {value_label(axis, target)} is {far:.3g} times beyond these runs ({span}), and "
            "the LR's trend with the batch bends too much to be extended. Sweep that batch at a "
            "small size, or ask about one in that range."
        )
    if far > MAX_REACH:
        return (
            f"{value_label(axis, target)} is {far:,.0f} times beyond the {axis} of these runs "
            f"({span}). Its error was measured to about {MEASURED_REACH} times, and it "
            f"answers to {MAX_REACH}. Add runs nearer to it."
        )
    return ""


def _forecast(curves: Sequence[Curve], asked: Place, margin: float, advice: str) -> SettingForecast:
    labels, known = setting_labels(curves, asked), place(curves[0])
    whole = sorted((c for c in curves if c.is_swept), key=lambda c: [*place(c).values()])
    values = {axis: [place(curve)[axis] for curve in whole] for axis in asked if axis in known}
    of_best = Trend.of_best(whole)
    reasons = [
        _out_of_range(axis, values[axis], value, of_best.scatter <= MAX_SCATTER)
        if axis in known
        else f"these runs do not give their {axis} as a count, such as 124M or 1.3e9. In a CSV "
        f"file, call that column `{axis}`, or name it with --{axis}-column."
        for axis, value in asked.items()
    ]
    refusal = next((f"{reason} {advice}".strip() for reason in reasons if reason), "")
    target, grid = {**known, **asked}, {lr for curve in whole for lr in curve.lrs}
    edges = (Trend.of_usable(whole, nats) for nats in (margin, TIGHT_SHARE * margin))
    usable, tight, best = (
        Prediction(trend, refusal=refusal) if refusal else predict(trend, target, grid)
        for trend in (*edges, of_best)
    )
    reaches = {axis: reach(each, asked[axis]) for axis, each in values.items() if each}
    notes = _notes(curves, asked, usable, reaches)
    if (far := reaches.get("batch", 1.0)) > SAME:
        usable, tight, best = (_lowered(each, far) for each in (usable, tight, best))

    if (lr := best.lr) and usable.trend.law:
        edge = usable.trend.law.at(target)
        if usable.lr:
            best = replace(best, lr=lr.at_most(edge))
            if lr.value > edge.value:
                notes.append(
                    "The best LR's trend passes the largest usable LR, so it is held there."
                )
        elif lr.value > edge.value:
            best = Prediction(best.trend, refusal="its trend passes that of the largest usable LR.")
    if tight.lr and best.lr and tight.lr.value < best.lr.value:
        tight = Prediction(tight.trend, refusal="it cannot be told from the best LR.")
    elif tight.lr and usable.lr:
        tight = replace(tight, lr=tight.lr.at_most(usable.lr))
    name = setting_name(labels)
    return SettingForecast(name, labels, target, reaches, whole, margin, usable, tight, best, notes)


def _lowered(prediction: Prediction, factor: float) -> Prediction:
    """Widens the interval downward, since past the swept batches the LR may stop following them."""
    lr = prediction.lr
    return replace(prediction, lr=lr and replace(lr, low=lr.low / factor))


def _notes(curves: Sequence[Curve], asked: Place, usable: Prediction, reaches: Place) -> list[str]:
    def places(chosen: Callable[[Curve], bool]) -> str:
        each = ({a: v for a, v in place(c).items() if a in asked} for c in curves if chosen(c))
        return listed([place_label(at) for at in each], 3)

    notes = []
    if partial := places(lambda c: not c.is_swept):
        notes.append(f"Left out, because no seed has a whole LR curve: {partial}.")
    if usable.lr is None:
        return notes
    if edge := places(lambda c: c.is_swept and c.best_lr == c.lrs[0]):
        notes.append(
            f"The grid's lowest LR is the best at {edge}. If a lower one is better still, the "
            "usable LR there is too high."
        )
    if (exponent := usable.trend.exponent("size")) and exponent.value > exponent.error:
        notes.append("The usable LR rises with size, which is unusual. Check the size column.")
    return notes + [
        f"This method's error was measured only to about {MEASURED_REACH} times beyond the swept "
        f"{axis}, so the intervals may be too narrow."
        for axis, far in reaches.items()
        if far > SAME * MEASURED_REACH
    ]
