"""Draws the figures for a paper, as PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import TextToPath
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from repro.curves.axes import AXES, TITLES, value_label
from repro.curves.curve import Curve
from repro.curves.grouping import MAX_LRS_OF_A_GRID
from repro.curves.study import Panel, Study
from repro.iterables import group
from repro.report import transfer
from repro.report.ownership import FIGURE_DPI
from repro.report.style import (
    DASHES,
    EVERY_CURVE,
    MARKERS,
    PARTS,
    FigureChoice,
    Style,
    curve_styles,
    drawn_points,
    line_looks,
    loss_label,
)
from repro.report.traces import read_trace
from repro.text import size_label

SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
# Beyond these a figure cannot be read. The tables and the page hold everything.
MAX_PANELS = 12
MAX_ATTENTION_FIGURES = 8
MAX_ATTENTION_COLUMNS = 8
PALE = 0.35
PLAIN_NUMBER = FuncFormatter(lambda value, _: f"{value:g}")
LARGE_NUMBER = FuncFormatter(lambda value, _: f"{value:,.10g}" if value < 1e9 else f"{value:g}")
BOUND_MARKERS = {"": "o", "at least": "^", "at most": "v"}

# In one plot, colour is taken by the size, so each setting needs a dash of its own.
MAX_SETTINGS_TOGETHER = len(DASHES)
MAX_SIZES_TOGETHER = 12

Styles = dict[Curve, Style]

# Beyond this a figure cannot be read. The tables and the page hold everything.
MAX_CURVES = 40
UNSTABLE_MARKS: dict[str, dict[str, Any]] = {
    "diverged": {"marker": "x", "markersize": 10},
    "degraded": {"marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 0.7},
}


class SizeLine(NamedTuple):
    """One setting's curves by size, and how its line looks."""

    points: list[tuple[int, Curve]]
    name: str
    style: Style


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_figures(study: Study, choice: FigureChoice = EVERY_CURVE) -> dict[str, bytes]:
    """Returns each figure's bytes by its file name."""
    files = {}
    with styled():
        for name, figure in figures(study, choice):
            for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
                stream = io.BytesIO()
                figure.savefig(stream, format=kind, dpi=FIGURE_DPI, metadata=metadata)
                files[f"{name}.{kind}"] = stream.getvalue()
    return files


def figures(study: Study, choice: FigureChoice = EVERY_CURVE) -> Iterator[tuple[str, Figure]]:
    """Yields each figure and its name. Looks and numbers come from the whole study."""
    for name, figure in _untitled(study, choice):
        if choice.title:
            title = textwrap.fill(choice.title, int(12 * figure.get_figwidth()))
            figure.suptitle(f"{title}\n{figure.get_suptitle()}".strip())
        yield name, figure


def _untitled(study: Study, choice: FigureChoice) -> Iterator[tuple[str, Figure]]:
    styles, is_alone = curve_styles(study), len(study.panels) == 1
    chosen = {
        number: replace(panel, curves=curves)
        for number, panel in enumerate(study.panels, start=1)
        if (curves := [curve for curve in panel.curves if choice.shows(curve)])
    }
    if is_alone and choice.title is not None:
        chosen[1].title = ""
    panels = [_first_curves(panel) for panel in [*chosen.values()][:MAX_PANELS]]
    figure = _loss_against_lr(panels, styles)
    if len(panels) < len(chosen):
        figure.suptitle(f"The first {len(panels)} of {len(chosen):,} panels")
    yield "lr_sensitivity", figure
    lines = [
        SizeLine(points, *look)
        for points, look in zip(study.size_lines, line_looks(study, styles), strict=True)
        if choice.shows(*(curve for _, curve in points))
    ]
    if lines:
        yield "all_sizes", _all_sizes(lines, study.size_lrs, styles)
        yield "sensitivity_vs_size", _sensitivity_against_size(lines, study.size_lrs)
    elif any(c.sides and not c.all_diverged for panel in panels for c in panel.curves):
        yield "sensitivity_sides", _sides(panels, styles)
    found = transfer.transfers(study)
    looks = zip(found, transfer.looks(study, found), strict=True)
    if settings := [(setting, style) for setting, style in looks if choice.shows(*setting.curves)]:
        yield "lr_transfer", _lr_against_axes(settings)
    for number, panel in zip(chosen, panels[:MAX_ATTENTION_FIGURES], strict=False):
        # A row of runs.csv has a largest logit, but no logs to draw.
        runs = (run for curve in panel.curves for run in curve.runs)
        if any(run.folder and run.max_attn_logit is not None for run in runs):
            name = "attention" if is_alone else f"attention_{number}"
            yield name, _attention_over_training(panel, styles)


