"""Draws each setting's LRs against each axis, with the power law and its interval."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter

from repro.curves.axes import TITLES, Place, value_label
from repro.curves.power_law import Point
from repro.files.writing import ensure_writable, replacing
from repro.forecast.prediction import Prediction, SettingForecast
from repro.forecast.tables import conditions
from repro.report.figures import BOUND_MARKERS, MAX_PANELS, SETTINGS, log_lr_axis, spaced
from repro.report.ownership import FIGURE_DPI
from repro.text import rounded_down

COLOURS = {"largest usable LR": "#D55E00", "best LR": "#0072B2"}
BAND = 0.15


def render_fits(
    forecasts: Sequence[SettingForecast], kind: str, real: Sequence[Sequence[Point]] = ()
) -> bytes:
    """Draws the fits as a file of that `kind`.

    `real` holds each forecast's true usable and best LR, where its size was trained.
    """
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        stream = io.BytesIO()
        fit_figure(forecasts, real).savefig(stream, format=kind, dpi=FIGURE_DPI)
    return stream.getvalue()


def fit_figure(
    forecasts: Sequence[SettingForecast], real: Sequence[Sequence[Point]] = ()
) -> Figure:
    panels = [
        (index, setting, axis)
        for index, setting in enumerate(forecasts)
        for axis in setting.best.trend.axes or [next(iter(setting.target))]
    ]
    shown = panels[:MAX_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = -(-len(shown) // columns)
    figure = Figure((max(6.5, 4.2 * columns), 3.3 * rows + 0.7), layout="constrained")
    for number, (index, setting, axis) in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, number)
        _panel(axes, setting, axis)
        for point, colour in zip(real[index] if real else (), COLOURS.values(), strict=False):
            axes.plot(
                point.at[axis], np.exp(point.log), "x", color=colour, ms=8, markeredgewidth=1.6
            )
    title = conditions(forecasts[0])
    if len(shown) < len(panels):
        title += f" The first {len(shown)} of {len(panels):,}."
    if any(len(setting.best.trend.axes) > 1 for _, setting, _ in shown):
        title += "\nOn the axes that a plot does not show, points are moved to the target."
    figure.suptitle(title, fontsize=8)

    points = [p for _, s, _ in shown for p in (*s.usable.trend.points, *s.best.trend.points)]
    marks = {p.bound: BOUND_MARKERS[p.bound] for p in points if p.bound} | {
        "forecast": "D",
        "safe LR": "_",
    }
    if any(point.offset for point in points):
        marks["valley's floor, as fitted"] = "+"
    if real:
        marks["real"] = "x"
    legend = {
        **{name: Line2D([], [], color=colour, marker="o") for name, colour in COLOURS.items()},
        **{
            n: Line2D([], [], color="k", marker=m, fillstyle="none", ls="")
            for n, m in marks.items()
        },
        "95% interval": Patch(color="k", alpha=BAND, linewidth=0),
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2 + 2 * columns)
    return figure


def _panel(axes: Axes, setting: SettingForecast, axis: str) -> None:
    target = setting.target[axis]
    values = sorted({target, *setting.best.trend.levels(axis)})
    title = [textwrap.fill(setting.name, 50, max_lines=2, placeholder="...")]
    title += [f"safe LR: {rounded_down(setting.safe_lr):g}"] if setting.safe_lr else []
    for (name, colour), found in zip(COLOURS.items(), (setting.usable, setting.best), strict=True):
        _trend(axes, found, setting.target, axis, colour)
        answer = (lr := found.lr) and f"{lr.value:.2g} ({lr.low:.2g} to {lr.high:.2g})"
        title.append(f"{name}: {answer or 'no forecast'}")
    axes.set(xlim=(values[0] / 1.4, values[-1] * 1.4), xlabel=TITLES[axis], ylabel="learning rate")
    if setting.safe_lr:
        axes.plot(target, setting.safe_lr, "_", color="k", ms=12, markeredgewidth=1.6)
    if not axes.lines:
        axes.set_ylim(1e-4, 1)
    axes.set(xscale="log", title="\n".join(title))
    ticks = spaced([target, *values])
    axes.set_xticks(ticks, [value_label(axis, tick) for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    log_lr_axis(axes)


def _trend(axes: Axes, found: Prediction, target: Place, axis: str, colour: str) -> None:
    law = found.trend.law if found.lr else None
    points = [point for point in found.trend.points if axis in point.at]
    for point in points:
        lr = law.moved(point, target, axis) if law else point.lr
        marker, fill = BOUND_MARKERS[point.bound], "none" if point.bound else "full"
        axes.plot(point.at[axis], lr, marker, color=colour, fillstyle=fill, ms=5)
        if point.offset:
            ends = [lr, lr * np.exp(point.offset)]
            axes.plot([point.at[axis]] * 2, ends, "+-", color=colour, lw=0.6, ms=5, markevery=[1])
    # Where axes vary together, the law has no slope along one of them alone.
    if law and law.exponent(axis):
        values = [float(at[axis]) for at in (target, *(point.at for point in points))]
        span = np.geomspace(min(values), max(values))
        line = [law.at({**target, axis: value}) for value in span]
        axes.plot(span, [lr.value for lr in line], color=colour)
        lows, highs = [lr.low for lr in line], [lr.high for lr in line]
        axes.fill_between(span, lows, highs, color=colour, alpha=BAND, linewidth=0)
    if found.lr:
        axes.plot(target[axis], found.lr.value, "D", color=colour, markerfacecolor="white", ms=6)


def write_figure(forecasts: list[SettingForecast], path: Path) -> None:
    ensure_writable(path.parent, "Choose another --figure.")
    content = render_fits(forecasts, path.suffix[1:].lower())
    with replacing(path) as stream:
        stream.write(content)
