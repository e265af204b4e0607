"""Draws each setting's LRs against size, with the power law and its interval."""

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
from matplotlib.ticker import LogLocator, NullFormatter

from repro.files.writing import ensure_writable, replacing
from repro.forecast.power_law import Point
from repro.forecast.tables import SAME_BUDGET
from repro.forecast.trends import SettingForecast, Trend
from repro.report.figures import MAX_PANELS, PLAIN_NUMBER, SETTINGS
from repro.report.ownership import FIGURE_DPI
from repro.text import size_label

COLOURS = {"largest usable LR": "#D55E00", "best LR": "#0072B2"}
MARKERS = {"": "o", "at least": "^", "at most": "v"}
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
    shown = forecasts[:MAX_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = -(-len(shown) // columns)
    figure = Figure((max(6.5, 4.2 * columns), 3.3 * rows + 0.7), layout="constrained")
    for index, setting in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        _panel(axes, setting)
        for point, colour in zip(real[index] if real else (), COLOURS.values(), strict=False):
            axes.plot(point.size, point.lr, "x", color=colour, markersize=8, markeredgewidth=1.6)
    cut = f" The first {len(shown)} of {len(forecasts):,}." if len(shown) < len(forecasts) else ""
    figure.suptitle(SAME_BUDGET + cut, fontsize=8)

    points = [p for s in shown for p in (*s.usable.points, *s.best.points)]
    marks = {p.bound: MARKERS[p.bound] for p in points if p.bound} | {"forecast": "D"}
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


def _panel(axes: Axes, setting: SettingForecast) -> None:
    sizes = sorted({setting.size, *(point.size for point in setting.usable.points)})
    title = [textwrap.fill(setting.name, 50, max_lines=2, placeholder="...")]
    for (name, colour), trend in zip(COLOURS.items(), (setting.usable, setting.best), strict=True):
        _trend(axes, trend, setting.size, np.geomspace(float(sizes[0]), float(sizes[-1])), colour)
        answer = (lr := trend.lr) and f"{lr.value:.2g} ({lr.low:.2g} to {lr.high:.2g})"
        title.append(f"{name}: {answer or 'no forecast'}")
    axes.set(xlim=(sizes[0] / 1.4, sizes[-1] * 1.4), xlabel="parameters", ylabel="learning rate")
    if not setting.curves:
        axes.set_ylim(1e-4, 1)
    axes.set(xscale="log", yscale="log", title="\n".join(title))
    # Sizes that lie close together would print over each other.
    ticks, gap = [setting.size], (sizes[-1] / sizes[0]) ** 0.1
    for size in sizes:
        if all(max(size / tick, tick / size) > gap for tick in ticks):
            ticks.append(size)
    axes.set_xticks(ticks, [size_label(size) for size in ticks])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(PLAIN_NUMBER)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", length=0)


def _trend(axes: Axes, trend: Trend, size: int, span: np.ndarray, colour: str) -> None:
    for point in trend.points:
        fill = "none" if point.bound else "full"
        axes.plot(point.size, point.lr, MARKERS[point.bound], color=colour, fillstyle=fill, ms=5)
    if trend.law and trend.lr:
        line = [trend.law.at(at) for at in span]
        axes.plot(span, [lr.value for lr in line], color=colour)
        lows, highs = [lr.low for lr in line], [lr.high for lr in line]
        axes.fill_between(span, lows, highs, color=colour, alpha=BAND, linewidth=0)
        axes.plot(size, trend.lr.value, "D", color=colour, markerfacecolor="white", markersize=6)


def write_figure(forecasts: list[SettingForecast], path: Path) -> None:

    ensure_writable(path.parent, "Choose another --figure.")
    content = render_fits(forecasts, path.suffix[1:].lower())
    with replacing(path) as stream:
        stream.write(content)
