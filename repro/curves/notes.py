"""Writes the notes that a reader needs before trusting a panel's numbers."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from repro.analysis.runs import Run
from repro.curves.curve import Curve
from repro.iterables import group
from repro.text import listed

HOW_TO_TIE = {
    "trainer": "repeat the sweep with an override such as 'optim.min_lr=${times_lr:0.1}', which "
    "reuses finished runs",
    "recorder": "give each Recorder an argument such as tied_to_lr={'min_lr': 'LR / 10'}",
}


def lr_list(lrs: Iterable[float]) -> str:
    return listed([f"{lr:g}" for lr in lrs])


def about_fallbacks(runs: Iterable[Run]) -> Iterator[str]:
    """Yields a note for each split stack or replaced kernel, which can change rounding."""
    each = (run.folder.result().provenance.get("fallbacks") or () for run in runs if run.folder)
    for text, count in Counter(text for texts in each for text in dict.fromkeys(texts)).items():
        yield f"In {count} run(s): {text}"


def about_panel(title: str, curves: Sequence[Curve], ranked: Sequence[Curve]) -> Iterator[str]:
    where = f" in {title}" if title else ""
    for curve in curves:
        yield from _about_curve(f"{curve.name}{where}", curve)
    if _may_hide_a_tie(curves):
        yield (
            f"Every curve{where} has one LR, because another setting changes along with it. If "
            f"that follows the LR, say so: {HOW_TO_TIE[curves[0].runs[0].origin]}."
        )
    shares = [
        f"{curve.name} ({low.mean / (low.mean + high.mean):.0%})"
        for curve in curves
        for low, high in filter(None, [curve.sides])
        if low.mean > high.mean
    ]
    if shares:
        yield (
            f"The low side dominates the sensitivity of {listed(shares)}{where}. That part comes "
            "from LRs below the best, so it measures under-training, not instability. Compare the "
            "high sides, or train for longer."
        )
    if pilots := [curve.name for curve in curves if curve.whole_seeds and curve not in ranked]:
        yield (
            f"Too few LRs to be ranked{where}: {listed(pilots)}. Train on the others' grid: "
            f"{lr_list(max(ranked, key=lambda curve: len(curve.lrs)).lrs)}."
        )
    if len({tuple(curve.lrs) for curve in ranked if curve.has_sensitivity}) > 1:
        yield (
            f"The LR grids differ{where}. Each sensitivity covers its own grid, so compare the "
            "usable decades, or the paired differences, which use the LRs that a pair shares."
        )
    versions = {version for curve in ranked for version in chain(*curve.torch_versions.values())}
    if len(versions) > 1:
        yield (
            f"The runs{where} were trained under torch {listed(sorted(versions))}, which can draw "
            "different weights from one seed. Only seeds of one version are paired."
        )


def _about_curve(name: str, curve: Curve) -> Iterator[str]:
    seeds = len(curve.by_seed)
    if seeds == len(curve.runs) > 2 and len(curve.lrs) > 2:
        yield (
            f"Each run of {name} has a seed of its own, so no seed has a whole curve. To read a "
            "table's rows as one curve, pass --seed-column ''."
        )
    elif curve.missing_count:
        counts = Counter(lr for done in curve.by_seed.values() for lr in done)
        whole = len(curve.whole_seeds)
        effect = f"rest on {whole} whole seed(s)" if whole else "wait for a whole seed"
        yield (
            f"{name} is incomplete: {curve.missing_count} run(s) at LR "
            f"{lr_list(lr for lr in curve.lrs if counts[lr] < seeds)} have no result. Its figures "
            f"{effect}."
        )
    if math.inf in curve.means.values() and not curve.all_diverged:
        yield (
            f"{name} has no sensitivity, because a NaN counts at the initial loss, which is "
            "unknown. Pass --init-loss."
        )
    if curve.all_diverged:
        yield f"Every finished run of {name} diverged, so no LR is usable. Try lower ones."
    if curve.best_on_edge and curve.whole_seeds:
        yield (
            f"The best LR of {name}, {curve.best_lr:g}, is on the edge of the grid. The true "
            "optimum may lie beyond it."
        )


def _may_hide_a_tie(curves: Sequence[Curve]) -> bool:
    by_norm = group(curves, lambda curve: curve.labels["norm"])
    are_points = all(len(c.lrs) == 1 and c.runs[0].origin in HOW_TO_TIE for c in curves)
    return are_points and any(len({curve.lrs[0] for curve in same}) > 1 for same in by_norm)