def _first_curves(panel: Panel) -> Panel:
    if len(panel.curves) <= MAX_CURVES:
        return panel
    title = f"{panel.title} (the first {MAX_CURVES} of {len(panel.curves):,} curves)".strip()
    return replace(panel, title=title, curves=panel.curves[:MAX_CURVES])


def _loss_against_lr(panels: list[Panel], styles: Styles) -> Figure:
    count = len(panels)
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = Figure((max(5.5, 4.2 * columns), 3.3 * rows), layout="constrained")
    marks: dict[str, Line2D] = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for curve in panel.curves:
            marks |= draw_curve(axes, curve, styles[curve], band=True)
        label_loss_against_lr(axes, panel.curves)
        axes.set_title(textwrap.fill(panel.title, 55, max_lines=3))
    add_legend(figure, [(c.title, styles[c]) for panel in panels for c in panel.curves], **marks)
    return figure


def _sides(panels: list[Panel], styles: Styles) -> Figure:
    """Draws a bar for each curve: its low side, pale, and then its high side."""
    bars = [(p, c, c.sides) for p in panels for c in p.curves if c.sides and not c.all_diverged]
    total, bars = len(bars), bars[:MAX_CURVES]
    names = [
        short(f"{panel.title}: {curve.title}" if len(panels) > 1 else curve.title)
        for panel, curve, _ in bars
    ]
    size = (4.8 + max(map(_inches, names)), 1.3 + 0.26 * len(bars) * max(map(_line_count, names)))
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot()
    low, high = ([sides[side].mean for *_, sides in bars] for side in (0, 1))
    rows, colours = range(len(bars)), [styles[curve].colour for _, curve, _ in bars]
    axes.barh(rows, low, 0.65, color=colours, alpha=PALE)
    ends = axes.barh(rows, high, 0.65, left=low, color=colours)
    axes.bar_label(ends, [f"{a + b:.3f}" for a, b in zip(low, high, strict=True)], padding=3)
    axes.set_yticks(rows, names)
    longest = max(map(sum, zip(low, high, strict=True))) or 1
    axes.set(xlabel=f"{PARTS[0]} (nats)", xlim=(0, 1.15 * longest), ylim=(len(bars) - 0.5, -0.5))
    axes.grid(False)
    axes.locator_params("x", nbins=6)
    title = panels[0].title if len(panels) == 1 else ""
    axes.set_title(f"The first {len(bars)} curves" if total > len(bars) else short(title))
    keys = [Patch(color="0.3", alpha=PALE), Patch(color="0.3")]
    figure.legend(keys, PARTS[1:], loc="outside lower center", ncols=2)
    return figure


