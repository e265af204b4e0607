"""A curve of final loss against LR, and its summary numbers. docs/method.md defines them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, geometric_mean, stdev
from typing import Any

from repro.analysis.degraded import capped_loss
from repro.analysis.runs import Run
from repro.iterables import group
from repro.store.outcome import DEGRADED, DIVERGED

Seed = int | str

# A curve with this few LRs is a pilot beside one that has twice as many.
FEW_LRS = 3
# So is one that covers half of another's decades. The excess allows for grids such as 1, 3, 10.
PILOT_SPAN = 0.55


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% t interval where there are at least two."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        mean, count = fmean(values), len(values)
        if count < 2:
            return cls(mean)
        from scipy.special import stdtrit

        half = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
        return cls(mean, mean - half, mean + half)

    @classmethod
    def unpaired(cls, first: Sequence[float], second: Sequence[float]) -> "Estimate":
        """Returns the difference of two means, with Welch's interval if each has two values."""
        mean = fmean(first) - fmean(second)
        if min(len(first), len(second)) < 2:
            return cls(mean)
        if not (stdev(first) or stdev(second)):
            return cls(mean, mean, mean)
        from scipy.special import stdtrit

        a, b = (stdev(values) ** 2 / len(values) for values in (first, second))
        freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(a + b)
        return cls(mean, mean - half, mean + half)

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    def __format__(self, spec: str) -> str:
        spread = "" if self.high is None else f" ± {self.high - self.mean:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{spread}"


