"""Extends an LR to another size along a power law. docs/forecast.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

# In log LR. A few sizes can line up by luck, so their scatter is pooled with a usual one.
USUAL_SCATTER, USUAL_WEIGHT = 0.1, 3
# How far the exponent may move beyond the fitted sizes, as a standard deviation.
BEND = 0.08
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

    def __str__(self) -> str:
        return f"{self.value:.2g} (95% interval {self.low:.2g} to {self.high:.2g})"


@dataclass(frozen=True)
class Point:
    """An LR that was measured at one size, or a bound on it."""

    size: int
    lr: float
    bound: Literal["", "at least", "at most"] = ""
    seed_error: float = 0.0
    """The standard error of log LR over the seeds."""

    def __str__(self) -> str:
        return f"{self.bound} {self.lr:.2g}".strip()


def _logs(points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
    return np.log([float(p.size) for p in points]), np.log([p.lr for p in points])


def _slope_weights(points: Sequence[Point]) -> np.ndarray:
    """Returns the weights w for which the fitted exponent is the sum of w x log LR."""
    x = _logs(points)[0]
    return np.asarray((x - x.mean()) / ((x - x.mean()) ** 2).sum())


def _weights(points: Sequence[Point], size: float) -> np.ndarray:
    """Returns the weights w for which the fitted log LR at `size` is the sum of w x log LR."""
    return 1 / len(points) + _slope_weights(points) * (math.log(size) - _logs(points)[0].mean())


def _log_lr(points: Sequence[Point], size: float) -> float:
    return float(_weights(points, size) @ _logs(points)[1])


def _breaks(points: Sequence[Point], bound: Point) -> bool:
    return (_log_lr(points, bound.size) < math.log(bound.lr)) == (bound.bound == "at least")


@dataclass(frozen=True)
class PowerLaw:
    """A least-squares line through log LR against log size, with its 95% interval."""

    points: Sequence[Point]
    """At least two sizes must have a value that is no bound."""

    @cached_property
    def fitted(self) -> list[Point]:
        """Returns the values, and those bounds that the line would break."""
        fitted = values = [p for p in self.points if not p.bound]
        for _ in self.points:
            broken = [p for p in self.points if p.bound and _breaks(fitted, p)]
            if fitted == values + broken:
                break
            fitted = values + broken
        return fitted

    @property
    def exponent(self) -> float:
        return float(_slope_weights(self.fitted) @ _logs(self.fitted)[1])

    @cached_property
    def held_out(self) -> dict[Point, float]:
        """Returns what the smaller sizes alone predict for each point, over its real value."""
        return {
            point: math.exp(min(MAX_LOG, _log_lr(below, point.size) - math.log(point.lr)))
            for point in self.fitted
            for below in [self._below(point)]
            if len({p.size for p in below}) > 1
        }

    def _below(self, point: Point) -> list[Point]:
        return [p for p in self.fitted if p.size < point.size]

    @cached_property
    def _scatter(self) -> float:
        """Returns how far one size may lie from the line, at 95%."""
        from scipy.special import stdtrit

        # An error counts for less where the smaller sizes had to reach far.
        squares = [
            (_log_lr(below, p.size) - math.log(p.lr)) ** 2 / (1 + weights @ weights)
            for p in self.held_out
            for below in [self._below(p)]
            for weights in [_weights(below, p.size)]
        ]
        freedom = USUAL_WEIGHT + len(squares)
        variance = (USUAL_WEIGHT * USUAL_SCATTER**2 + sum(squares)) / freedom
        return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)

    @cached_property
    def _drift(self) -> float:
        """Estimates the bend as sum(held-out log error) / sum(log size - mean fitted log size)."""
        belows = {p: self._below(p) for p in self.held_out}
        errors = [_log_lr(below, p.size) - math.log(p.lr) for p, below in belows.items()]
        reaches = [math.log(p.size) - _logs(below)[0].mean() for p, below in belows.items()]
        return sum(errors) / sum(reaches) if errors else 0.0

    @cached_property
    def _errors(self) -> np.ndarray:
        """Returns each fitted point's 95% error, in log LR."""
        return np.hypot(self._scatter, [NORMAL_95 * p.seed_error for p in self.fitted])

    @property
    def exponent_error(self) -> float:
        """Returns half the width of the exponent's 95% interval."""
        return float(np.linalg.norm(_slope_weights(self.fitted) * self._errors))

    def at(self, size: float) -> Interval:
        """Returns the LR that a sweep at `size` would find."""
        x = _logs(self.fitted)[0]
        reach = max(0.0, math.log(size) - x.max(), x.min() - math.log(size))
        half = math.hypot(
            *(_weights(self.fitted, size) * self._errors),
            math.sqrt(fmean(self._errors**2)),
            NORMAL_95 * BEND * reach,
            NORMAL_95 * self._drift * (math.log(size) - x.mean()),
        )
        logs = _log_lr(self.fitted, size) + np.array([0, -half, half])
        return Interval(*np.exp(logs.clip(-MAX_LOG, MAX_LOG)).tolist())
