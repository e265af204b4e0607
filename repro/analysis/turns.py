"""Finds a loss that turns upward for good, by too little to count as a jump."""

import math
from statistics import fmean, median
from typing import NamedTuple

# In blocks of points: a low, the time that a rise may take, and the stretch that stays up.
BLOCK_POINTS, LOW_BLOCKS, RISING_BLOCKS, HIGH_BLOCKS = 25, 2, 2, 8
MIN_TURN_NATS, MIN_TURN_SIGMAS = 0.1, 4.5
# The standard error of high minus low, in sigmas of one point. A median has sqrt(pi / 2) a mean's.
STANDARD_ERROR = math.sqrt(math.pi / 2 / BLOCK_POINTS * (1 / LOW_BLOCKS + 1 / HIGH_BLOCKS))


class Turn(NamedTuple):
    step: int
    low: float
    high: float


class TurnFinder:
    def __init__(self) -> None:
        self.first: Turn | None = None
        self._points: list[float] = []
        self._ends: list[int] = []
        self._medians: list[float] = []

    def add(self, step: int, loss: float, sigma: float) -> None:
        if self.first:
            return
        self._points.append(loss)
        if len(self._points) < BLOCK_POINTS:
            return
        self._medians.append(median(self._points))
        self._ends.append(step)
        self._points.clear()
        if (rises_at := len(self._medians) - HIGH_BLOCKS - RISING_BLOCKS) < LOW_BLOCKS:
            return
        low = fmean(self._medians[rises_at - LOW_BLOCKS : rises_at])
        high = fmean(self._medians[-HIGH_BLOCKS:])
        if high - low > max(MIN_TURN_NATS, MIN_TURN_SIGMAS * STANDARD_ERROR * sigma):
            self.first = Turn(self._ends[rises_at - 1], low, high)