@dataclass(frozen=True)
class UsableLR:
    """The largest LR whose loss stays under a ceiling."""

    lr: float
    at_least: bool
    """The curve never rose above the ceiling, so `lr` is just the top of the grid."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.lr:.2g}"


def lr_sensitivity(capped_losses: Sequence[float]) -> float:
    best = min(capped_losses)
    return fmean(loss - best for loss in capped_losses)


def sensitivity_sides(capped_losses: Sequence[float]) -> tuple[float, float]:
    """Splits the sensitivity into its parts below and above the best LR. Losses go by LR."""
    best = min(capped_losses)
    at, excess = capped_losses.index(best), [loss - best for loss in capped_losses]
    return math.fsum(excess[:at]) / len(excess), math.fsum(excess[at:]) / len(excess)


def largest_usable_lr(
    lrs: Sequence[float], losses: Sequence[float], ceiling: float, diverged: Collection[float] = ()
) -> UsableLR | None:
    """Finds where the curve first crosses `ceiling`, right of its optimum.

    None if it is never below.

    An LR in `diverged` is not usable, whatever its loss.
    """
    sound = (index for index, lr in enumerate(lrs) if lr not in diverged)
    best = min(sound, key=lambda index: losses[index], default=None)
    if best is None or losses[best] > ceiling:
        return None
    for left in range(best, len(lrs) - 1):
        if losses[left + 1] > ceiling:
            share = (ceiling - losses[left]) / (losses[left + 1] - losses[left])
            return UsableLR(lrs[left] * (lrs[left + 1] / lrs[left]) ** share, at_least=False)
        if lrs[left + 1] in diverged:
            return UsableLR(lrs[left], at_least=False)
    return UsableLR(lrs[-1], at_least=True)


def valley_floor(lrs: Sequence[float], losses: Sequence[float]) -> float:
    """Returns the low point of a parabola in log LR through three points, or the middle one."""
    if not (math.inf > losses[0] > losses[1] <= losses[2] < math.inf):
        return lrs[1]
    below, above = math.log(lrs[1] / lrs[0]), math.log(lrs[2] / lrs[1])
    fall, rise = (losses[0] - losses[1]) / below, (losses[2] - losses[1]) / above
    return lrs[1] * math.exp((fall * above - rise * below) / (2 * (fall + rise)))


@dataclass(frozen=True)
class UsableSpan:
    """log10 of the largest over the smallest LR whose loss is near the curve's own best."""

    decades: float
    at_least: bool
    """The range reaches an end of the grid."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.decades:.2f}"


@dataclass(eq=False)
class Curve:
    """The runs of one setting, over its LRs and seeds."""

    name: str
    labels: dict[str, Any]
    runs: list[Run]
    user_label: str = ""

    @property
    def title(self) -> str:
        """Returns what a reader sees. `name` stays the key in files that programs read."""
        return self.user_label or self.name

    @property
    def active_size(self) -> int | None:
        """Returns the parameters that one token uses, in a mixture of experts."""
        return self.runs[0].facts.active_size

    @property
    def size(self) -> int | None:
        return self.runs[0].facts.size

    @cached_property
    def is_searched(self) -> bool:
        """Tells whether a search chose all its LRs, so that it has no grid."""
        return all(run.in_search for run in self.runs)

    @cached_property
    def _grid_runs(self) -> list[Run]:
        """Leaves out a search's runs or, if there are no others, those of its further seeds."""
        if not self.is_searched:
            return [run for run in self.runs if not run.in_search]
        return max(group(self.runs, lambda run: run.seed), key=len)

    @cached_property
    def lrs(self) -> list[float]:
        return sorted({run.lr for run in self._grid_runs})

    @cached_property
    def all_points(self) -> dict[float, list[float]]:
        """Returns the losses of every finished run, by rising LR."""
        finished = sorted((r for r in self.runs if r.final_loss is not None), key=lambda r: r.lr)
        return {
            same[0].lr: [capped_loss(run.final_loss or 0.0, run.init_loss) for run in same]
            for same in group(finished, lambda run: run.lr)
        }

    @cached_property
    def by_seed(self) -> dict[Seed, dict[float, float]]:
        """Returns the capped losses of the grid's finished runs."""
        table: dict[Seed, dict[float, float]] = {run.seed: {} for run in self._grid_runs}
        for run in self._grid_runs:
            if run.final_loss is not None:
                table[run.seed][run.lr] = capped_loss(run.final_loss, run.init_loss)
        return table

    def gaps(self) -> Iterator[tuple[float, Seed]]:
        """Yields the LR and seed of each run without a result. A random search has very many."""
        return ((lr, s) for s, done in self.by_seed.items() for lr in self.lrs if lr not in done)

    @cached_property
    def missing_count(self) -> int:
        return sum(len(self.lrs) - len(done) for done in self.by_seed.values())

    @cached_property
    def whole_seeds(self) -> dict[Seed, list[float]]:
        """Returns the losses of the seeds that finished every LR. Only these are averaged."""
        whole = {s: done for s, done in self.by_seed.items() if len(done) == len(self.lrs)}
        return {seed: [done[lr] for lr in self.lrs] for seed, done in whole.items()}

    @cached_property
    def points(self) -> dict[float, list[float]]:
        """Returns the losses at each LR: of the whole seeds or, until there is one, of all."""
        points: dict[float, list[float]] = {lr: [] for lr in self.lrs}
        for seed in self.whole_seeds or self.by_seed:
            for lr, loss in self.by_seed[seed].items():
                points[lr].append(loss)
        return {lr: losses for lr, losses in points.items() if losses}

    @cached_property
    def torch_versions(self) -> dict[Seed, set[str]]:
        by_seed = group(self.runs, lambda run: run.seed)
        return {runs[0].seed: {run.torch for run in runs if run.torch} for runs in by_seed}

    @cached_property
    def means(self) -> dict[float, float]:
        return {lr: fmean(losses) for lr, losses in self.points.items()}

    @cached_property
    def _diverged(self) -> dict[Seed, set[float]]:
        found: dict[Seed, set[float]] = {run.seed: set() for run in self.runs}
        for run in self.runs:
            if run.has_verdict(DIVERGED):
                found[run.seed].add(run.lr)
        return found

    @cached_property
    def diverged_lrs(self) -> set[float]:
        """Returns the LRs at which any seed diverged."""
        return set().union(*self._diverged.values())

    @cached_property
    def _lost_lrs(self) -> set[float]:
        """Returns the LRs at which every seed that counts diverged."""
        seeds = self.whole_seeds or self.by_seed
        counts = Counter(lr for seed in seeds for lr in self._diverged[seed])
        return {lr for lr, losses in self.points.items() if counts[lr] >= len(losses)}

    @property
    def all_diverged(self) -> bool:
        return bool(self.points) and self._lost_lrs >= self.points.keys()

    def best_of(self, lrs: Iterable[float]) -> float | None:
        trained = (lr for lr in lrs if lr not in self._lost_lrs and math.isfinite(self.means[lr]))
        return min(trained, key=lambda lr: self.means[lr], default=None)

    @cached_property
    def best_lr(self) -> float | None:
        return self.best_of(self.points)

    @cached_property
    def best_loss(self) -> Estimate | None:
        return None if self.best_lr is None else Estimate.of(self.points[self.best_lr])

    @property
    def best_on_edge(self) -> bool:
        return len(self.lrs) > 1 and self.best_lr in (self.lrs[0], self.lrs[-1])

    @property
    def is_swept(self) -> bool:
        """Tells whether some seed has finished the whole grid, and that has several LRs."""
        return bool(self.whole_seeds) and len(self.lrs) > 1

    @property
    def has_sensitivity(self) -> bool:
        """A NaN has no size without an initial loss, and a curve that never trained scores 0."""
        has_grid = self.is_swept and not self.is_searched
        return has_grid and not self.all_diverged and math.inf not in self.means.values()

    def losses(self, seed: Seed, lrs: Sequence[float] | None = None) -> list[float]:
        return [self.by_seed[seed][lr] for lr in lrs or self.lrs]

    def sensitivities(self, lrs: list[float] | None = None) -> dict[Seed, float]:
        return {seed: lr_sensitivity(self.losses(seed, lrs)) for seed in self.whole_seeds}

    def sensitivity_on(self, lrs: list[float] | None) -> Estimate | None:
        return Estimate.of([*self.sensitivities(lrs).values()]) if self.has_sensitivity else None

    @cached_property
    def sensitivity(self) -> Estimate | None:
        return self.sensitivity_on(self.lrs)

    def parts_on(self, lrs: list[float] | None) -> tuple[Estimate, Estimate, Estimate]:
        """Returns the sensitivity, its low side and its high side.

        Each seed splits at its own best LR.
        """
        curves = [self.losses(seed, lrs) for seed in self.whole_seeds]
        each = [(lr_sensitivity(losses), *sensitivity_sides(losses)) for losses in curves]
        whole, low, high = map(Estimate.of, zip(*each, strict=True))
        return whole, low, high

    @cached_property
    def sides(self) -> tuple[Estimate, Estimate] | None:
        return self.parts_on(self.lrs)[1:] if self.has_sensitivity else None

    def usable_lr(self, ceiling: float) -> UsableLR | None:
        if not self.is_swept:
            return None
        if self.is_searched and len(self.seed_curves) > 1:
            return self._usable_lr_of_search(ceiling)
        return largest_usable_lr(
            [*self.all_points], self._edge_losses(ceiling), ceiling, self.diverged_lrs
        )

    def _usable_lr_of_search(self, ceiling: float) -> UsableLR | None:
        """Averages the seeds' own edges, as the search does, since each seed has its own LRs."""
        excess = ceiling - self.best_loss.mean if self.best_loss else -math.inf
        each = (
            c.usable_lr(c.best_loss.mean + excess) for c in self.seed_curves.values() if c.best_loss
        )
        edges = [edge for edge in each if edge]
        found = [edge.lr for edge in edges if not edge.at_least]
        return UsableLR(geometric_mean(found), False) if found else next(iter(edges), None)

    def usable_span(self, margin: float) -> UsableSpan | None:
        """Measures how wide the valley is, which a shift of all LRs does not change."""
        ceiling = self.best_loss.mean + margin if self.best_loss else -math.inf
        if (top := self.usable_lr(ceiling)) is None:
            return None
        # The low end is the high end of the mirrored curve.
        mirrored, failed = (
            [1 / lr for lr in reversed(self.all_points)],
            {1 / lr for lr in self.diverged_lrs},
        )
        bottom = largest_usable_lr(mirrored, self._edge_losses(ceiling)[::-1], ceiling, failed)
        if bottom is None:
            return None
        return UsableSpan(max(0.0, math.log10(top.lr * bottom.lr)), top.at_least or bottom.at_least)

    def _edge_losses(self, ceiling: float) -> list[float]:
        """Averages every finished run, since seeds that lack some LRs are often run near the edge.

        Where most runs degraded, a lucky one must not pull the mean under the ceiling.
        """
        failed = Counter(r.lr for r in self.runs if r.has_verdict(DEGRADED))
        return [
            max(losses)
            if failed[lr] > len(losses) / 2 and fmean(losses) <= ceiling
            else fmean(losses)
            for lr, losses in self.all_points.items()
        ]

    @cached_property
    def seed_curves(self) -> dict[Seed, "Curve"]:
        """Returns a curve for each seed that counts: the whole ones, or all those of a search."""
        each = {runs[0].seed: runs for runs in group(self.runs, lambda run: run.seed)}
        seeds = each if self.is_searched else self.whole_seeds
        return {seed: replace(self, runs=each[seed]) for seed in seeds}

    def usable_lr_by_seed(self, ceiling: float) -> list[UsableLR | None]:
        return [curve.usable_lr(ceiling) for curve in self.seed_curves.values()]

    def usable_lr_range(self, ceiling: float) -> tuple[float, float] | None:
        """Returns the lowest and highest over seeds.

        A t interval would not hold for "at least" values.
        """
        each = self.usable_lr_by_seed(ceiling)
        lrs = [usable.lr for usable in each if usable]
        return (min(lrs), max(lrs)) if len(lrs) == len(each) > 1 else None

    @property
    def worst_verdicts(self) -> dict[float, str]:
        """Returns the LRs at which any seed diverged or, failing that, degraded."""
        return {
            run.lr: name
            for name in (DEGRADED, DIVERGED)
            for run in self.runs
            if run.has_verdict(name) and run.lr in self.all_points
        }


