"""Extends each setting's trends to the run that was asked about, or says why it cannot."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from repro.curves.axes import (
    AXES,
    SAME,
    SHAPE,
    Place,
    group_settings,
    levels,
    place,
    place_label,
    setting_labels,
    setting_name,
    shape,
    shaped_place,
    span_label,
    value_label,
)
from repro.curves.curve import Curve
from repro.curves.power_law import MEASURED_REACH, Interval, Plane
from repro.curves.study import Study
from repro.curves.trends import MAX_SCATTER, Locate, Trend
from repro.errors import UserError
from repro.iterables import group
from repro.text import listed, printable

# A batch this far from the sweep's is counted in another unit.
OTHER_UNIT = 100
# A run this much larger than the target, or with a batch this much smaller, still bounds it.
ALIKE = 1.25
# Where a curve failed at its lowest LR, the safe one lies a step of the usual grid below that.
GRID_STEP = 3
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
    """For each asked axis, how many times beyond the runs the target lies. It is 1 among them."""
    curves: list[Curve]
    """Those with a whole seed."""
    margin: float
    safe_lr: float | None
    """The LR to stay below."""
    usable: Prediction
    tight: Prediction
    best: Prediction
    notes: list[str]

    @property
    def tight_margin(self) -> float:
        return TIGHT_SHARE * self.margin


def check_answered(forecasts: list[SettingForecast]) -> None:
    """Raises the reasons, if no setting has a forecast."""
    if not any(f.safe_lr for f in forecasts):
        alike = group(forecasts, lambda f: f.usable.refusal)
        reasons = [
            f"No forecast for {listed([f.name for f in same], 3)}: {same[0].usable.refusal}"
            for same in alike[:3]
        ]
        raise UserError(printable(" ".join(reasons)))


def forecast_settings(study: Study, asked: Place) -> list[SettingForecast]:
    """Makes a forecast for each set of curves that differ only on the axes that are asked about."""
    free = {"size" if axis in SHAPE else axis for axis in asked}
    if "size" in asked and asked.keys() & SHAPE:
        raise UserError("Give either --size, or --width and --depth.")
    forecasts = []
    for family in group_settings(study.curves, AXES):
        places = [place(curve) for curve in family]
        swept = {axis: [at[axis] for at in places] for axis in places[0] if axis not in free}
        advice = " ".join(
            f"The runs differ in {axis} too ({span_label(axis, values)}): pass --{axis}."
            for axis, values in swept.items()
            if len(levels(values)) > 1
        )
        settings = group_settings(family, free)
        if len(settings) > MAX_ANSWERS and advice:
            raise UserError(f"That question has {len(settings):,} answers. {advice}")
        forecasts += [_forecast(curves, asked, free, advice) for curves in settings]
    return forecasts


def predict(trend: Trend, target: Place) -> Prediction:
    if (law := trend.law) is None:
        return Prediction(trend, refusal=trend.obstacle)
    if not law.plane.can_follow(law.plane.logs(target) - law.plane.middle):
        reason = (
            f"{' and '.join(law.axes)} vary together in these runs, and the target is off their "
            "line. Sweep one of them alone, or ask about a run in the same proportion."
        )
        return Prediction(trend, refusal=reason)
    return Prediction(trend, law.at(target))


def _forecast(
    curves: Sequence[Curve], asked: Place, free: Collection[str], advice: str
) -> SettingForecast:
    locate = shaped_place if asked.keys() & SHAPE else place
    labels, known = setting_labels(curves, free), locate(curves[0])
    whole = sorted((c for c in curves if c.is_swept), key=lambda c: [*locate(c).values()])
    margin, target = max(curve.margin for curve in curves), {**known, **asked}
    tighter = [replace(curve, given_margin=TIGHT_SHARE * margin) for curve in whole]
    trends = (
        *(Trend.of_usable(each, locate) for each in (whole, tighter)),
        Trend.of_best(whole, locate),
    )
    head = setting_name(labels), labels, target
    notes = [*_left_out(curves, asked, locate)]
    if reason := next(_undetermined(whole, asked, known, locate), ""):
        usable, tight, best = (Prediction(t, refusal=f"{reason} {advice}".strip()) for t in trends)
        return SettingForecast(*head, {}, whole, margin, None, usable, tight, best, notes)

    is_straight = trends[2].scatter <= MAX_SCATTER
    usable, tight, best = (_at_any_batch(trend, target, is_straight) for trend in trends)
    safe_lr = _safe_lr(usable, best, whole, target, locate)
    if best.lr and usable.lr:
        if best.lr.value > usable.lr.value:
            notes.append("The best LR's trend passes the largest usable LR, so it is held there.")
        best = replace(best, lr=best.lr.at_most(usable.lr))
    if tight.lr and best.lr and tight.lr.value < best.lr.value:
        tight = Prediction(tight.trend, refusal="it cannot be told from the best LR.")
    elif tight.lr and usable.lr:
        tight = replace(tight, lr=tight.lr.at_most(usable.lr))
    reach = _reach(trends[2], target, asked)
    notes += _cautions(whole, asked, usable.trend, reach, locate) if safe_lr else []
    return SettingForecast(*head, reach, whole, margin, safe_lr, usable, tight, best, notes)


def _undetermined(
    curves: Sequence[Curve], asked: Place, known: Place, locate: Locate
) -> Iterator[str]:
    """Yields why the runs cannot speak of the target."""
    for axis in asked.keys() - known.keys():
        option = f"pass --by {axis}" if axis in SHAPE else f"name it with --{axis}-column"
        yield (
            f"these runs do not give their {axis} as a count, such as 124M or 1.3e9. In a CSV "
            f"file, call that column `{axis}`, or {option}."
        )
    if not curves:
        yield "no seed has a whole LR curve."
    varied = [a for a in SHAPE if len({shape(curve).get(a) for curve in curves}) > 1]
    if "size" in asked and varied == ["depth"]:
        yield (
            "these runs differ only in depth, which says nothing of a wider model. Sweep the "
            "width, or ask about a deeper model of this width with --depth."
        )
    for axis in (axis for axis in varied if locate is shaped_place and axis not in asked):
        yield f"the runs differ in {axis} too: pass --{axis}."
    for axis, value in asked.items():
        values = [locate(curve)[axis] for curve in curves]
        span, far = span_label(axis, values), max(value / max(values), min(values) / value)
        if axis == "batch" and far > OTHER_UNIT:
            yield (
                f"batch {value_label(axis, value)} is {far:,.0f} times off the runs' ({span}), so "
                "one must count sequences and the other tokens. Give --batch as the runs count it."
            )
        if len(levels(values)) == 1 and far > SAME:
            yield (
                f"{axis} did not vary: every run has {span}. Sweep it, or leave out --{axis} for "
                f"an answer that holds at {span}."
            )


def _at_any_batch(trend: Trend, target: Place, is_straight: bool) -> Prediction:
    """Allows for an LR that stops rising with the batch, anywhere beyond the swept ones.

    On Step Law's runs, a bent law that was extended to 4 times the batch came out 3 times too high.
    """
    found, batches = predict(trend, target), [p.at.get("batch", 0) for p in trend.points]
    if not (found.lr and trend.law and target.get("batch", 0) > SAME * max(batches)):
        return found
    held = trend.law.at({**target, "batch": max(batches)})
    value = found.lr.value if is_straight else min(found.lr.value, held.value)
    return replace(found, lr=Interval(value, min(found.lr.low, held.low), found.lr.high))


def _safe_lr(
    usable: Prediction, best: Prediction, curves: Sequence[Curve], target: Place, locate: Locate
) -> float | None:
    """Returns the low end of the edge's interval, and no more than an easier run could bear."""
    edges = usable.trend.points
    if usable.lr:
        low = usable.lr.low
    elif best.lr:  # the grid reached too few edges, so they are taken to follow the best LR
        low = best.lr.low * min(e.lr / b.lr for e, b in zip(edges, best.trend.points, strict=True))
    else:
        return None
    batch = min(target.get("batch", 0), max(locate(curve).get("batch", 0) for curve in curves))
    bounds = [
        edge.lr / GRID_STEP if edge.bound else edge.lr
        for edge in edges
        if edge.bound != "at least" and ALIKE * edge.at.get("batch", 0) >= batch
        if all(edge.at[a] <= ALIKE * target[a] for a in ("size", *SHAPE) if a in edge.at)
    ]
    return min(low, max(edge.lr for edge in edges), *bounds)


