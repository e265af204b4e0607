"""Fits an LR as a power of size, tokens and batch. docs/forecast.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from repro.curves.axes import Place, levels

# In log LR. A few points can line up by luck, so their scatter is pooled with a usual one.
USUAL_SCATTER, USUAL_WEIGHT = 0.1, 3
# How far an exponent may move beyond the fitted runs, as a standard deviation. Past ten times
# beyond them, where no error was measured, it may move ever further.
BEND, MEASURED_REACH = 0.08, 10
# In the logs of the axes: a spread that is only rounding, and how far a place may lie off the
# line of a sweep whose axes rise together.
NO_SPREAD, OFF_THE_LINE = 0.03, 0.15
NORMAL_95 = 1.96
MAX_LOG = 700


@dataclass(frozen=True)
class Interval:
    """A median and a 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_logs(cls, draws: np.ndarray) -> "Interval":
        return cls(*np.exp(np.quantile(draws, [0.5, 0.025, 0.975]).clip(-700, 700)).tolist())

    def at_most(self, other: "Interval") -> "Interval":
        return Interval(
            min(self.value, other.value), min(self.low, other.low), min(self.high, other.high)
        )

    def __str__(self) -> str:
        return f"{self.value:.2g} (95% interval {self.low:.2g} to {self.high:.2g})"


@dataclass(frozen=True)
class Point:
    """An LR that was measured at one place, or a bound on it."""

    at: Place
    lr: float
    bound: Literal["", "at least", "at most"] = ""
    error: float = 0.0
    """The standard error of log LR."""
    offset: float = 0.0
    """A best LR is one of the grid. The fit moves it this far, in logs, to its valley's floor."""

    @property
    def log(self) -> float:
        return math.log(self.lr) + self.offset

    def __str__(self) -> str:
        return f"{self.bound} {self.lr:.2g}".strip()


@dataclass(frozen=True)
class Exponent:
    value: float
    error: float
    """Half the width of its 95% interval."""

    def __str__(self) -> str:
        return f"{round(self.value, 2) + 0:.2f} ± {self.error:.2f}"  # + 0 turns -0.0 into 0.0


class Plane:
    """Least squares of log LR on the logs of the axes, also where some axes rise together."""

    def __init__(self, points: Sequence[Point], axes: Sequence[str]) -> None:
        self.axes = axes
        self.x = np.array([self.logs(point.at) for point in points])
        self.y = np.array([point.log for point in points])
        self.middle = self.x.mean(axis=0)
        left, spreads, right = np.linalg.svd(self.x - self.middle, full_matrices=False)
        kept = spreads > NO_SPREAD
        self.rank, self._directions = int(kept.sum()), right[kept]
        self.slope_weights = (right[kept].T / spreads[kept]) @ left[:, kept].T
        """Each axis's weights w, for which its exponent is the sum of w x log LR."""
        self.slopes = self.slope_weights @ self.y

    def logs(self, at: Place) -> np.ndarray:
        return np.log([float(at[axis]) for axis in self.axes])

    def weights(self, at: Place) -> np.ndarray:
        """Returns the weights w for which the fitted log LR is the sum of w x log LR."""
        return np.asarray(1 / len(self.y) + (self.logs(at) - self.middle) @ self.slope_weights)

    def log_lr(self, at: Place) -> float:
        return float(self.y.mean() + (self.logs(at) - self.middle) @ self.slopes)

    def beyond(self, at: Place) -> np.ndarray:
        """Returns the step, in logs, from the nearest place that lies among the points."""
        from scipy.optimize import nnls

        # The heavy last row makes the points' shares add up to 1.
        offsets = self.x - self.logs(at)
        shares = nnls(
            np.vstack([offsets.T, np.full(len(offsets), 1e4)]), [0] * len(self.axes) + [1e4]
        )[0]
        return np.asarray(-shares @ offsets)

    def can_follow(self, step: np.ndarray) -> bool:
        """Tells whether the points say what a step in the logs of the axes does to the LR."""
        rest = step - step @ self._directions.T @ self._directions
        return bool(np.linalg.norm(rest) <= OFF_THE_LINE)


