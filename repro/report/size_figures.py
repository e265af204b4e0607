"""The figures that compare sizes."""

from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from repro.analysis.study import Study, size_label
from repro.report.drawing import (
    MAX_CURVES,
    Styles,
    add_legend,
    draw_curve,
    label_loss_against_lr,
    line_look,
    log_x,
)
from repro.report.style import DASHES, MARKERS, PARTS, Style, line_looks

# In one plot, colour is taken by the size, so each setting needs a dash of its own.
MAX_SETTINGS_TOGETHER = len(DASHES)
MAX_SIZES_TOGETHER = 12


def all_sizes(study: Study, styles: Styles) -> Figure:
    """Loss against LR for all sizes together, over sensitivity against size."""
    lines = study.size_lines[:MAX_SETTINGS_TOGETHER]
    every_size = sorted({size for line in lines for size, _ in line})
    sizes = every_size[:: -(-len(every_size) // MAX_SIZES_TOGETHER)]
    palette = matplotlib.colormaps["viridis_r"]
    colours = {
        s: to_hex(palette(0.15 + 0.85 * i / max(1, len(sizes) - 1))) for i, s in enumerate(sizes)
    }
    names = [name for name, _ in line_looks(study, styles)]
    looks = [(n, Style("0.2", DASHES[i], MARKERS[i])) for i, n in enumerate(names[: len(lines)])]

    figure = Figure((6.5, 6.2), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=(5, 3))
    marks: dict[str, Line2D] = {}
    for line, (_, style) in zip(lines, looks, strict=True):
        for size, curve in (point for point in line if point[0] in colours):
            marks |= draw_curve(top, curve, style._replace(colour=colours[size]), band=False)
    label_loss_against_lr(top, (curve for line in lines for _, curve in line))
    keys = [Line2D([], [], color=colour, linewidth=4) for colour in colours.values()]
    top.legend(keys, map(size_label, sizes), title="parameters", ncols=-(-len(sizes) // 6))
    _draw_parts([bottom], study, [style for _, style in looks])
    bottom.set(ylabel=f"{PARTS[0]} (nats)", ylim=(0, None))
    if len(lines) < len(names) or sizes != every_size:
        figure.suptitle(
            f"{len(lines)} of {len(names):,} settings, at {len(sizes)} of {len(every_size):,} sizes"
        )
    add_legend(figure, looks, **marks)
    return figure


def sensitivity_against_size(study: Study, styles: Styles) -> Figure:
    """The sensitivity, and its two sides."""
    figure = Figure((10, 3.3), layout="constrained")
    if (count := len(study.size_lines)) > MAX_CURVES:
        figure.suptitle(f"The first {MAX_CURVES} of {count:,} settings")
    row = figure.subplots(1, len(PARTS), sharey=True)
    looks = line_looks(study, styles)[:MAX_CURVES]
    _draw_parts(row, study, [style for _, style in looks])
    for axes, title in zip(row, PARTS, strict=True):
        axes.set_title(title)
    row[0].set(ylabel="nats", ylim=(0, None))
    add_legend(figure, looks)
    return figure


def _draw_parts(row: Sequence[Axes], study: Study, styles: Sequence[Style]) -> None:
    """The first of PARTS, one on each axes, for as many settings as there are styles."""
    lines, lrs = study.size_lines[: len(styles)], study.size_lrs
    for line, style in zip(lines, styles, strict=True):
        look = line_look(style)
        if len(dict(line)) < len(line):  # two shapes of one size lie on no line
            look["linestyle"] = "none"
        parts = zip(*(curve.parts_on(lrs) for _, curve in line), strict=True)
        for axes, part in zip(row, parts, strict=False):
            errors = [(e.high or e.mean) - e.mean for e in part]
            axes.errorbar([s for s, _ in line], [e.mean for e in part], errors, capsize=2, **look)
    sizes = sorted({size for line in lines for size, _ in line})
    for axes in row:
        log_x(axes, [*sizes], [size_label(size) for size in sizes])
        axes.set_xlabel("parameters, without embedding and head")