def without_pilots(curves: Iterable[Curve]) -> list[Curve]:
    """Keeps the curves that can be ranked: those with a whole seed, on enough of the grid."""
    whole = [curve for curve in curves if curve.whole_seeds]
    extents = {
        (len(curve.lrs), math.log10(curve.lrs[-1] / curve.lrs[0]))
        for curve in whole
        if not curve.is_searched
    }

    def is_pilot(curve: Curve) -> bool:
        count, span = len(curve.lrs), math.log10(curve.lrs[-1] / curve.lrs[0])
        return any(
            count < FEW_LRS
            or (count == FEW_LRS and most >= 2 * count)
            or span < PILOT_SPAN * widest
            for most, widest in extents
            if most > count
        )

    return [curve for curve in whole if curve.is_searched or not is_pilot(curve)]


def paired_seeds(curve: Curve, other: Curve) -> list[Seed]:
    """Returns the seeds that gave both curves the same initial weights.

    Versions of torch draw different weights from one seed.
    """
    ours, theirs = curve.torch_versions, other.torch_versions
    return [
        seed
        for seed in curve.seed_curves
        if seed in other.seed_curves
        if ours[seed] == theirs[seed] or not (ours[seed] and theirs[seed])
    ]


def shared_lrs(curves: Iterable[Curve]) -> list[float] | None:
    """Returns the LRs of every curve that has a sensitivity.

    None if they are too few to give one.
    """
    grids = [set(curve.lrs) for curve in curves if curve.has_sensitivity]
    shared = sorted(set.intersection(*grids)) if grids else []
    return shared if len(shared) > 1 else None


@dataclass(frozen=True)
class Difference:
    """A curve minus its baseline, seed by seed, on the LRs that both have."""

    curve: Curve
    baseline: Curve
    lrs: list[float]
    seeds: int
    sensitivity: Estimate
    best_loss: Estimate


def paired_difference(curve: Curve, baseline: Curve) -> Difference | None:
    seeds, lrs = paired_seeds(curve, baseline), [lr for lr in curve.lrs if lr in baseline.points]
    is_odd = (of.is_searched or math.inf in of.means.values() for of in (curve, baseline))
    if not seeds or not lrs or any(is_odd):
        return None

    def sensitivity(of: Curve, seed: Seed) -> float:
        return lr_sensitivity(of.losses(seed, lrs))

    ours, theirs = (of.best_of(lrs) or lrs[0] for of in (curve, baseline))
    return Difference(
        curve, baseline, lrs, len(seeds),
        Estimate.of([sensitivity(curve, seed) - sensitivity(baseline, seed) for seed in seeds]),
        Estimate.of([curve.by_seed[seed][ours] - baseline.by_seed[seed][theirs] for seed in seeds]),
    )  # fmt: skip