def _attention_over_training(panel: Panel, styles: Styles) -> Figure:
    """Draws a column for each LR, from each curve's first seed."""
    lrs = sorted({lr for curve in panel.curves for lr in curve.lrs})
    lrs = lrs[:: -(-len(lrs) // MAX_ATTENTION_COLUMNS)]
    figure = Figure((max(5.5, 1 + 1.6 * len(lrs)), 6.4), layout="constrained")
    loss, logit, entropy = figure.subplots(3, len(lrs), sharex=True, sharey="row", squeeze=False)
    for column, lr in enumerate(lrs):
        for curve in panel.curves:
            run = next((run for run in curve.runs if run.lr == lr), None)
            if not (trace := run and read_trace(run)):
                continue
            look = {**line_look(styles[curve]), "marker": None}
            loss[column].plot(trace.loss_steps, trace.loss_mean, **look, linewidth=0.9)
            if len(trace.probe_steps):
                logit[column].plot(trace.probe_steps, trace.max_logit.max((1, 2)), **look)
                entropy[column].plot(trace.probe_steps, trace.entropy.min((1, 2)), **look)
        loss[column].set_title(f"LR {lr:g}")
        entropy[column].set_xlabel("step")
    # A loss that explodes leaves the plot, rather than flatten the others.
    starts = [run.init_loss for curve in panel.curves for run in curve.runs if run.init_loss]
    low, high = loss[0].get_ylim()
    top = min(high, 1.2 * max(starts, default=high))
    loss[0].set(ylabel="training loss\n(nats)", ylim=(max(low, 0), top) if low < top else None)
    logit[0].update_datalim([(0, 1), (0, 10)])  # a log axis needs some positive data
    logit[0].set(yscale="log", ylabel="largest attention logit\n(before any cap)")
    logit[0].yaxis.set(major_formatter=LARGE_NUMBER, minor_formatter=NullFormatter())
    entropy[0].set(ylabel="lowest head entropy\n(nats)", ylim=(-0.05, None))
    figure.align_ylabels()
    figure.suptitle(textwrap.fill(panel.title, int(12 * figure.get_figwidth()), max_lines=3))
    plain = [(c.title, styles[c]._replace(marker=("none", ""))) for c in panel.curves]
    add_legend(figure, plain)
    return figure


def _all_sizes(every_line: list[SizeLine], lrs: list[float] | None, styles: Styles) -> Figure:
    """Draws loss against LR for all sizes together, over sensitivity against size."""
    lines = [
        line._replace(style=Style("0.2", DASHES[index], MARKERS[index]))
        for index, line in enumerate(every_line[:MAX_SETTINGS_TOGETHER])
    ]
    every_size = sorted({size for line in lines for size, _ in line.points})
    sizes = every_size[:: -(-len(every_size) // MAX_SIZES_TOGETHER)]
    palette = matplotlib.colormaps["viridis_r"]
    colours = {
        s: to_hex(palette(0.15 + 0.85 * i / max(1, len(sizes) - 1))) for i, s in enumerate(sizes)
    }

    figure = Figure((7, 6.2), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=(5, 3))
    marks: dict[str, Line2D] = {}
    for points, _, style in lines:
        for size, curve in (point for point in points if point[0] in colours):
            marks |= draw_curve(
                top, curve, style._replace(colour=colours[size], top=styles[curve].top), band=False
            )
    label_loss_against_lr(top, [curve for line in lines for _, curve in line.points])
    keys = [Line2D([], [], color=colour, linewidth=4) for colour in colours.values()]
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    top.legend(keys, map(size_label, sizes), title="parameters", **beside)
    _draw_parts([bottom], lines, lrs)
    bottom.set(ylabel=f"{PARTS[0]} (nats)", ylim=(0, None))
    if len(lines) < len(every_line) or sizes != every_size:
        figure.suptitle(
            f"{len(lines)} of {len(every_line):,} settings, "
            f"at {len(sizes)} of {len(every_size):,} sizes"
        )
    add_legend(figure, [(line.name, line.style) for line in lines], **marks)
    return figure


def _sensitivity_against_size(lines: list[SizeLine], lrs: list[float] | None) -> Figure:
    """Draws the sensitivity and its two sides against size."""
    figure = Figure((10, 3.3), layout="constrained")
    if (count := len(lines)) > MAX_CURVES:
        figure.suptitle(f"The first {MAX_CURVES} of {count:,} settings")
    row = figure.subplots(1, len(PARTS), sharey=True)
    _draw_parts(row, lines[:MAX_CURVES], lrs)
    for axes, title in zip(row, PARTS, strict=True):
        axes.set_title(title)
    row[0].set(ylabel="nats", ylim=(0, None))
    add_legend(figure, [(line.name, line.style) for line in lines[:MAX_CURVES]])
    return figure


def _lr_against_axes(found: list[tuple[transfer.Transfer, Style]]) -> Figure:
    """Draws the best LR and the edge against each axis that varies. Hollow marks are bounds."""
    shown = found[:MAX_CURVES]
    names = [axis for axis in AXES if any(axis in setting.axes for setting, _ in shown)]
    figure = Figure((8.4, 0.3 + 3 * len(names)), layout="constrained")
    marks = {}
    for axis, row in zip(names, figure.subplots(len(names), 2, squeeze=False), strict=True):
        here = [(setting, style) for setting, style in shown if axis in setting.axes]
        values = sorted(value for setting, _ in here for value in setting.best.levels(axis))
        for quantity, axes in zip(transfer.QUANTITIES, row, strict=True):
            for setting, style in here:
                xs, lrs, bounds = zip(*setting.drawn(quantity, axis), strict=True)
                if len(setting.best.axes) == 1:
                    axes.plot(xs, lrs, color=style.colour, linestyle=style.dash[0])
                for x, lr, bound in zip(xs, lrs, bounds, strict=True):
                    look: dict[str, Any] = {"marker": style.marker[0], "linestyle": "none"}
                    if bound:
                        look |= {"marker": BOUND_MARKERS[bound], "fillstyle": "none", "ms": 8}
                        marks[bound] = Line2D([], [], color="0.3", **look)
                    axes.plot(x, lr, color=style.colour, **look)
            ticks = spaced([values[0], values[-1], *values])
            log_x(axes, ticks, [value_label(axis, tick) for tick in ticks])
            axes.set(xlabel=TITLES[axis], ylabel=quantity)
            axes.set_yscale("log")
            # A decade at least, so that an LR that stays put looks flat.
            low, high = axes.get_ylim()
            room = max(1.0, (10 * low / high) ** 0.5)
            axes.set_ylim(low / room, high * room)
            log_lr_axis(axes)
    title = [transfer.MOVED] if any(len(setting.best.axes) > 1 for setting, _ in shown) else []
    if len(shown) < len(found):
        title.append(f"The first {len(shown)} of {len(found):,} settings.")
    figure.suptitle(" ".join(title), fontsize=8)
    add_legend(figure, [(setting.title, style) for setting, style in shown], **marks)
    return figure


def spaced(values: Sequence[float]) -> list[float]:
    """Picks ticks for a log axis whose labels do not print over each other. Earlier values win."""
    ticks, gap = [values[0]], (max(values) / min(values)) ** 0.13
    for value in values:
        if all(max(value / tick, tick / value) > gap for tick in ticks):
            ticks.append(value)
    return sorted(ticks)


def log_lr_axis(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1, 3)))
    axes.yaxis.set(major_formatter=PLAIN_NUMBER, minor_formatter=NullFormatter())
    axes.tick_params(which="minor", length=0)


def _draw_parts(row: Sequence[Axes], lines: Sequence[SizeLine], lrs: list[float] | None) -> None:
    """Draws one of PARTS on each of the axes, measured on these LRs."""
    for line, _, style in lines:
        look = line_look(style)
        if len(dict(line)) < len(line):  # two shapes of one size lie on no line
            look["linestyle"] = "none"
        parts = zip(*(curve.parts_on(lrs) for _, curve in line), strict=True)
        for axes, part in zip(row, parts, strict=False):
            errors = [(e.high or e.mean) - e.mean for e in part]
            axes.errorbar([s for s, _ in line], [e.mean for e in part], errors, capsize=2, **look)
    sizes = sorted({size for line in lines for size, _ in line.points})
    ticks = spaced([sizes[0], sizes[-1], *sizes])
    for axes in row:
        log_x(axes, ticks, [size_label(round(size)) for size in ticks])
        axes.set_xlabel("parameters, without embedding and head")


def line_look(style: Style) -> dict[str, Any]:
    return {"color": style.colour, "linestyle": style.dash[0], "marker": style.marker[0]}


def short(name: str) -> str:
    """Wraps a name, and cuts a very long one. It keeps the end, which tells settings apart."""
    text = name if len(name) <= 110 else f"{name[:65]}...{name[-42:]}"
    return textwrap.fill(text, 64, break_on_hyphens=False)


def _line_count(text: str) -> int:
    return text.count("\n") + 1


def _inches(text: str) -> float:
    measure = TextToPath().get_text_width_height_descent
    return max(measure(line, FontProperties(), ismath=False)[0] for line in text.split("\n")) / 72


def add_legend(figure: Figure, looks: Iterable[tuple[str, Style]], **more: Line2D) -> None:
    """Adds a legend below the plots, in as few rows as fit, and makes room for it."""
    entries = {name: Line2D([], [], **line_look(style)) for name, style in looks}
    names = [*map(short, entries), *more]
    widths = [0.62 + _inches(name) for name in names]
    figure.set_figwidth(max(figure.get_figwidth(), *widths))
    # Matplotlib splits the entries among the columns as `array_split` does.
    columns = max(
        count
        for count in range(1, min(len(names), 8) + 1)
        if sum(map(max, np.array_split(widths, count))) <= figure.get_figwidth()
    )
    rows = max(map(sum, np.array_split([*map(_line_count, names)], columns)))
    figure.set_figheight(figure.get_figheight() + 0.2 * rows)
    handles = [*entries.values(), *more.values()]
    legend = figure.legend(handles, ["-"] * len(names), loc="outside lower center", ncols=columns)
    # Set afterward, because Matplotlib before 3.10 drops a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def log_x(axes: Axes, ticks: list[float], labels: list[str]) -> None:
    # Set here, because a panel whose runs are all still waiting has no data to set them.
    axes.set(xlim=(ticks[0] / 1.4, ticks[-1] * 1.4), xscale="log")
    every = -(-len(ticks) // 8)
    axes.set_xticks(ticks[::every], labels[::every], fontsize=8)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="x", which="minor", length=0)


def label_loss_against_lr(axes: Axes, curves: Sequence[Curve]) -> None:
    lrs = sorted({run.lr for curve in curves for run in curve.runs})
    log_x(axes, lrs, [f"{lr:.3g}" for lr in lrs])
    axes.set(xlabel="peak learning rate", ylabel=loss_label(curves))


def draw_curve(axes: Axes, curve: Curve, style: Style, band: bool) -> dict[str, Line2D]:
    """Draws loss against LR, marked where a seed failed.

    Returns the legend's entries for the marks.

    The `band` is the range over seeds.
    """
    points = drawn_points(curve, style)
    means = {lr: mean for lr, (_, mean, _) in points.items()}
    (line,) = axes.plot(list(means), list(means.values()), **line_look(style))
    if len(curve.lrs) > MAX_LRS_OF_A_GRID:  # a random search is a cloud
        line.set(linestyle="none", markersize=2, rasterized=True)
        return {}
    if band:
        low, high = ([end(each) for each in points.values()] for end in (min, max))
        axes.fill_between(list(points), low, high, color=style.colour, alpha=0.18, lw=0)
    entries = {}
    for marked in group(curve.worst_verdicts.items(), lambda point: point[1]):
        verdict, lrs = marked[0][1], [lr for lr, _ in marked]
        look = {"linestyle": "none", **UNSTABLE_MARKS[verdict]}
        axes.plot(lrs, [means[lr] for lr in lrs], color=style.colour, **look)
        entries[verdict] = Line2D([], [], color="0.3", **look)
    return entries
