"""Writes a forecast as text and as JSON."""

import math
from typing import Any

from repro.curves.axes import AXES, SAME, SHAPE, place_label, shape, span_label, value_label
from repro.curves.power_law import Point
from repro.curves.study import Study
from repro.curves.trends import Trend
from repro.errors import UserError
from repro.forecast.early_logit import attention_is_the_cause, forecast
from repro.forecast.prediction import Prediction, SettingForecast
from repro.iterables import group
from repro.report.transfer import EXPONENT
from repro.text import listed, printable, rounded_down, table

CONDITIONS = {"size": "model", "tokens": "token budget", "batch": "batch size"}


def conditions(setting: SettingForecast) -> str:
    axes, shapes = setting.best.trend.axes, [*map(shape, setting.curves)]
    varied = {"size" if axis in SHAPE else axis for axis in axes}
    same = [words for axis, words in CONDITIONS.items() if axis not in varied]
    if "size" in varied:
        fixed = (a for a in SHAPE if len(values := {s.get(a) for s in shapes}) == 1 and all(values))
        same = [*(f"{axis} ({shapes[0][axis]})" for axis in fixed), *same]
    text = f"A forecast holds only for the same {', '.join([*same, 'data'])} and schedule."
    if "size" in axes and all(len({s.get(axis) for s in shapes}) > 1 for axis in SHAPE):
        text += " Its model is shaped like these. For another shape, pass --width and --depth."
    return text


def record(setting: SettingForecast) -> dict[str, Any]:
    def fields(found: Prediction, name: str, prefix: str) -> dict[str, Any]:
        each = {axis: found.trend.exponent(axis) for axis in found.trend.axes}
        exponents = {axis: exponent and exponent.value for axis, exponent in each.items()}
        return {
            name: found.lr and found.lr.value,
            f"{prefix}low": found.lr and found.lr.low,
            f"{prefix}high": found.lr and found.lr.high,
            f"{prefix}exponent": exponents.get("size"),
            f"{prefix}exponents": exponents,
            f"{prefix}refusal": found.refusal or None,
        }

    best = setting.best.trend
    return {
        "labels": setting.labels,
        "safe_lr": setting.safe_lr,
        **fields(setting.usable, "max_usable_lr", ""),
        **fields(setting.best, "best_lr", "best_"),
        **fields(setting.tight, "tight_max_usable_lr", "tight_"),
        "margin": setting.margin,
        "tight_margin": setting.tight_margin,
        **{axis: setting.target.get(axis) for axis in (*AXES, *SHAPE)},
        "reach": setting.reach,
        "transfers": best.transfers_on_all_axes,
        "transfers_across": {axis: best.transfers(axis) for axis in best.axes},
        "fitted_sizes": sorted({point.at["size"] for point in best.points if "size" in point.at}),
        "notes": [*setting.notes, conditions(setting)],
    }


def printed(
    forecasts: list[SettingForecast], study: Study, detail: bool = False, logit_fit: bool = False
) -> str:
    """Returns the answers, then what their words mean, and then each note once."""
    parts = []
    for setting in forecasts:
        parts.append(_answer(setting))
        parts += [_detail(setting)] if detail and setting.curves else []
        parts += [_from_logits(setting)] if logit_fit else []
    legend = []
    if any(f.safe_lr for f in forecasts):
        legend.append(
            f"An LR is usable if its loss is within {study.margin:.2g} nats of that setting's best."
        )
    if any(f.best.trend.law for f in forecasts):
        legend.append(EXPONENT)
    legend += dict.fromkeys(conditions(f) for f in forecasts if f.safe_lr)
    notes = [f"note: {printable(note)}" for note in (*_notes(forecasts), *study.reading_notes)]
    return "\n\n".join(filter(None, [*parts, " ".join(legend), "\n".join(notes)]))


def _notes(forecasts: list[SettingForecast]) -> list[str]:
    """Says which settings a note is about, unless it is about them all."""
    notes = []
    for same in group(((note, f) for f in forecasts for note in f.notes), lambda pair: pair[0]):
        whose = listed([_heading(setting) for _, setting in same])
        notes.append(same[0][0] if len(same) == len(forecasts) else f"{whose}: {same[0][0]}")
    return notes


