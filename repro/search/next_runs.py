"""Chooses a setting's next runs from its curve so far. docs/search.md has the method."""

import math
from collections.abc import Sequence

from repro.curves.curve import Curve, Edge, Seed

# The usual grid, so that a sweep's runs can be reused. Far out, where there is none, it is coarser.
LADDER = (1e-7, 1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0, 100.0)
FIRST_LRS = (3e-3, 1e-2, 3e-2, 0.1)
# Two seeds say too little of the noise to show that a third is not needed.
FIRST_SEEDS = 3
# LRs are rounded to three digits, which can widen a ratio by this much.
SLACK = 1.01


def next_runs(curve: Curve, seeds: Sequence[int], tolerance: float) -> list[tuple[int, float]]:
    """Returns the seed and LR of each run of the next round. Empty at the end.

    The first seed tries every LR. The others repeat those on which the edge depends.
    """
    done = {(run.seed, run.lr) for run in curve.runs}

    def missing(chosen: Sequence[int], lrs: Sequence[float]) -> list[tuple[int, float]]:
        return [(seed, lr) for seed in chosen for lr in lrs if (seed, lr) not in done]

    if runs := missing(seeds[:1], [*curve.points, *_wider(curve, tolerance)]):
        return runs
    if (edge := curve.edge) is None or edge.at_least:
        return []
    if lrs := _near_the_best(curve, tolerance) + _across_the_edge(curve, edge, tolerance):
        return missing(seeds[:1], lrs)
    used: set[Seed] = {seed for seed, _ in done}
    count = max(FIRST_SEEDS, *(at + 1 for at, seed in enumerate(seeds) if seed in used))
    telling = _telling_lrs(curve, edge)
    if runs := missing(seeds[:count], telling):
        return runs
    return [] if error(edge) <= SLACK * tolerance else missing(seeds[: count + 1], telling)


def error(edge: Edge) -> float:
    """Returns the factor by which an edge may be off, either way."""
    return max(edge.lr / edge.low, (edge.high or math.inf) / edge.lr)


def _wider(curve: Curve, tolerance: float) -> list[float]:
    """Extends the range until it holds both sides of the valley."""
    if not (lrs := [*curve.points]):
        return list(FIRST_LRS)
    lower = [lr for lr in LADDER if lr < lrs[0] / tolerance][-1:]
    higher = [lr for lr in LADDER if lr > lrs[-1] * tolerance][:1]
    if not (curve.best_lr and (edge := curve.edge)):
        return lower if lrs[-1] in curve.diverged_lrs else lower + higher
    # A stall is flat, so only two LRs that train too slowly show that nothing lies below.
    ceiling = curve.means[curve.best_lr] + curve.margin
    is_slow = lrs[1] < curve.best_lr and all(
        curve.means[lr] > ceiling and lr not in curve.diverged_lrs for lr in lrs[:2]
    )
    return lower * (not is_slow) + higher * (edge.high is None)


def _near_the_best(curve: Curve, tolerance: float) -> list[float]:
    """Tries the valley's floor, since the edge is measured from there."""
    assert curve.valley
    floor = math.exp(curve.valley.floors(curve.valley.losses[None])[0])
    is_new = all(max(floor / lr, lr / floor) > tolerance for lr in curve.points)
    return [_rounded(floor)] * is_new


def _across_the_edge(curve: Curve, edge: Edge, tolerance: float) -> list[float]:
    """Cuts up the gap that holds the edge, while that widens the interval more than noise does."""
    low = max(lr for lr in curve.points if lr <= edge.lr)
    high = min(lr for lr in curve.points if lr > low)
    enough = max(tolerance, math.sqrt((edge.high or high) / edge.low))
    parts = min(3, math.ceil(math.log(high / low / SLACK) / math.log(enough)))
    return [_rounded(low * (high / low) ** (part / parts)) for part in range(1, parts)]


def _telling_lrs(curve: Curve, edge: Edge) -> list[float]:
    """Returns the best LR and its neighbours, and those that span the edge's interval."""
    assert curve.best_lr and curve.valley
    floor = [*curve.points][max(0, curve.valley.best - 1) : curve.valley.best + 2]
    first = max(lr for lr in curve.points if lr <= max(edge.low, curve.best_lr))
    last = min(lr for lr in curve.points if lr > edge.lr and lr >= (edge.high or edge.lr))
    return sorted({*floor, *(lr for lr in curve.points if first <= lr <= last)})


def _rounded(lr: float) -> float:
    return float(f"{lr:.3g}")
