"""The one model of how a final loss varies over seeds. docs/method.md describes it.

A run's loss is its curve's mean at that LR, plus a shift that its seed gives the whole curve, plus
a scatter that grows above the best LR. A few seeds say little of one curve's noise, so a panel's
curves pool theirs.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from repro.analysis.margin import DEFAULT_MARGIN, default_margin

# The standard deviation at the best LR that stands in where no run was repeated. It is the high
# end of our published sweeps'.
ASSUMED_NOISE = 0.025
# These are in default margins above the best loss. The scatter doubles at the first, and grows no
# further than to the second. Past the third, a run says nothing of the noise in the valley.
DOUBLING, MAX_GROWTH, VALLEY = 1.5, 6.0, 2.5
# The valley's floor ends this many default margins above the best loss.
FLOOR_HEIGHT = 0.5
BELOW, FLOOR, ABOVE = ZONES = range(3)
# A zone needs this many degrees of freedom for a scatter of its own.
MIN_FREEDOM = 4
# How much larger than it seems a shift may be, with one degree of freedom.
SHIFT_DOUBT = 4
# The degrees of freedom of a variance that is taken as known.
KNOWN = 1000
DRAWS, MIN_DRAWS, MAX_DRAWN_LOSSES = 1000, 40, 2_000_000
# Of fitting the means and the shifts in turn.
ROUNDS = 30


@dataclass(frozen=True)
class Variance:
    """A sum of squares, and its degrees of freedom."""

    squares: float = 0.0
    freedom: float = 0.0

    def __add__(self, other: "Variance") -> "Variance":
        return Variance(self.squares + other.squares, self.freedom + other.freedom)

    @property
    def mean(self) -> float:
        return self.squares / self.freedom

    def deviations(self, stream: int = 0) -> np.ndarray:
        """Returns standard deviations that could have given these squares."""
        freedom = round(min(max(1, self.freedom), KNOWN), 1)
        return np.asarray(np.sqrt(self.mean / _chi_squares(freedom, stream)))


class Runs:
    """One curve's runs that did not diverge, split into means, shifts and scatter."""

    def __init__(
        self,
        at: np.ndarray,
        seeds: Sequence[Hashable],
        losses: np.ndarray,
        diverged: np.ndarray,
        init_loss: float | None,
    ) -> None:
        """`at` holds each run's position among the LRs. `diverged` marks where a seed did."""
        self.seeds = list(dict.fromkeys(seeds))
        self.at, self.losses = at, losses
        position = {seed: index for index, seed in enumerate(self.seeds)}
        self.seed_at = np.array([position[seed] for seed in seeds], dtype=int)
        self.counts = np.bincount(at, minlength=len(diverged))
        plain = np.where(self.counts, self._by_lr(losses), np.inf)
        best = np.where(diverged, np.inf, plain).argmin()
        self.unit = default_margin(init_loss, float(plain[best]))
        excess = (plain - plain[best]).clip(0) / self.unit
        is_high, on_floor = np.arange(len(plain)) >= best, excess <= FLOOR_HEIGHT
        self.zones = np.where(on_floor, FLOOR, np.where(is_high, ABOVE, BELOW))
        self.growth = np.where(is_high, 1 + np.minimum(excess, MAX_GROWTH) / DOUBLING, 1)
        self.weights = np.where((excess <= VALLEY) & (self.counts > 1), self.growth**-2.0, 0)
        # Off the floor, a seed's shift could not be told from its failure.
        self.has_shift = self._by_seed(on_floor[at] * self.weights[at]) > 0
        self.shifts = np.zeros(len(self.seeds))
        self.means = plain
        # A lucky seed must not make the LRs that it alone tried look better than the others.
        for _ in range(ROUNDS if self.has_shift.sum() > 1 else 0):
            pulls = self._by_seed(self.weights[at] * (losses - self.means[at]))
            shifts = pulls[self.has_shift] / self._by_seed(self.weights[at])[self.has_shift]
            self.shifts[self.has_shift] = shifts - shifts.mean()
            before = self.means
            self.means = plain - self._by_lr(self.shifts[self.seed_at]).round(12)
            if np.allclose(before, self.means, rtol=0, atol=1e-9):
                break

    def skews(self) -> np.ndarray:
        """Returns how far each LR's median loss lies above its mean."""
        ordered = self.losses[np.lexsort((self.losses, self.at))]
        starts = self.counts.cumsum() - self.counts
        middles = (np.take(ordered, starts + (self.counts - k) // 2, mode="clip") for k in (0, 1))
        return np.where(self.counts, sum(middles) / 2 - self._by_lr(self.losses), 0).round(12)

    def _by_lr(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self.at, values, len(self.counts))
        return np.asarray(sums / np.maximum(self.counts, 1))

    def _by_seed(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.seed_at, values, len(self.seeds))

    def scatter(self, zone: int) -> Variance:
        chosen = (self.zones == zone) & (self.weights > 0)
        rest = self.losses - self.means[self.at] - self.shifts[self.seed_at]
        squares = (self.weights * chosen)[self.at] @ rest**2
        # Each shift uses up one degree of freedom, which the LRs share by their weights.
        used = max(0, self.has_shift.sum() - 1) * self.weights[chosen].sum() / self.weight
        return Variance(squares, max(0.0, (self.counts[chosen] - 1).sum() - used))

    @property
    def weight(self) -> float:
        """Returns how many runs at the best LR a shift is worth."""
        return float(self.weights.sum()) or 1.0


@dataclass(frozen=True)
class Noise:
    """The variance of a panel's runs."""

    scatter: Sequence[Variance]
    """In each zone, before it grows with the loss."""
    loss: Variance
    """Of a run at the best LR, with its shift."""
    gap: Variance
    """The same, without the part of the shift that the panel's other curves share."""
    level: float | None = None
    """The standard deviation that is stated or assumed, if no run was repeated."""
    is_assumed: bool = False

    @classmethod
    def pooled(cls, curves: Sequence[Runs], stated: float | None = None) -> "Noise":
        if not (repeated := [curve for curve in curves if curve.has_shift.sum() > 1]):
            unit = max((curve.unit for curve in curves), default=DEFAULT_MARGIN)
            level = stated or ASSUMED_NOISE * unit / DEFAULT_MARGIN
            known = Variance(KNOWN * level**2, KNOWN)
            return cls([known for _ in ZONES], known, known, level, is_assumed=not stated)
        shift = own = sum((_spread(c.shifts[c.has_shift]) for c in repeated), Variance())
        if len(curves) > 1 and all(
            c.has_shift.all() and c.seeds == curves[0].seeds for c in curves
        ):
            shifts = np.array([curve.shifts for curve in curves])
            rest, (rows, seeds) = shifts - shifts.mean(axis=0), shifts.shape
            own = Variance(float((rest**2).sum()), (rows - 1) * (seeds - 1))
            shift = Variance(shift.squares / rows, seeds - 1)
        scatter = [sum((curve.scatter(zone) for curve in curves), Variance()) for zone in ZONES]
        if (everywhere := sum(scatter, Variance())).freedom < 0.5:
            return cls([own for _ in ZONES], shift, own)  # one LR cannot tell the two apart
        scatter = [zone if zone.freedom >= MIN_FREEDOM else everywhere for zone in scatter]
        # A measured shift holds this share of the scatter already.
        share = float(np.mean([1 / curve.weight for curve in repeated]))
        return cls(scatter, _sum(shift, scatter[FLOOR], share), _sum(own, scatter[FLOOR], share))

    def errors(self, runs: Runs) -> np.ndarray:
        """Draws the errors of a curve's means, as [draw, LR]. A shift moves no edge."""
        normals = _normals(len(runs.counts))
        deviations = np.stack([self.scatter[zone].deviations(zone) for zone in ZONES], axis=1)
        scale = runs.growth / np.sqrt(np.maximum(runs.counts, 1))
        return np.asarray(deviations[: len(normals), runs.zones] * scale * normals)

    @cached_property
    def of_loss(self) -> float:
        """Returns the 95% error of one run's loss at the best LR."""
        return _range_reached(self.loss, 2, 0.05) / math.sqrt(2)

    @cached_property
    def of_gap(self) -> float:
        return self.clear_gap(2, 0.05) / math.sqrt(2)

    def clear_gap(self, curves: int, risk: float) -> float:
        """Returns the gap between single runs that equal curves reach only with that risk."""
        return _range_reached(self.gap, curves, risk) if curves > 1 else 0.0


def _sum(shift: Variance, scatter: Variance, share: float) -> Variance:
    """Adds a shift and the rest of the scatter, with Satterthwaite's degrees of freedom."""
    parts = max(shift.mean, share * scatter.mean), max(0.0, 1 - share) * scatter.mean
    # A few shifts can be small by luck, which would make the sum seem well known.
    large = parts[0] * (1 + SHIFT_DOUBT / shift.freedom)
    doubt = large**2 / shift.freedom + parts[1] ** 2 / scatter.freedom
    freedom = (large + parts[1]) ** 2 / doubt if doubt else KNOWN
    return Variance(sum(parts) * freedom, freedom)


def _range_reached(variance: Variance, count: int, risk: float) -> float:
    deviations = np.sort(variance.deviations())[2::5, None]
    return float(np.quantile(deviations * _ranges(count), 1 - risk))


def _spread(values: np.ndarray) -> Variance:
    return Variance(float(((values - values.mean()) ** 2).sum()), len(values) - 1)


def _quantiles(count: int, stream: int) -> np.ndarray:
    """Returns evenly spaced probabilities in a fixed order, so that a report repeats exactly."""
    return (np.random.default_rng(stream).permutation(count) + 0.5) / count


@lru_cache(256)
def _ranges(count: int) -> np.ndarray:
    """Returns quantiles of the range of so many normal values, which Tukey's test rests on."""
    from scipy.special import ndtr

    lowest, widths = np.linspace(-8, 4, 121)[:, None], np.linspace(0, 12, 241)
    rest = (ndtr(lowest + widths) - ndtr(lowest)) ** (count - 1)
    within = (np.exp(-(lowest**2) / 2) * rest).sum(axis=0)
    return np.asarray(np.interp(_quantiles(200, 0), within / within[-1], widths))


@lru_cache(256)
def _chi_squares(freedom: float, stream: int) -> np.ndarray:
    from scipy.special import chdtri

    return np.asarray(chdtri(freedom, _quantiles(DRAWS, stream)) / freedom)


@lru_cache(32)
def _normals(lrs: int) -> np.ndarray:
    from scipy.special import ndtri

    count = min(DRAWS, max(MIN_DRAWS, MAX_DRAWN_LOSSES // lrs))
    evenly = np.tile(np.sort(_quantiles(count, 0))[:, None], lrs)
    return np.asarray(ndtri(np.random.default_rng(3).permuted(evenly, axis=0)))
