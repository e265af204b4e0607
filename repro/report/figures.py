"""Figures for a paper, as PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from repro.analysis.study import Panel, Study
from repro.report.drawing import MAX_CURVES as MAX_CURVES
from repro.report.drawing import UNSTABLE_MARKS as UNSTABLE_MARKS
from repro.report.drawing import Styles as Styles
from repro.report.drawing import add_legend, draw_curve, label_loss_against_lr, line_look, short
from repro.report.ownership import FIGURE, FIGURE_DPI, replace_files
from repro.report.size_figures import all_sizes, sensitivity_against_size
from repro.report.style import PARTS, curve_styles
from repro.report.traces import read_trace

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
MAX_ATTENTION_FIGURES = 8
MAX_ATTENTION_COLUMNS = 8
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
        yield "all_sizes", all_sizes(study, styles)
        yield "sensitivity_vs_size", sensitivity_against_size(study, styles)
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
    add_legend(figure, [(c.name, styles[c]) for panel in panels for c in panel.curves], **marks)
    return figure


def _sides(panels: list[Panel], styles: Styles) -> Figure:
    """A bar for each curve: its low side, pale, and then its high side."""
    bars = [(p, c, c.sides) for p in panels for c in p.curves if c.sides and not c.all_diverged]
    total, bars = len(bars), bars[:MAX_CURVES]
    names = [
        short(f"{panel.title}: {curve.name}" if len(panels) > 1 else curve.name)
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
    axes.set_title(f"The first {len(bars)} curves" if total > len(bars) else short(title))
    keys = [Patch(color="0.3", alpha=PALE), Patch(color="0.3")]
    figure.legend(keys, PARTS[1:], loc="outside lower center", ncols=2)
    return figure


def _attention_over_training(panel: Panel, styles: Styles) -> Figure:
    """A column for each LR, from each curve's first seed."""
    lrs = sorted({lr for curve in panel.curves for lr in curve.lrs})
    lrs = lrs[:: -(-len(lrs) // MAX_ATTENTION_COLUMNS)]
    figure = Figure((max(5.5, 1 + 1.6 * len(lrs)), 6), layout="constrained")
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
    loss[0].set(ylabel="training loss (nats)", ylim=(max(low, 0), top) if low < top else None)
    logit[0].update_datalim([(0, 1), (0, 10)])  # a log axis needs some positive data
    logit[0].set(yscale="log", ylabel="max logit, before any cap")
    logit[0].yaxis.set(major_formatter=PLAIN_NUMBER, minor_formatter=NullFormatter())
    entropy[0].set(ylabel="lowest head entropy (nats)", ylim=(-0.05, None))
    figure.suptitle(panel.title, fontsize=9)
    add_legend(figure, [(curve.name, styles[curve]) for curve in panel.curves])
    return figure
