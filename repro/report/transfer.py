"""Says whether each setting's best LR transfers across size, tokens and batch."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from repro.curves.axes import (
    AXES,
    TITLES,
    group_settings,
    levels,
    place,
    setting_labels,
    setting_name,
    value_label,
)
from repro.curves.curve import Curve
from repro.curves.study import Study, describe, joined_name
from repro.curves.trends import MIN_LEVELS, Trend
from repro.importers.results_table import OWN_BUDGET
from repro.report.style import DASHES, Style, curve_styles

QUANTITIES = ("best LR", "largest usable LR")
EXPONENT = "An exponent of -0.5 means that the best LR halves each time that quantity quadruples."
MOVED = "Where several axes vary, points are moved along the fit to the middle of the others."
# The terminal and the page stop here. summary.json has every setting.
MAX_SETTINGS = 40


@dataclass(frozen=True)
class Transfer:
    """A setting that was swept at enough values of some axis."""

    name: str
    labels: dict[str, Any]
    curves: list[Curve]
    axes: list[str]
    best: Trend
    usable: Trend

    @property
    def title(self) -> str:
        """Names it as the tables name its curves, and adds what tells their panels apart."""
        curve = next((c for c in self.curves if c.user_label), self.curves[0])

        def is_named(setting: str) -> bool:
            return f", {setting}, " in f", {curve.name}, "

        settings = {describe(k, v): v for k, v in self.labels.items() if k != "norm"}
        if curve.user_label:
            rest = (s for s, value in settings.items() if value is not None and not is_named(s))
            return ", ".join([curve.user_label, *filter(None, rest)])
        shown = (s for s, value in settings.items() if value is not None or is_named(s))
        return joined_name(self.labels["norm"], shown)

    def drawn(self, quantity: str, axis: str) -> list[tuple[float, float, str]]:
        """Returns each point's value on the axis, its LR and its bound."""
        trend = self.best if quantity == QUANTITIES[0] else self.usable
        middle = {a: geometric_mean(p.at[a] for p in trend.points) for a in trend.axes}
        return sorted(
            (p.at[axis], trend.law.moved(p, middle, axis) if trend.law else p.lr, p.bound)
            for p in trend.points
        )


def transfers(study: Study) -> list[Transfer]:
    found = []
    for curves in group_settings((curve for curve in study.curves if curve.is_swept), AXES):
        places = [place(curve) for curve in curves]
        if axes := [a for a in places[0] if len(levels(at[a] for at in places)) >= MIN_LEVELS]:
            labels = setting_labels(curves, AXES)
            best, usable = Trend.of_best(curves), Trend.of_usable(curves)
            found.append(Transfer(setting_name(labels), labels, curves, axes, best, usable))
    return found


def sentences(found: list[Transfer]) -> list[str]:
    lines = [f"{t.title}: {t.best.transfer_words(a)}" for t in found[:MAX_SETTINGS] for a in t.axes]
    if len(found) > MAX_SETTINGS:
        lines.append(f"summary.json has {len(found) - MAX_SETTINGS:,} more settings.")
    return lines


def records(study: Study) -> list[dict[str, Any]]:
    """Returns `transfer` of summary.json: an object for each setting and axis."""
    return [
        {
            "labels": setting.labels,
            "name": setting.name,
            "axis": axis,
            "transfers": setting.best.transfers(axis),
            "exponent": exponent and exponent.value,
            "exponent_interval": exponent
            and [exponent.value - exponent.error, exponent.value + exponent.error],
            "text": setting.best.transfer_words(axis),
        }
        for setting in transfers(study)
        for axis in setting.axes
        for exponent in [setting.best.exponent(axis)]
    ]


def budget_cells(curve: Curve) -> dict[str, int | None]:
    """Returns the columns of runs.csv from which a forecast learns a curve's tokens and batch."""
    at = place(curve)
    return {column: at.get(axis) for axis, column in OWN_BUDGET.items()}


def looks(study: Study, found: list[Transfer]) -> list[Style]:
    """Gives each setting its first curve's style, with another dash where that is taken."""
    styles, seen = curve_styles(study), Counter[Style]()
    chosen = []
    for setting in found:
        style = styles[setting.curves[0]]._replace(top=math.inf)
        dash = DASHES[(DASHES.index(style.dash) + seen[style]) % len(DASHES)]
        seen[style] += 1
        chosen.append(style._replace(dash=dash))
    return chosen


def page_data(study: Study) -> dict[str, Any]:
    found = transfers(study)
    shown = [
        (t, {"name": t.title, "colour": s.colour, "dash": s.dash[1], "marker": s.marker[1]})
        for t, s in zip(found[:MAX_SETTINGS], looks(study, found), strict=False)
    ]
    rows = []
    for axis in (axis for axis in AXES if any(axis in t.axes for t, _ in shown)):
        here = {index: t for index, (t, _) in enumerate(shown) if axis in t.axes}
        ticks = levels(value for t in here.values() for value in t.best.levels(axis))
        plots = [
            {
                "title": quantity,
                "lines": [
                    {"look": i, "isCloud": len(t.best.axes) > 1, "points": t.drawn(quantity, axis)}
                    for i, t in here.items()
                ],
            }
            for quantity in QUANTITIES
        ]
        labels = [value_label(axis, tick) for tick in ticks]
        rows.append({"axis": TITLES[axis], "ticks": ticks, "labels": labels, "plots": plots})
    return {
        "sentences": [*sentences(found), EXPONENT],
        "looks": [look for _, look in shown],
        "rows": rows,
        "key": MOVED if any(len(t.best.axes) > 1 for t, _ in shown) else "",
    }