def _heading(setting: SettingForecast) -> str:
    return f"{printable(setting.name)} at {place_label(setting.target)}"


def _answer(setting: SettingForecast) -> str:
    usable, best = setting.usable, setting.best
    lines = [_heading(setting)]
    if not setting.safe_lr:
        lines.append(f"No forecast, because {usable.refusal}")
    else:
        lines.append(f"To be safe, stay below {rounded_down(setting.safe_lr):g}.")
        if best.lr and best.lr.value > setting.safe_lr:
            lines[-1] += " The best LR may be higher, but these runs do not show that it is safe."
        lines += [f"Best LR: {_lr(best)}", f"Largest usable LR: {_lr(usable)}"]
        if tight := setting.tight.lr:
            lines.append(f"Largest LR within {setting.tight_margin:.2g} nats of the best: {tight}.")
        lines.append(_reach(setting))
    lines += [best.trend.transfer_words(axis) for axis in best.trend.axes if best.trend.law]
    return "\n  ".join(lines)


def _lr(found: Prediction) -> str:
    return f"{found.lr}." if found.lr else f"no forecast, because {found.refusal}"


def _reach(setting: SettingForecast) -> str:
    values = {axis: [p.at[axis] for p in setting.best.trend.points] for axis in setting.reach}
    beyond = {axis: far for axis, far in setting.reach.items() if far > SAME}
    if not beyond:
        return "This run lies within the sweep."
    if all(min(values[a]) / SAME <= setting.target[a] <= max(values[a]) * SAME for a in values):
        gaps = " and ".join(f"{far:.2g} times in {axis}" for axis, far in beyond.items())
        return (
            f"No run had such a {' and '.join(beyond)} together: it lies {gaps} beyond the sweep."
        )
    reaches = (
        f"{far:,.3g} times beyond the swept {axis} ({span_label(axis, values[axis])})"
        for axis, far in beyond.items()
    )
    return f"This run lies {', and '.join(reaches)}."


def _detail(setting: SettingForecast) -> str:
    trends = {"largest usable LR": setting.usable.trend, "best LR": setting.best.trend}
    axes = setting.best.trend.axes
    columns = [[a, *(value_label(a, p.at[a]) for p in setting.best.trend.points)] for a in axes]
    for name, trend in trends.items():
        columns += [[name, *map(str, trend.points)], ["held out", *_held_out(trend)]]
    exponents = [["exponent in", *axes]] + [
        [name, *(str(trend.exponent(axis) or "-") for axis in axes)]
        for name, trend in trends.items()
    ]
    text = table(list(zip(*columns, strict=True)))
    if not axes:
        return text
    legend = f"Held out is what the runs lower in {axes[0]} alone predict, over the real value."
    return f"{text}\n{legend}\n\n{table(exponents)}"


def _held_out(trend: Trend) -> list[str]:
    found = trend.law.held_out(trend.axes[0]) if trend.law else []

    def cell(point: Point) -> str:
        return next((f"{math.exp(error):.2f}" for p, error, _ in found if p is point), "")

    return [cell(point) for point in trend.points]


def _from_logits(setting: SettingForecast) -> str:
    title = "The fit of the early logit"
    if setting.best.trend.axes != ["size"] or not attention_is_the_cause(setting.curves):
        return (
            f"{title} needs run folders that differ only in size, and in which attention caused "
            "at least half of the failures."
        )
    if not setting.usable.lr:
        return f"{title} is not tried where the largest usable LR has no forecast."
    try:
        result = forecast(setting.curves, round(setting.target["size"]))
    except UserError as error:
        return f"{title} gives no answer. {error}"
    rows = [[f"{lr:g}", str(logit)] for lr, logit in result.early_logit.items()]
    return (
        f"{title}:\n{table([['LR', 'predicted early max logit'], *rows])}\nThe fitted sizes "
        f"stopped being usable at a logit of {result.critical_logit}.\nLargest safe LR: "
        f"{result.safe_lr}. A value at an end of the grid is only a bound."
    )