def _reach(trend: Trend, target: Place, asked: Place) -> dict[str, float]:
    """A target can lie within each axis's range, although no run is that large and that long."""
    reach = {
        axis: max(1.0, value / max(values), min(values) / value)
        for axis, value in asked.items()
        for values in [[point.at[axis] for point in trend.points]]
    }
    if trend.axes and max(reach.values()) <= SAME:
        step = Plane(trend.points, trend.axes).beyond(target)
        far = {axis: math.exp(abs(log)) for axis, log in zip(trend.axes, step, strict=True)}
        reach |= {axis: far[axis] for axis in asked if far.get(axis, 1) > SAME}
    return reach


def _places(
    curves: Sequence[Curve], asked: Place, locate: Locate, chosen: Callable[[Curve], bool]
) -> str:
    each = ({a: v for a, v in locate(c).items() if a in asked} for c in curves if chosen(c))
    return listed([place_label(at) for at in each], 3)


def _left_out(curves: Sequence[Curve], asked: Place, locate: Locate) -> Iterator[str]:
    if partial := _places(curves, asked, locate, lambda curve: not curve.is_swept):
        yield f"Left out, because no seed has a whole LR curve: {partial}."


def _cautions(
    curves: Sequence[Curve], asked: Place, usable: Trend, reach: Place, locate: Locate
) -> Iterator[str]:
    if lowest := _places(curves, asked, locate, lambda curve: curve.best_lr == curve.lrs[0]):
        yield (
            f"The grid's lowest LR is the best at {lowest}. If a lower one is better still, the "
            "usable LR there is too high."
        )
    if (exponent := usable.exponent("size")) and exponent.value > exponent.error:
        yield "The usable LR rises with size, which is unusual. Check the size column."
    for axis in (axis for axis, far in reach.items() if far > SAME * MEASURED_REACH):
        yield (
            f"The forecast's error was measured only to about {MEASURED_REACH} times beyond the "
            f"swept {axis}, so its intervals widen faster from there."
        )
