"""What the figures share: lines, marks, log axes and legends."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from repro.analysis.curves import Curve
from repro.analysis.grouping import MAX_LRS_OF_A_GRID, group
from repro.report.style import Style

Styles = dict[Curve, Style]

# Beyond this a figure cannot be read. The tables and the page hold everything.
MAX_CURVES = 40
UNSTABLE_MARKS: dict[str, dict[str, Any]] = {
    "diverged": {"marker": "x", "markersize": 10},
    "degraded": {"marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 0.7},
}


def line_look(style: Style) -> dict[str, Any]:
    return {"color": style.colour, "linestyle": style.dash[0], "marker": style.marker[0]}


def short(name: str) -> str:
    return name if len(name) <= 70 else f"{name[:40]}...{name[-27:]}"


def add_legend(figure: Figure, looks: Iterable[tuple[str, Style]], **more: Line2D) -> None:
    entries = {name: Line2D([], [], **line_look(style)) for name, style in looks} | more
    names = [short(name) for name in entries]
    inches = 0.6 + 0.08 * max(map(len, names))
    figure.set_figwidth(max(figure.get_figwidth(), inches))
    columns = max(1, int(figure.get_figwidth() / inches))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // columns))
    figure.legend(entries.values(), names, loc="outside lower center", ncols=columns)


def log_x(axes: Axes, ticks: list[float], labels: list[str]) -> None:
    # Set here, because a panel whose runs are all still waiting has no data to set them.
    axes.set(xlim=(ticks[0] / 1.4, ticks[-1] * 1.4), xscale="log")
    every = -(-len(ticks) // 8)
    axes.set_xticks(ticks[::every], labels[::every], fontsize=8)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="x", which="minor", length=0)


def label_loss_against_lr(axes: Axes, curves: Iterable[Curve]) -> None:
    lrs = sorted({lr for curve in curves for lr in curve.lrs})
    log_x(axes, lrs, [f"{lr:.3g}" for lr in lrs])
    axes.set(xlabel="peak learning rate", ylabel="final validation loss (nats)")


def draw_curve(axes: Axes, curve: Curve, style: Style, band: bool) -> dict[str, Line2D]:
    """Loss against LR, marked where a seed failed. Returns the legend's entries for the marks.

    The `band` is the range over seeds.
    """
    (line,) = axes.plot(list(curve.means), list(curve.means.values()), **line_look(style))
    if len(curve.lrs) > MAX_LRS_OF_A_GRID:  # a random search is a cloud
        line.set(linestyle="none", markersize=2, rasterized=True)
        return {}
    if band:
        low, high = ([end(each) for each in curve.points.values()] for end in (min, max))
        axes.fill_between(list(curve.points), low, high, color=style.colour, alpha=0.18, lw=0)
    entries = {}
    for marked in group(curve.worst_verdicts.items(), lambda point: point[1]):
        verdict, lrs = marked[0][1], [lr for lr, _ in marked]
        look = {"linestyle": "none", **UNSTABLE_MARKS[verdict]}
        axes.plot(lrs, [curve.means[lr] for lr in lrs], color=style.colour, **look)
        entries[verdict] = Line2D([], [], color="0.3", **look)
    return entries
