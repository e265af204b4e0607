"""Follows a setting's best LR and its edge along size, tokens and batch, from final losses."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import stdev

from repro.curves.axes import AXES, levels, place, place_label
from repro.curves.curve import Curve, valley_floor
from repro.curves.power_law import Exponent, Plane, Point, PowerLaw
from repro.text import listed

# Fewer values of an axis show no bend and no scatter.
MIN_LEVELS = 3
# An LR transfers only if its exponent is known to be within this of 0: under 1.6x for each 10x.
# Without muP, an LR that goes as 1 / width has an exponent of -0.5 in size.
FLAT = 0.2
# And only if it strays from the fit by no more than this factor. Many points give a narrow exponent
# even where the LR rises with tokens at one batch size and falls at another.
MAX_SCATTER = 1.25


def usable_point(curve: Curve, margin: float) -> Point:
    """Measures the largest usable LR against the curve's own best loss, which falls with size."""
    usable = curve.usable_lr(curve.best_loss.mean + margin) if curve.best_loss else None
    if usable is None:
        return Point(place(curve), curve.lrs[0], "at most")
    return Point(place(curve), usable.lr, "at least" if usable.at_least else "")


def best_point(curve: Curve) -> Point:
    """Returns the low point of a parabola in log LR, through the best loss and its neighbours."""
    at, best = place(curve), curve.best_lr or curve.lrs[0]
    if best in (curve.lrs[0], curve.lrs[-1]):
        return Point(at, best, "at most" if best == curve.lrs[0] else "at least")
    index = curve.lrs.index(best)
    lrs = curve.lrs[index - 1 : index + 2]
    left, middle, right = (curve.means[lr] for lr in lrs)
    below, above = math.log(best / lrs[0]), math.log(lrs[2] / best)
    # A blow-up says nothing about the shape of the valley, so the best LR is anywhere in its cell.
    if curve.diverged_lrs & set(lrs) or not left > middle <= right:
        return Point(at, best, error=(below + above) / 2 / math.sqrt(12))
    return Point(at, valley_floor(lrs, (left, middle, right)))


def _with_seed_error(curve: Curve, measure: Callable[[Curve], Point]) -> Point:
    # A search's further seeds find only the edge.
    seeds = curve.whole_seeds if measure is best_point else curve.seed_curves
    logs = [math.log(measure(curve.seed_curves[seed]).lr) for seed in seeds]
    error = stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0.0
    point = measure(curve)
    return replace(point, error=math.hypot(point.error, error))


@dataclass(frozen=True)
class Trend:
    """One LR of a setting, at each place where it was swept."""

    points: Sequence[Point]

    @classmethod
    def of_best(cls, curves: Iterable[Curve]) -> "Trend":
        return cls([_with_seed_error(curve, best_point) for curve in curves])

    @classmethod
    def of_usable(cls, curves: Iterable[Curve], margin: float) -> "Trend":
        return cls([_with_seed_error(c, partial(usable_point, margin=margin)) for c in curves])

    def levels(self, axis: str) -> list[float]:
        return levels(point.at[axis] for point in self.points if axis in point.at)

    @cached_property
    def axes(self) -> list[str]:
        """Returns the axes that vary."""
        return [axis for axis in AXES if len(self.levels(axis)) > 1]

    @cached_property
    def obstacle(self) -> str:
        """Says why no law can be fitted. Empty if one can."""
        rank = Plane(self.points, self.axes).rank if self.axes else 0
        if not rank or len(self.points) < rank + 2:
            return (
                f"it needs whole LR curves at {max(rank, 1) + 2} values of "
                f"{' and '.join(self.axes) or 'an axis'}, and has them at "
                f"{len(self.points) if rank else min(len(self.points), 1)}."
            )
        values = [point for point in self.points if not point.bound]
        if not values or Plane(values, self.axes).rank < rank:
            bounds = [
                f"{p} at {place_label({axis: p.at[axis] for axis in self.axes})}"
                for p in self.points
                if p.bound
            ]
            return (
                f"the grid gives only bounds ({listed(bounds, 4)}), and too few values. Sweep LRs "
                "beyond those bounds."
            )
        return ""

    @cached_property
    def law(self) -> PowerLaw | None:
        return None if self.obstacle else PowerLaw(self.points, self.axes)

    def exponent(self, axis: str) -> Exponent | None:
        return self.law.exponent(axis) if self.law else None

    @property
    def scatter(self) -> float:
        """Returns the root mean square distance of the points from the law, as a factor."""
        return math.exp(self.law.residuals.std()) if self.law else math.inf

    def transfers(self, axis: str) -> bool | None:
        """Tells whether the LR stays put along an axis. None if the sweep cannot tell."""
        if (exponent := self.exponent(axis)) is None or len(self.levels(axis)) < MIN_LEVELS:
            return None
        if abs(exponent.value) > exponent.error:
            return False
        # A bound may hide any move beyond it.
        measured = levels(point.at[axis] for point in self.points if not point.bound)
        is_flat = abs(exponent.value) + exponent.error <= FLAT and len(measured) >= MIN_LEVELS
        return True if is_flat and self.scatter <= MAX_SCATTER else None

    @property
    def transfers_on_all_axes(self) -> bool | None:
        verdicts = {self.transfers(axis) for axis in self.axes}
        return False if False in verdicts else True if verdicts == {True} else None

    def transfer_words(self, axis: str) -> str:
        """Gives the verdict on the best LR along an axis, and its ground, as a sentence."""
        verdict, exponent = self.transfers(axis), self.exponent(axis)
        if verdict is not None:
            words = "transfers" if verdict else "does not transfer"
            return f"The best LR {words} across {axis}: its exponent is {exponent}."
        if self.obstacle:
            reason = self.obstacle
        elif exponent is None:
            reason = f"{' and '.join(self.axes)} vary together. Sweep one of them alone."
        elif len(self.levels(axis)) < MIN_LEVELS:
            reason = f"it needs {MIN_LEVELS} values of {axis}."
        elif self.scatter > MAX_SCATTER:
            reason = f"its exponent is {exponent}, but it strays {self.scatter:.1f}x from the fit."
        elif any(point.bound for point in self.points):
            reason = f"its exponent is {exponent}, and some lie at an end of the grid. Widen it."
        else:
            reason = f"its exponent is {exponent}. Add values further apart, or seeds."
        return f"Whether the best LR transfers across {axis} is unknown: {reason}"
