"""One setting's final loss against LR, over its seeds."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from repro.analysis import measures
from repro.analysis.degradation import mark_degraded
from repro.analysis.measures import Estimate, UsableLR
from repro.analysis.runs import Run

Seed = int | str


@dataclass(eq=False)
class Curve:
    name: str
    labels: dict[str, Any]
    runs: list[Run]

    @cached_property
    def lrs(self) -> list[float]:
        return sorted({run.lr for run in self.runs})

    @cached_property
    def by_seed(self) -> dict[Seed, dict[float, float]]:
        """The capped losses of the finished runs."""
        table: dict[Seed, dict[float, float]] = {run.seed: {} for run in self.runs}
        for run in self.runs:
            if run.final_loss is not None and run.init_loss is not None:
                table[run.seed][run.lr] = measures.capped_loss(run.final_loss, run.init_loss)
        return table

    @cached_property
    def missing(self) -> list[tuple[float, Seed]]:
        return [(lr, s) for s, done in self.by_seed.items() for lr in self.lrs if lr not in done]

    @cached_property
    def whole_seeds(self) -> dict[Seed, list[float]]:
        """Only these count: a crashed or missing run is not a diverged one."""
        whole = {s: done for s, done in self.by_seed.items() if len(done) == len(self.lrs)}
        return {seed: [done[lr] for lr in self.lrs] for seed, done in whole.items()}

    @cached_property
    def points(self) -> dict[float, list[float]]:
        """The losses at each LR: of the whole seeds or, until there is one, of all."""
        seeds = [self.by_seed[seed] for seed in self.whole_seeds or self.by_seed]
        points = {lr: [done[lr] for done in seeds if lr in done] for lr in self.lrs}
        return {lr: losses for lr, losses in points.items() if losses}

    @cached_property
    def best_lr(self) -> float | None:
        return min(self.points, key=lambda lr: fmean(self.points[lr]), default=None)

    @cached_property
    def best_loss(self) -> Estimate | None:
        return None if self.best_lr is None else Estimate.of(self.points[self.best_lr])

    @property
    def best_on_edge(self) -> bool:
        return len(self.lrs) > 1 and self.best_lr in (self.lrs[0], self.lrs[-1])

    def sensitivities(self, lrs: list[float] | None = None) -> dict[Seed, float]:
        return {
            seed: measures.sensitivity([self.by_seed[seed][lr] for lr in lrs or self.lrs])
            for seed in self.whole_seeds
        }

    @cached_property
    def sensitivity(self) -> Estimate | None:
        if not self.whole_seeds or len(self.lrs) < 2:
            return None
        return Estimate.of(list(self.sensitivities().values()))

    def usable_lr(self, ceiling: float) -> UsableLR | None:
        if self.sensitivity is None:
            return None
        means = [fmean(losses) for losses in self.points.values()]
        return measures.largest_usable_lr(self.lrs, means, ceiling)

    def usable_lr_by_seed(self, ceiling: float) -> list[UsableLR | None]:
        return [measures.largest_usable_lr(self.lrs, s, ceiling) for s in self.whole_seeds.values()]

    def usable_lr_range(self, ceiling: float) -> tuple[float, float] | None:
        """The lowest and highest over seeds. A t interval would not hold for "at least" values."""
        each = self.usable_lr_by_seed(ceiling)
        lrs = [usable.lr for usable in each if usable]
        return (min(lrs), max(lrs)) if len(lrs) == len(each) > 1 else None

    @property
    def worst_verdicts(self) -> dict[float, str]:
        """The LRs at which any seed diverged or, failing that, degraded."""
        return {
            run.lr: name
            for name in ("degraded", "diverged")
            for run in self.runs
            if run.verdict and run.verdict.name == name and run.lr in self.points
        }

    def mark_degraded(self, margin: float) -> None:
        mark_degraded(self.runs, margin)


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
    lrs = [lr for lr in curve.lrs if lr in baseline.lrs]
    seeds = [seed for seed in curve.whole_seeds if seed in baseline.whole_seeds]
    if not seeds or not lrs:
        return None

    def best(of: Curve, seed: Seed) -> float:
        return of.by_seed[seed][min(lrs, key=lambda lr: fmean(of.points[lr]))]

    ours, theirs = curve.sensitivities(lrs), baseline.sensitivities(lrs)
    return Difference(
        curve, baseline, lrs, len(seeds),
        Estimate.of([ours[seed] - theirs[seed] for seed in seeds]),
        Estimate.of([best(curve, seed) - best(baseline, seed) for seed in seeds]),
    )  # fmt: skip
