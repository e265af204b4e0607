"""A curve of final loss against LR, and its summary numbers. docs/method.md defines them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from repro.analysis.runs import Run

Seed = int | str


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


def capped_loss(final_loss: float, init_loss: float) -> float:
    return min(final_loss, init_loss) if math.isfinite(final_loss) else init_loss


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


@dataclass(eq=False)
class Curve:
    """The runs of one setting, over its LRs and seeds."""

    name: str
    labels: dict[str, Any]
    runs: list[Run]
    shared_lrs: list[float] | None = None
    """The LRs that its whole panel has, if there are two or more. Its sensitivity covers these."""

    @property
    def size(self) -> int | None:
        size: int | None = self.runs[0].facts.get("size")
        return size

    @cached_property
    def lrs(self) -> list[float]:
        return sorted({run.lr for run in self.runs})

    @property
    def sensitivity_lrs(self) -> list[float]:
        return self.shared_lrs or self.lrs

    @cached_property
    def by_seed(self) -> dict[Seed, dict[float, float]]:
        """Returns the capped losses of the finished runs."""
        table: dict[Seed, dict[float, float]] = {run.seed: {} for run in self.runs}
        for run in self.runs:
            if run.final_loss is not None and run.init_loss is not None:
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
        """Returns the losses of the seeds that finished every LR. Only these seeds count."""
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
    def means(self) -> dict[float, float]:
        return {lr: fmean(losses) for lr, losses in self.points.items()}

    @cached_property
    def _diverged(self) -> dict[Seed, set[float]]:
        found: dict[Seed, set[float]] = {seed: set() for seed in self.by_seed}
        for run in self.runs:
            if run.verdict and run.verdict.name == "diverged":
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
        return bool(self.points) and self.best_lr is None

    def best_of(self, lrs: Iterable[float]) -> float | None:
        trained = (lr for lr in lrs if lr not in self._lost_lrs)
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
    def has_sensitivity(self) -> bool:
        return bool(self.whole_seeds) and len(self.lrs) > 1

    def losses(self, seed: Seed, lrs: Sequence[float] | None = None) -> list[float]:
        return [self.by_seed[seed][lr] for lr in lrs or self.sensitivity_lrs]

    def sensitivities(self, lrs: list[float] | None = None) -> dict[Seed, float]:
        return {seed: lr_sensitivity(self.losses(seed, lrs)) for seed in self.whole_seeds}

    def sensitivity_on(self, lrs: list[float] | None) -> Estimate | None:
        return Estimate.of([*self.sensitivities(lrs).values()]) if self.has_sensitivity else None

    @cached_property
    def sensitivity(self) -> Estimate | None:
        return self.sensitivity_on(self.sensitivity_lrs)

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
        return self.parts_on(self.sensitivity_lrs)[1:] if self.has_sensitivity else None

    def usable_lr(self, ceiling: float) -> UsableLR | None:
        if not self.has_sensitivity:
            return None
        means = list(self.means.values())
        return largest_usable_lr(self.lrs, means, ceiling, self.diverged_lrs)

    def usable_lr_by_seed(self, ceiling: float) -> list[UsableLR | None]:
        return [
            largest_usable_lr(self.lrs, losses, ceiling, self._diverged[seed])
            for seed, losses in self.whole_seeds.items()
        ]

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
            for name in ("degraded", "diverged")
            for run in self.runs
            if run.verdict and run.verdict.name == name and run.lr in self.points
        }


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
    seeds = [seed for seed in curve.whole_seeds if seed in baseline.whole_seeds]
    lrs = [lr for lr in curve.lrs if lr in baseline.points]
    if not seeds or not lrs:
        return None

    def sensitivity(of: Curve, seed: Seed) -> float:
        return lr_sensitivity(of.losses(seed, lrs))

    ours, theirs = (of.best_of(lrs) or lrs[0] for of in (curve, baseline))
    return Difference(
        curve, baseline, lrs, len(seeds),
        Estimate.of([sensitivity(curve, seed) - sensitivity(baseline, seed) for seed in seeds]),
        Estimate.of([curve.by_seed[seed][ours] - baseline.by_seed[seed][theirs] for seed in seeds]),
    )  # fmt: skip
