"""Figures for a paper, as PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from repro.analysis.curves import Curve
from repro.analysis.grouping import MAX_LRS_OF_A_GRID, group
from repro.analysis.study import Panel, Study, size_label
from repro.report.ownership import FIGURE, FIGURE_DPI, replace_files
from repro.report.style import PARTS, Style, curve_styles, line_looks
from repro.report.traces import read_trace

Styles = dict[Curve, Style]

SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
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
MAX_CURVES = 40
MAX_ATTENTION_FIGURES = 8
MAX_ATTENTION_COLUMNS = 8
UNSTABLE_MARKS: dict[str, dict[str, Any]] = {
    "diverged": {"marker": "x", "markersize": 10},
    "degraded": {"marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 0.7},
}
PALE = 0.35
PLAIN_NUMBER = FuncFormatter(lambda value, _: f"{value:g}")


def render_figures(study: Study) -> dict[str, bytes]:
    """By file name."""
    files = {}
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in _figures(study, curve_styles(study)):
            for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
                stream = io.BytesIO()
                figure.savefig(stream, format=kind, dpi=FIGURE_DPI, metadata=metadata)
                files[f"{name}.{kind}"] = stream.getvalue()
    return files


def write_figures(study: Study, folder: Path) -> None:
    replace_files(folder, render_figures(study), FIGURE)


def _figures(study: Study, styles: Styles) -> Iterator[tuple[str, Figure]]:
    panels = [_first_curves(panel) for panel in study.panels[:MAX_PANELS]]
    figure = _loss_against_lr(panels, styles)
    if len(panels) < len(study.panels):
        figure.suptitle(f"The first {len(panels)} of {len(study.panels):,} panels")
    yield "lr_sensitivity", figure
    if study.size_lines:
        yield "sensitivity_vs_size", _sensitivity_against_size(study, styles)
    elif any(c.sides and not c.all_diverged for panel in panels for c in panel.curves):
        yield "sensitivity_sides", _sides(panels, styles)
    for index, panel in enumerate(panels[:MAX_ATTENTION_FIGURES], start=1):
        if any(run.max_attn_logit is not None for curve in panel.curves for run in curve.runs):
            name = "attention" if len(study.panels) == 1 else f"attention_{index}"
            yield name, _attention_over_training(panel, styles)


def _first_curves(panel: Panel) -> Panel:
    if len(panel.curves) <= MAX_CURVES:
        return panel
    title = f"{panel.title} (the first {MAX_CURVES} of {len(panel.curves):,} curves)".strip()
    return replace(panel, title=title, curves=panel.curves[:MAX_CURVES])


def _line(style: Style) -> dict[str, Any]:
    return {"color": style.colour, "linestyle": style.dash[0], "marker": style.marker[0]}


def _short(name: str) -> str:
    return name if len(name) <= 70 else f"{name[:40]}...{name[-27:]}"


def _legend(figure: Figure, looks: Iterable[tuple[str, Style]], **more: Line2D) -> None:
    entries = {name: Line2D([], [], **_line(style)) for name, style in looks} | more
    names = [_short(name) for name in entries]
    inches = 0.6 + 0.08 * max(map(len, names))
    figure.set_figwidth(max(figure.get_figwidth(), inches))
    columns = max(1, int(figure.get_figwidth() / inches))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // columns))
    figure.legend(entries.values(), names, loc="outside lower center", ncols=columns)


def _log_x(axes: Axes, ticks: list[float], labels: list[str]) -> None:
    # Set here, because a panel whose runs are all still waiting has no data to set them.
    axes.set(xlim=(ticks[0] / 1.4, ticks[-1] * 1.4), xscale="log")
    every = -(-len(ticks) // 8)
    axes.set_xticks(ticks[::every], labels[::every], fontsize=8)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="x", which="minor", length=0)


def _loss_against_lr(panels: list[Panel], styles: Styles) -> Figure:
    count = len(panels)
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = Figure((max(5.5, 4.2 * columns), 3.3 * rows), layout="constrained")
    marks = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for curve in panel.curves:
            style, lrs, losses = styles[curve], list(curve.points), list(curve.points.values())
            (line,) = axes.plot(lrs, list(curve.means.values()), **_line(style))
            if len(lrs) > MAX_LRS_OF_A_GRID:  # a random search is a cloud
                line.set(linestyle="none", markersize=2, rasterized=True)
                continue
            low, high = [min(each) for each in losses], [max(each) for each in losses]
            axes.fill_between(lrs, low, high, color=style.colour, alpha=0.18, linewidth=0)
            for marked in group(curve.worst_verdicts.items(), lambda point: point[1]):
                verdict, lrs = marked[0][1], [lr for lr, _ in marked]
                look = {"linestyle": "none", **UNSTABLE_MARKS[verdict]}
                axes.plot(lrs, [curve.means[lr] for lr in lrs], color=style.colour, **look)
                marks[verdict] = Line2D([], [], color="0.3", **look)
        lrs = sorted({lr for curve in panel.curves for lr in curve.lrs})
        _log_x(axes, lrs, [f"{lr:.3g}" for lr in lrs])
        axes.set(xlabel="peak learning rate", ylabel="final validation loss (nats)")
        axes.set_title(textwrap.fill(panel.title, 55, max_lines=3))
    _legend(figure, [(c.name, styles[c]) for panel in panels for c in panel.curves], **marks)
    return figure


def _sensitivity_against_size(study: Study, styles: Styles) -> Figure:
    lines, lrs = study.size_lines, study.size_lrs
    figure = Figure((10, 3.3), layout="constrained")
    if len(lines) > MAX_CURVES:
        figure.suptitle(f"The first {MAX_CURVES} of {len(lines):,} settings")
    sizes = sorted({size for line in lines for size, _ in line})
    row = figure.subplots(1, len(PARTS), sharey=True)
    looks = line_looks(study, styles)[:MAX_CURVES]
    for line, (_, style) in zip(lines, looks, strict=False):
        look = _line(style)
        if len(dict(line)) < len(line):  # two shapes of one size lie on no line
            look["linestyle"] = "none"
        parts = zip(*(curve.parts_on(lrs) for _, curve in line), strict=True)
        for axes, part in zip(row, parts, strict=True):
            errors = [(e.high or e.mean) - e.mean for e in part]
            axes.errorbar([s for s, _ in line], [e.mean for e in part], errors, capsize=2, **look)
    for axes, title in zip(row, PARTS, strict=True):
        _log_x(axes, [*sizes], [size_label(size) for size in sizes])
        axes.set(xlabel="parameters, without embedding and head", title=title)
    row[0].set(ylabel="nats", ylim=(0, None))
    _legend(figure, looks)
    return figure


def _sides(panels: list[Panel], styles: Styles) -> Figure:
    """A bar for each curve: its low side, pale, and then its high side."""
    bars = [(p, c, c.sides) for p in panels for c in p.curves if c.sides and not c.all_diverged]
    total, bars = len(bars), bars[:MAX_CURVES]
    names = [
        _short(f"{panel.title}: {curve.name}" if len(panels) > 1 else curve.name)
        for panel, curve, _ in bars
    ]
    size = (4.8 + 0.07 * max(map(len, names)), 1.3 + 0.26 * len(bars))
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
    title = panels[0].title if len(panels) == 1 else ""
    axes.set_title(f"The first {len(bars)} curves" if total > len(bars) else _short(title))
    keys = [Patch(color="0.3", alpha=PALE), Patch(color="0.3")]
    figure.legend(keys, PARTS[1:], loc="outside lower center", ncols=2)
    return figure


def _attention_over_training(panel: Panel, styles: Styles) -> Figure:
    """A column for each LR, from each curve's first seed."""
    lrs = sorted({lr for curve in panel.curves for lr in curve.lrs})
    lrs = lrs[:: -(-len(lrs) // MAX_ATTENTION_COLUMNS)]
    figure = Figure((max(5.5, 1 + 1.6 * len(lrs)), 4.4), layout="constrained")
    top, bottom = figure.subplots(2, len(lrs), sharex=True, sharey="row", squeeze=False)
    for column, lr in enumerate(lrs):
        for curve in panel.curves:
            run = next((run for run in curve.runs if run.lr == lr), None)
            trace = run and read_trace(run)
            if trace and len(trace.probe_steps):
                look = {**_line(styles[curve]), "marker": None}
                top[column].plot(trace.probe_steps, trace.max_logit.max((1, 2)), **look)
                bottom[column].plot(trace.probe_steps, trace.entropy.min((1, 2)), **look)
        top[column].set_title(f"LR {lr:g}")
        bottom[column].set_xlabel("step")
    top[0].update_datalim([(0, 1), (0, 10)])  # a log axis needs some positive data
    top[0].set(yscale="log", ylabel="max logit, before any cap")
    top[0].yaxis.set(major_formatter=PLAIN_NUMBER, minor_formatter=NullFormatter())
    bottom[0].set(ylabel="lowest head entropy (nats)", ylim=(-0.05, None))
    figure.suptitle(panel.title, fontsize=9)
    _legend(figure, [(curve.name, styles[curve]) for curve in panel.curves])
    return figure