@dataclass(frozen=True)
class PowerLaw:
    """A plane through values and bounds, with its 95% intervals."""

    points: Sequence[Point]
    """Those that are no bounds must vary in every direction in which all do."""
    axes: Sequence[str] = ("size",)

    @cached_property
    def fitted(self) -> list[Point]:
        """Returns the values, and those bounds that the plane would break."""
        fitted = values = [p for p in self.points if not p.bound]
        for _ in self.points:
            plane = Plane(fitted, self.axes)
            broken = [
                p
                for p in self.points
                if p.bound and (plane.log_lr(p.at) < p.log) == (p.bound == "at least")
            ]
            if fitted == values + broken:
                break
            fitted = values + broken
        return fitted

    @cached_property
    def plane(self) -> Plane:
        return Plane(self.fitted, self.axes)

    def exponent(self, axis: str) -> Exponent | None:
        """None if the axis was not fitted, or only varied together with another."""
        step = np.array([float(name == axis) for name in self.axes])
        if axis not in self.axes or not self.plane.can_follow(step):
            return None
        error = np.linalg.norm(step @ self.plane.slope_weights * self._errors)
        return Exponent(float(step @ self.plane.slopes), float(error))

    def moved(self, point: Point, to: Place, but: str) -> float:
        """Returns a point's LR, moved along the plane to `to` on every axis `but` one."""
        there = {**to, but: point.at[but]}
        if not self.plane.can_follow(self.plane.logs(there) - self.plane.logs(point.at)):
            return point.lr
        return point.lr * math.exp(self.plane.log_lr(there) - self.plane.log_lr(point.at))

    def held_out(self, axis: str) -> list[tuple[Point, float, float]]:
        """Predicts each point from those lower on an axis.

        Returns the point, its error in log LR, and its distance from their middle in logs.
        """
        found = []
        starts, column = levels(p.at[axis] for p in self.fitted), self.axes.index(axis)
        for start, end in zip(starts[2:], [*starts[3:], math.inf], strict=False):
            plane = Plane([p for p in self.fitted if p.at[axis] < start], self.axes)
            for point in (p for p in self.fitted if start <= p.at[axis] < end):
                if plane.can_follow(step := plane.logs(point.at) - plane.middle):
                    found.append((point, plane.log_lr(point.at) - point.log, step[column]))
        return found

    @cached_property
    def _drifts(self) -> np.ndarray:
        """Estimates each axis's bend as sum(held-out error) / sum(held-out distance)."""
        return np.array(
            [
                sum(error for _, error, _ in each) / sum(far for *_, far in each) if each else 0.0
                for each in map(self.held_out, self.axes)
            ]
        )

    @cached_property
    def residuals(self) -> np.ndarray:
        return np.array([self.plane.log_lr(point.at) for point in self.fitted]) - self.plane.y

    @cached_property
    def _errors(self) -> np.ndarray:
        """Returns each fitted point's 95% error in log LR: the scatter, and its own."""
        from scipy.special import stdtrit

        squares = self.residuals @ self.residuals
        freedom = USUAL_WEIGHT + len(self.fitted) - self.plane.rank - 1
        variance = (USUAL_WEIGHT * USUAL_SCATTER**2 + squares) / freedom
        scatter = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        return np.hypot(scatter, [NORMAL_95 * p.error for p in self.fitted])

    def at(self, place: Place) -> Interval:
        """Returns the LR that a sweep at that place would find."""
        plane, x = self.plane, self.plane.logs(place)
        far = float(np.linalg.norm(plane.beyond(place)))
        half = math.hypot(
            *(plane.weights(place) * self._errors),
            math.sqrt(np.mean(self._errors**2)),
            NORMAL_95 * BEND * far * math.sqrt(max(1.0, far / math.log(MEASURED_REACH))),
            *(NORMAL_95 * self._drifts * (x - plane.middle)),
        )
        logs = plane.log_lr(place) + np.array([0, -half, half])
        return Interval(*np.exp(logs.clip(-MAX_LOG, MAX_LOG)).tolist())
