"""One look for each curve, shared by the figures and the page."""

import math
import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from repro.curves.curve import Curve
from repro.curves.keys import SIZE_KEYS
from repro.curves.study import Panel, Study, describe, joined_name
from repro.iterables import group

# From the colour-blind-safe schemes of Okabe and Ito, and of Paul Tol.
VARIANT_COLOURS = {
    "none": "#D55E00",
    "layernorm": "#0072B2",
    "rmsnorm": "#009E73",
    "l2": "#CC79A7",
    "softcap": "#E69F00",
    "rmsnorm_full": "#56B4E9",
    "layernorm_full": "#44AA99",
    "qk_clip": "#000000",
    "sigma_reparam": "#882255",
    "qkv_norm": "#332288",
    "layernorm_softcap": "#999933",
    "kappa": "#777777",
}
VARIANT_WORDS = {
    "none": "The baseline: attention with no norm on queries and keys.",
    "layernorm": "QK-norm: LayerNorm of each head's queries and keys.",
    "rmsnorm": "QK-norm: RMSNorm of each head's queries and keys.",
    "l2": "QK-norm: queries and keys of unit length, times a learned scale.",
    "softcap": "No norm. A tanh caps each attention logit.",
    "rmsnorm_full": "QK-norm: RMSNorm of queries and keys before their split into heads.",
    "layernorm_full": "QK-norm: LayerNorm of queries and keys before their split into heads.",
    "qk_clip": "No norm. After a step, a head whose logits passed a limit is scaled down.",
    "sigma_reparam": "Each matrix is divided by its spectral norm, times a learned scale.",
    "qkv_norm": "LayerNorm of queries, keys and values, in place of the norm before attention.",
    "layernorm_softcap": "LayerNorm of queries and keys, and a tanh cap on the logits.",
    "kappa": "An injected fault, not a cure: it forces large logits, to study them.",
}
# A uniform guess over the largest vocabularies in use.
UNTRAINED_LOSS = 13.0
# Titles for what Curve.parts_on returns.
PARTS = ("LR sensitivity", "low side: under-training", "high side: instability")
# Each as matplotlib's name and Plotly's.
DASHES = [("-", "solid"), ("--", "dash"), (":", "dot"), ("-.", "dashdot")]
MARKERS = [
    ("o", "circle"),
    ("s", "square"),
    ("^", "triangle-up"),
    ("D", "diamond"),
    ("v", "triangle-down"),
]


class Style(NamedTuple):
    colour: str
    dash: tuple[str, str]
    marker: tuple[str, str]
    top: float = math.inf
    """Where a loss that no initial one caps is drawn, if it is NaN or would flatten the plot."""


class FigureChoice(NamedTuple):
    """What the user asked of the figure files. It changes no number."""

    only: Collection[Curve] = ()
    """The curves to draw. If it is empty, all are drawn."""
    title: str | None = None

    def shows(self, *curves: Curve) -> bool:
        return not self.only or any(curve in self.only for curve in curves)


EVERY_CURVE = FigureChoice()


def drawn_points(curve: Curve, style: Style) -> dict[float, list[float]]:
    """Returns the lowest, the mean and the highest loss to draw at each LR."""
    return {
        lr: [min(loss, style.top) for loss in (min(each), curve.means[lr], max(each))]
        for lr, each in curve.points.items()
    }


def _top(panel: Panel) -> float:
    losses = [loss for curve in panel.curves for each in curve.points.values() for loss in each]
    starts = [run.init_loss or 0.0 for curve in panel.curves for run in curve.runs]
    best = min(losses, default=math.inf)
    limit = max(UNTRAINED_LOSS, 4 * best, *starts)
    worst = max((loss for loss in losses if loss <= limit and math.isfinite(loss)), default=None)
    return UNTRAINED_LOSS if worst is None else worst + max(panel.margin, (worst - best) / 4)


def curve_styles(study: Study) -> dict[Curve, Style]:
    """Gives each variant a colour, and each of its other settings a dash and a marker.

    A lone variant has colours to spare, so each of its settings gets one.
    """
    norms = {norm: at for at, norm in enumerate({c.labels["norm"]: None for c in study.curves})}
    colours = {norm: VARIANT_COLOURS.get(norm.casefold()) for norm in norms}
    palette = list(VARIANT_COLOURS.values())
    free = (colour for colour in palette if colour not in colours.values())
    names: dict[str, dict[str, int]] = {}
    styles = {}
    tops = {curve: top for p in study.panels for top in [_top(p)] for curve in p.curves}
    for curve in study.curves:
        norm = curve.labels["norm"]
        spare = palette[zlib.crc32(norm.encode()) % len(palette)]
        colour = colours[norm] = colours[norm] or next(free, spare)
        siblings = names.setdefault(norm, {})
        index = siblings.setdefault(curve.name, len(siblings))
        if index and len(norms) == 1:
            others = [each for each in palette if each != colour]
            colour = others[(index - 1) % len(others)]
        marker = MARKERS[(index + norms[norm]) % len(MARKERS)]
        styles[curve] = Style(colour, DASHES[index % len(DASHES)], marker, tops[curve])
    return styles


def line_looks(study: Study, styles: dict[Curve, Style]) -> list[tuple[str, Style]]:
    """Returns a name and a style for each of `size_lines`, which differ where the lines do."""
    # A setting's name can differ between panels, and the user may have labelled only one.
    lines = ([curve for _, curve in line] for line in study.size_lines)
    firsts, looks = [next((c for c in line if c.user_label), line[0]) for line in lines], {}
    for same in group(firsts, lambda curve: curve.name):
        keys = [key for key in same[0].labels if key not in SIZE_KEYS]
        keys = [key for key in keys if any(c.labels[key] != same[0].labels[key] for c in same)]
        for index, curve in enumerate(same):
            style = styles[curve]
            dash = DASHES[(DASHES.index(style.dash) + index) % len(DASHES)]
            name = joined_name(curve.title, (describe(key, curve.labels[key]) for key in keys))
            looks[curve] = name, style._replace(dash=dash)
    return [looks[curve] for curve in firsts]


def loss_label(curves: Iterable[Curve]) -> str:
    kinds = {run.facts.final_loss_is or "validation" for c in curves for run in c.runs}
    return f"final {' or '.join(sorted(kinds))} loss (nats)"
