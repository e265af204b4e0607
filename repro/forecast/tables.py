"""Writes a forecast as text and as JSON."""

import math
from typing import Any

from repro.curves.axes import AXES, SAME, place_label, span_label, value_label
from repro.curves.power_law import Point
from repro.curves.study import Study
from repro.curves.trends import Trend
from repro.errors import UserError
from repro.forecast.early_logit import attention_is_the_cause, forecast
from repro.forecast.prediction import Prediction, SettingForecast
from repro.iterables import group
from repro.report.transfer import EXPONENT
from repro.text import listed, printable, table

CONDITIONS = {"size": "model", "tokens": "token budget", "batch": "batch size"}


def conditions(setting: SettingForecast) -> str:
    same = [words for axis, words in CONDITIONS.items() if axis not in setting.best.trend.axes]
    return f"A forecast holds only for the same {', '.join([*same, 'data'])} and schedule."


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
        **fields(setting.usable, "max_usable_lr", ""),
        **fields(setting.best, "best_lr", "best_"),
        **fields(setting.tight, "tight_max_usable_lr", "tight_"),
        "margin": setting.margin,
        "tight_margin": setting.tight_margin,
        **{axis: setting.target.get(axis) for axis in AXES},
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
    if any(f.usable.lr for f in forecasts):
        legend.append(
            f"An LR is usable if its loss is within {study.margin:g} nats of that setting's best."
        )
    if any(f.best.trend.law for f in forecasts):
        legend.append(EXPONENT)
    legend += dict.fromkeys(conditions(f) for f in forecasts if f.usable.lr or f.best.lr)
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
    if usable.refusal and usable.refusal == best.refusal:
        lines.append(f"No forecast, because {usable.refusal}")
    else:
        lines += [f"Best LR: {_lr(best)}", f"Largest usable LR: {_lr(usable)}"]
    if usable.lr:
        lines[-1] += f" To be safe, stay below {usable.lr.low:.2g}."
        if tight := setting.tight.lr:
            lines.append(f"Largest LR within {setting.tight_margin:g} nats of the best: {tight}.")
    if usable.lr or best.lr:
        reaches = ", and ".join(_reach(setting, axis) for axis in setting.reach)
        lines.append(f"This run lies {reaches}.")
    lines += [best.trend.transfer_words(axis) for axis in best.trend.axes if best.trend.law]
    return "\n  ".join(lines)


def _lr(found: Prediction) -> str:
    return f"{found.lr}." if found.lr else f"no forecast, because {found.refusal}"


def _reach(setting: SettingForecast, axis: str) -> str:
    far = setting.reach[axis]
    span = span_label(axis, [point.at[axis] for point in setting.best.trend.points])
    where = f"{far:.3g} times beyond" if far > SAME else "within"
    return f"{where} the swept {axis} ({span})"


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
        result = forecast(setting.curves, round(setting.target["size"]), setting.margin)
    except UserError as error:
        return f"{title} gives no answer. {error}"
    rows = [[f"{lr:g}", str(logit)] for lr, logit in result.early_logit.items()]
    return (
        f"{title}:\n{table([['LR', 'predicted early max logit'], *rows])}\nThe fitted sizes "
        f"stopped being usable at a logit of {result.critical_logit}.\nLargest safe LR: "
        f"{result.safe_lr}. A value at an end of the grid is only a bound."
    )
