"""Writes a forecast as text and as JSON."""

from typing import Any

from repro.curves.study import Study
from repro.errors import UserError
from repro.forecast.early_logit import attention_is_the_cause, forecast
from repro.forecast.power_law import Point
from repro.forecast.trends import SettingForecast, Trend
from repro.text import printable, size_label, table

SAME_BUDGET = "A forecast holds only for the same token budget, batch size and schedule."


def reading_notes(study: Study) -> list[str]:
    """Returns what was assumed about the sources, without the advice on comparing sensitivities."""
    advice = {note for panel in study.panels for note in panel.notes}
    return [note for note in study.notes if note not in advice]


def record(setting: SettingForecast) -> dict[str, Any]:
    def fields(trend: Trend, name: str, prefix: str) -> dict[str, Any]:
        return {
            name: trend.lr and trend.lr.value,
            f"{prefix}low": trend.lr and trend.lr.low,
            f"{prefix}high": trend.lr and trend.lr.high,
            f"{prefix}exponent": trend.law and trend.law.exponent,
            f"{prefix}refusal": trend.refusal or None,
        }

    return {
        "labels": setting.labels,
        **fields(setting.usable, "max_usable_lr", ""),
        **fields(setting.best, "best_lr", "best_"),
        "size": setting.size,
        "fitted_sizes": [point.size for point in setting.usable.points],
        "notes": [*setting.notes, SAME_BUDGET],
    }


def printed(forecasts: list[SettingForecast], study: Study) -> str:
    legend = (
        f"Usable means within {study.margin:g} nats of that size's own best loss. Held out is what "
        f"the smaller sizes alone predict, over the real value.\n{SAME_BUDGET}"
    )
    notes = [f"note: {printable(note)}" for note in reading_notes(study)]
    settings = [_setting(setting, study.margin) for setting in forecasts]
    return "\n\n".join([*settings, "\n".join([legend, *notes])])


def _setting(setting: SettingForecast, margin: float) -> str:
    usable, best = setting.usable, setting.best
    rows = [["size", "largest usable LR", "held out", "best LR", "held out"]] + [
        [f"{a.size:,}", *_cells(usable, a), *_cells(best, b)]
        for a, b in zip(usable.points, best.points, strict=True)
    ]
    lines = [
        f"{printable(setting.name)} at {size_label(setting.size)}",
        table(rows),
        f"Largest usable LR: {_answer(usable)}",
        f"Best LR: {_answer(best)}",
        *(f"note: {note}" for note in setting.notes),
    ]
    if attention_is_the_cause(setting.curves):
        lines += ["", _from_logits(setting, margin)]
    return "\n".join(lines)


def _cells(trend: Trend, point: Point) -> list[str]:
    ratio = trend.law and trend.law.held_out.get(point)
    return [str(point), f"{ratio:.2f}" if ratio else ""]


def _answer(trend: Trend) -> str:
    if trend.lr is None or trend.law is None:
        return f"no forecast, because {trend.refusal}"
    return f"{trend.lr}, as size^{trend.law.exponent:.2f}."


def _from_logits(setting: SettingForecast, margin: float) -> str:
    title = "Attention is the cause here, so a second method applies: a fit of the early logit."
    try:
        result = forecast(setting.curves, setting.size, margin)
    except UserError as error:
        return f"{title}\nIt gives no answer. {error}"
    rows = [[f"{lr:g}", str(logit)] for lr, logit in result.early_logit.items()]
    return (
        f"{title}\n{table([['LR', 'predicted early max logit'], *rows])}\nThe fitted sizes "
        f"stopped being usable at a logit of {result.critical_logit}.\nLargest safe LR: "
        f"{result.safe_lr}. A value at an end of the grid is only a bound."
    )
