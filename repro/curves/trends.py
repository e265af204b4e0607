"""Follows a setting's best LR and its edge along size, tokens and batch, from final losses."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.curves.axes import TITLES, Place, levels, place, place_label
from repro.curves.curve import Curve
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


Locate = Callable[[Curve], Place]


def usable_point(curve: Curve, locate: Locate = place) -> Point:
    if not ((edge := curve.edge) and curve.valley):
        return Point(locate(curve), curve.lrs[0], "at most")
    error = _error(curve, curve.valley.edges(curve.draws())[0])
    return Point(locate(curve), edge.lr, "at least" if edge.at_least else "", error)


def best_point(curve: Curve, locate: Locate = place) -> Point:
    at, best, valley = locate(curve), curve.best_lr, curve.valley
    if not (best and valley):
        return Point(at, curve.lrs[0], "at most")
    if curve.best_on_edge:
        return Point(at, best, "at least" if valley.best else "at most")
    near = slice(valley.best - 1, valley.best + 2)
    # A blow-up says nothing about the shape of the valley, so the floor is anywhere in its cell.
    cell = float(np.ptp(valley.logs[near])) / 2 / math.sqrt(12) * valley.diverged[near].any()
    error = math.hypot(cell, _error(curve, valley.floors(curve.draws())))
    offset = valley.floors(valley.losses[None])[0] - math.log(best)
    return Point(at, best, error=error, offset=float(offset))


def _error(curve: Curve, draws: np.ndarray) -> float:
    """Leaves out an assumed noise, since the points' scatter about the fit shows the real one."""
    return 0.0 if curve.noise.is_assumed else float(draws.std())


@dataclass(frozen=True)
class Trend:
    """One LR of a setting, at each place where it was swept."""

    points: Sequence[Point]

    @classmethod
    def of_best(cls, curves: Iterable[Curve], locate: Locate = place) -> "Trend":
        return cls([best_point(curve, locate) for curve in curves])

    @classmethod
    def of_usable(cls, curves: Iterable[Curve], locate: Locate = place) -> "Trend":
        return cls([usable_point(curve, locate) for curve in curves])

    def levels(self, axis: str) -> list[float]:
        return levels(point.at[axis] for point in self.points if axis in point.at)

    @cached_property
    def axes(self) -> list[str]:
        """Returns the axes that vary."""
        return [axis for axis in TITLES if len(self.levels(axis)) > 1]

    @cached_property
    def obstacle(self) -> str:
        """Says why no law can be fitted. Empty if one can."""
        rank = Plane(self.points, self.axes).rank if self.axes else 0
        # A law that passes through all its points shows nothing of its own error.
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
