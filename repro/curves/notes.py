"""Writes the notes that a reader needs before trusting a panel's numbers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from repro.analysis.runs import Run
from repro.curves.curve import Curve
from repro.iterables import group
from repro.text import listed

Note = tuple[str, str]
"""A sentence with a {} in it, and what goes there."""

MAX_PLACES = 6
HOW_TO_TIE = {
    "trainer": "repeat the sweep with an override such as 'optim.min_lr=${times_lr:0.1}', which "
    "reuses finished runs",
    "command": "repeat the sweep with an override such as '+args.min_lr=${times_lr:0.1}'",
    "recorder": "give each Recorder an argument such as tied_to_lr={'min_lr': 'LR / 10'}",
}


def lr_list(lrs: Iterable[float]) -> str:
    return listed([f"{lr:g}" for lr in lrs])


def about_fallbacks(runs: Iterable[Run]) -> Iterator[str]:
    """Yields a note for each split stack or replaced kernel, which can change rounding."""
    each = (run.folder.result().provenance.get("fallbacks") or () for run in runs if run.folder)
    for text, count in Counter(text for texts in each for text in dict.fromkeys(texts)).items():
        yield f"In {count} run(s): {text}"


def about_comparisons(
    panels: Sequence[tuple[str, Sequence[Curve], Sequence[Curve]]],
) -> Iterator[str]:
    """Yields each note once, with all that it applies to.

    A panel comes as its title, its curves, and those of them that are ranked.
    """
    places: dict[str, list[str]] = defaultdict(list)
    for title, curves, ranked in panels:
        where = f" in {title}" if title and len(panels) > 1 else ""
        found = [*(note for c in curves for note in _about_curve(c)), *_about_panel(curves, ranked)]
        for same in group(found, lambda note: note[0]):
            places[same[0][0]].append(listed([subject for _, subject in same]) + where)
    for form, each in places.items():
        more = f"; and in {len(each) - MAX_PLACES:,} more tables" * (len(each) > MAX_PLACES)
        yield form.replace("{}", "; also ".join(each[:MAX_PLACES]) + more)


def _about_panel(curves: Sequence[Curve], ranked: Sequence[Curve]) -> Iterator[Note]:
    if _may_hide_a_tie(curves):
        form = (
            "Another setting changes along with the LR, which leaves one LR to {}. If that "
            f"setting follows the LR, say so: {HOW_TO_TIE[curves[0].runs[0].origin]}."
        )
        yield form, "every curve"
    for curve in curves:
        if curve.sides and (low := curve.sides[0].mean) > (high := curve.sides[1].mean):
            form = (
                "The low side dominates the sensitivity of {}. That part comes from LRs below the "
                "best, so it measures under-training, not instability. Compare the high sides, or "
                "train for longer."
            )
            yield form, f"{curve.title} ({low / (low + high):.0%})"
    if len({tuple(curve.lrs) for curve in ranked if curve.has_sensitivity}) > 1:
        form = (
            "The LR grids differ between {}. Each sensitivity covers its own grid, so compare the "
            "usable decades, or the paired differences, which use the LRs that a pair shares."
        )
        yield form, "the curves"
    versions = {version for curve in ranked for version in chain(*curve.torch_versions.values())}
    if len(versions) > 1:
        form = (
            "The runs were trained under {}. Two versions can draw different weights from one "
            "seed, so only seeds of one version are paired."
        )
        yield form, f"torch {listed(sorted(versions))}"


def _about_curve(curve: Curve) -> Iterator[Note]:
    seeds, name = len(curve.by_seed), curve.title
    if seeds == len(curve.runs) > 2 and len(curve.lrs) > 2:
        form = (
            "Each run of {} has a seed of its own, so no seed has a whole curve. To read a "
            "table's rows as one curve, pass --seed-column ''."
        )
        yield form, name
    elif curve.missing_count:
        counts = Counter(lr for done in curve.by_seed.values() for lr in done)
        lrs = lr_list(lr for lr in curve.lrs if counts[lr] < seeds)
        form = (
            "The runs are incomplete for {}. A curve's sensitivity uses only the seeds that "
            "finished every LR."
        )
        yield form, f"{name} ({curve.missing_count:,} without a result, at LR {lrs})"
    if math.inf in curve.means.values() and not curve.all_diverged:
        form = (
            "There is no sensitivity for {}, because a NaN counts as the initial loss, which is "
            "unknown. Pass --init-loss."
        )
        yield form, name
    if curve.all_diverged:
        yield "Every finished run of {} diverged, so no LR is usable. Try lower ones.", name
    elif curve.best_lr and not curve.has_learned:
        yield "No LR lowered the loss of {}, so none counts as usable.", name
    elif curve.best_on_edge and curve.whole_seeds:
        form = "The best LR is on the edge of the grid for {}. The true optimum may lie beyond it."
        yield form, f"{name} ({curve.best_lr:g})"


def _may_hide_a_tie(curves: Sequence[Curve]) -> bool:
    by_norm = group(curves, lambda curve: curve.labels["norm"])
    are_points = all(len(c.lrs) == 1 and c.runs[0].origin in HOW_TO_TIE for c in curves)
    return are_points and any(len({curve.lrs[0] for curve in same}) > 1 for same in by_norm)
