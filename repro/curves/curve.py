"""A curve of final loss against LR, and its summary numbers. docs/method.md defines them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

import numpy as np

from repro.analysis.degraded import capped_loss
from repro.analysis.margin import DEFAULT_MARGIN, has_learned
from repro.analysis.runs import Run
from repro.curves.noise import Noise, Runs
from repro.curves.valley import Valley
from repro.iterables import group
from repro.store.outcome import DEGRADED, DIVERGED

Seed = int | str


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% interval where there are at least two."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Gives Student's interval."""
        mean, count = fmean(values), len(values)
        if count < 2:
            return cls(mean)
        from scipy.special import stdtrit

        half = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
        return cls(mean, mean - half, mean + half)

    @classmethod
    def within(cls, mean: float, error: float | None) -> "Estimate":
        return cls(mean) if error is None else cls(mean, mean - error, mean + error)

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    def __format__(self, spec: str) -> str:
        spread = "" if self.high is None else f" ± {self.high - self.mean:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{spread}"


@dataclass(frozen=True)
class Edge:
    """The largest LR whose loss is within the margin of its curve's best, with its 95% interval."""

    lr: float
    at_least: bool
    """The curve never left the margin, so `lr` is just the top of the grid."""
    low: float
    high: float | None
    """None if the grid may not reach it."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.lr:.2g}"

    @property
    def interval(self) -> str:
        return f"{self.low:.2g} to {self.high:.2g}" if self.high else f"{self.low:.2g} or more"


def lr_sensitivity(capped_losses: Sequence[float]) -> float:
    best = min(capped_losses)
    return fmean(loss - best for loss in capped_losses)


def sensitivity_sides(capped_losses: Sequence[float]) -> tuple[float, float]:
    """Splits the sensitivity into its parts below and above the best LR. Losses go by LR."""
    best = min(capped_losses)
    at, excess = capped_losses.index(best), [loss - best for loss in capped_losses]
    return math.fsum(excess[:at]) / len(excess), math.fsum(excess[at:]) / len(excess)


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
    given_margin: float | None = None
    panel_noise: Noise | None = None
    """Set by `pool_noise`, before any interval is asked for."""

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
    def points(self) -> dict[float, list[float]]:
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
    def torch_versions(self) -> dict[Seed, set[str]]:
        by_seed = group(self.runs, lambda run: run.seed)
        return {runs[0].seed: {run.torch for run in runs if run.torch} for runs in by_seed}

    @cached_property
    def init_loss(self) -> float | None:
        return max((run.init_loss for run in self.runs if run.init_loss is not None), default=None)

    @cached_property
    def diverged_lrs(self) -> set[float]:
        """Returns the LRs at which any seed diverged."""
        return {run.lr for run in self.runs if _has_diverged(run)}

    @property
    def _is_diverged(self) -> np.ndarray:
        return np.array([lr in self.diverged_lrs for lr in self.points])

    @cached_property
    def sound(self) -> Runs | None:
        """Returns the runs that did not diverge. None if some seed did at every LR."""
        if self.diverged_lrs >= self.points.keys():
            return None
        runs = [run for run in self.runs if run.final_loss is not None and not _has_diverged(run)]
        runs.sort(key=lambda run: (str(run.seed), run.lr))
        position = {lr: at for at, lr in enumerate(self.points)}
        return Runs(
            np.array([position[run.lr] for run in runs]),
            # Versions of torch draw different weights from one seed.
            [(run.seed, *sorted(self.torch_versions[run.seed])) for run in runs],
            np.array([capped_loss(run.final_loss or 0.0, run.init_loss) for run in runs]),
            self._is_diverged,
            self.init_loss,
        )

    @property
    def margin(self) -> float:
        return self.given_margin or (self.sound.unit if self.sound else DEFAULT_MARGIN)

    @cached_property
    def noise(self) -> Noise:
        return self.panel_noise or Noise.pooled([self.sound] if self.sound else [])

    @cached_property
    def valley(self) -> Valley | None:
        if (sound := self.sound) is None:
            return None
        diverged = self._is_diverged
        valley = Valley(np.log([*self.points]), sound.means, sound.counts, diverged, self.margin)
        # One lucky seed must not make an LR usable at which most seeds fail.
        skews, is_high = sound.skews(), np.arange(len(diverged)) > valley.best
        return replace(valley, losses=sound.means + is_high * (skews - skews[valley.best]).clip(0))

    def draws(self) -> np.ndarray:
        """Returns mean curves that are as plausible as the measured one, as [draw, LR]."""
        assert self.sound and self.valley
        return np.asarray(self.valley.losses + self.noise.errors(self.sound))

    @cached_property
    def means(self) -> dict[float, float]:
        """Returns the loss at each LR, in which a diverged run counts at its cap."""
        sound = dict(zip(self.points, self.sound.means.tolist(), strict=True)) if self.sound else {}
        return {
            lr: fmean(losses) if lr in self.diverged_lrs else sound[lr]
            for lr, losses in self.points.items()
        }

    @cached_property
    def all_diverged(self) -> bool:
        finished = [run for run in self.runs if run.final_loss is not None]
        return bool(finished) and all(map(_has_diverged, finished))

    @cached_property
    def best_lr(self) -> float | None:
        """Returns the LR with the lowest mean loss, among those at which no seed diverged."""
        return [*self.points][self.valley.best] if self.valley else None

    @cached_property
    def best_loss(self) -> Estimate | None:
        if self.best_lr is None:
            return None
        seeds = len(self.points[self.best_lr])
        error = self.noise.of_loss / math.sqrt(seeds) if self.noise.level is None else None
        return Estimate.within(self.means[self.best_lr], error)

    @cached_property
    def has_learned(self) -> bool:
        unigram_loss = self.runs[0].facts.unigram_loss
        return bool(
            self.best_lr and has_learned(self.init_loss, self.means[self.best_lr], unigram_loss)
        )

    @property
    def best_on_edge(self) -> bool:
        return len(self.points) > 1 and self.best_lr in (min(self.points), max(self.points))

    @cached_property
    def is_ranked(self) -> bool:
        """Tells whether some seed has finished the whole grid, or a search has filled it in."""
        return bool(self.whole_seeds) or any(r.in_search and r.is_finished for r in self.runs)

    @property
    def is_swept(self) -> bool:
        return self.is_ranked and len(self.points) > 1

    @property
    def has_sensitivity(self) -> bool:
        """A NaN has no size without an initial loss, and a curve that never trained scores 0."""
        has_grid = bool(self.whole_seeds) and len(self.lrs) > 1 and not self.is_searched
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

    @cached_property
    def edge(self) -> Edge | None:
        if not (self.is_swept and self.has_learned and (valley := self.valley)):
            return None
        found, at_least = valley.edge
        draws = self.draws()
        # A lower floor between two LRs would lower the edge too.
        deeper = replace(valley, margin=max(0.0, valley.margin - valley.possible_gain()))
        low = np.quantile(deeper.edges(draws)[0], 0.025)
        high = np.quantile(valley.highest_edges(draws), 0.975, method="higher")
        return Edge(
            _lr(found),
            at_least,
            _lr(min(low, found)),
            None if at_least or high == math.inf else _lr(max(high, found)),
        )

    @property
    def edge_range(self) -> tuple[float, float] | None:
        """Returns the lowest and the highest of its own edge and those of its single seeds."""
        if not self.edge or len(self.whole_seeds) < 2:
            return None
        valleys = (own.valley for own in self.seed_curves.values())
        lrs = [self.edge.lr, *(_lr(valley.edge[0]) for valley in valleys if valley)]
        return min(lrs), max(lrs)

    @cached_property
    def usable_span(self) -> UsableSpan | None:
        """Measures how wide the valley is, which a shift of all LRs does not change."""
        if not (self.edge and (valley := self.valley)):
            return None
        bottom, at_least = valley.mirrored().edge
        decades = max(0.0, (math.log(self.edge.lr) + bottom) / math.log(10))
        return UsableSpan(decades, self.edge.at_least or at_least)

    @cached_property
    def seed_curves(self) -> dict[Seed, "Curve"]:
        """Returns a curve for each seed that finished every LR."""
        each = {runs[0].seed: runs for runs in group(self.runs, lambda run: run.seed)}
        return {seed: replace(self, runs=each[seed]) for seed in self.whole_seeds}

    @property
    def worst_verdicts(self) -> dict[float, str]:
        """Returns the LRs at which any seed diverged or, failing that, degraded."""
        return {
            run.lr: name
            for name in (DEGRADED, DIVERGED)
            for run in self.runs
            if run.has_verdict(name) and run.lr in self.points
        }


def _has_diverged(run: Run) -> bool:
    return run.has_verdict(DIVERGED) or not math.isfinite(run.final_loss or 0.0)


def _lr(log: float) -> float:
    """Rounds, so that an LR of the grid comes back from its log as it was."""
    return float(f"{math.exp(log):.12g}")


def pool_noise(curves: Sequence[Curve], stated: float | None = None) -> Noise:
    """Gives curves whose losses compete one noise. `stated` counts if no run was repeated."""
    noise = Noise.pooled([c.sound for c in curves if c.sound and c.has_learned], stated)
    for curve in curves:
        curve.panel_noise = noise
    return noise


def gap_error(curve: Curve, lr: float, other: Curve, other_lr: float) -> float:
    """Returns the 95% error of the gap between two curves of a panel, near their best LRs."""
    return curve.noise.of_gap * math.sqrt(
        1 / len(curve.points[lr]) + 1 / len(other.points[other_lr])
    )


def paired_seeds(curve: Curve, other: Curve) -> list[Seed]:
    """Returns the seeds that gave both curves the same initial weights.

    Versions of torch draw different weights from one seed.
    """
    ours, theirs = curve.torch_versions, other.torch_versions
    return [
        seed
        for seed in curve.whole_seeds
        if seed in other.whole_seeds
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
    seeds, lrs = paired_seeds(curve, baseline), sorted({*curve.lrs} & {*baseline.lrs})
    is_odd = (of.is_searched or math.inf in of.means.values() for of in (curve, baseline))
    if not seeds or not lrs or any(is_odd):
        return None

    def sensitivity(of: Curve, seed: Seed) -> float:
        return lr_sensitivity(of.losses(seed, lrs))

    def best_lr(of: Curve) -> float:
        return min(lrs, key=lambda lr: (lr in of.diverged_lrs, of.means[lr]))

    ours, theirs = best_lr(curve), best_lr(baseline)
    error = gap_error(curve, ours, baseline, theirs) if curve.noise.level is None else None
    return Difference(
        curve, baseline, lrs, len(seeds),
        Estimate.of([sensitivity(curve, seed) - sensitivity(baseline, seed) for seed in seeds]),
        Estimate.within(curve.means[ours] - baseline.means[theirs], error),
    )  # fmt: skip
