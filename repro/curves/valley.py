"""A mean curve of loss against LR, and where it leaves the margin. docs/method.md has the rules.

The functions take many curves at once, as [draw, LR], so that the estimate and its interval come
from the same rule. LRs are in logs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Valley:
    """What a curve's finished runs say at each LR, by rising LR."""

    logs: np.ndarray
    losses: np.ndarray
    """Of the runs that did not diverge. It is infinite where all did."""
    counts: np.ndarray
    """How many runs each mean has."""
    diverged: np.ndarray
    """Whether any seed diverged."""
    margin: float

    @cached_property
    def best(self) -> int:
        return int(self.best_in(self.losses[None])[0])

    def best_in(self, losses: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(self.diverged, np.inf, losses).argmin(axis=1))

    @cached_property
    def edge(self) -> tuple[float, bool]:
        """Returns what `edges` gives for the measured curve."""
        (log_lr,), (is_open,) = self.edges(self.losses[None])
        return float(log_lr), bool(is_open)

    def mirrored(self) -> "Valley":
        """Returns the curve from high LRs to low, whose edge is this one's lowest usable LR."""
        arrays = -self.logs[::-1], self.losses[::-1], self.counts[::-1], self.diverged[::-1]
        return Valley(*arrays, self.margin)

    def edges(self, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each curve first rises by the margin, and whether the grid ends before.

        A blow-up says nothing of the LRs below it, so the edge is then the last sound LR.
        """
        rises, above = self._rises(losses)
        fails = above & ((rises > self.margin) | self.diverged)
        is_open, last = ~fails.any(axis=1), len(self.logs) - 1
        right = np.where(is_open, last, fails.argmax(axis=1))
        left = np.where(is_open, last, right - 1)
        is_slope = ~(is_open | self.diverged[right])
        start = _at(rises, left)
        climb = np.where(is_slope, _at(rises, right) - start, np.inf)
        share = (self.margin - start) / climb
        return self.logs[left] + share * (self.logs[right] - self.logs[left]), is_open

    def highest_edges(self, losses: np.ndarray) -> np.ndarray:
        """Returns how high each edge could lie, given that nothing is known between two LRs.

        That is past the last usable LR, if the loss keeps its slope. It is infinite if the grid's
        highest LR is usable.
        """
        rises, above = self._rises(losses)
        usable = (rises <= self.margin) & ((above & self.diverged).cumsum(axis=1) == 0)
        last = len(self.logs) - 1
        left = last - usable[:, ::-1].argmax(axis=1)
        before, right = np.maximum(left - 1, 0), np.minimum(left + 1, last)
        start, gap = _at(rises, left), self.logs[right] - self.logs[left]
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = (start - _at(rises, before)) / (self.logs[left] - self.logs[before])
            slope = np.minimum(slope, (_at(rises, right) - start) / gap)
            further = np.where(slope > 0, (self.margin - start) / slope, np.inf)
        return np.where(left == last, np.inf, self.logs[left] + np.minimum(further, gap))

    def floors(self, losses: np.ndarray) -> np.ndarray:
        """Returns the low point of a parabola through each best loss and its neighbours.

        Beside a blow-up or an end of the grid, it is the best LR itself.
        """
        rises, best = self._rises(losses)[0], self.best_in(losses)
        left, right = np.maximum(best - 1, 0), np.minimum(best + 1, len(self.logs) - 1)
        below, above = self.logs[best] - self.logs[left], self.logs[right] - self.logs[best]
        with np.errstate(divide="ignore", invalid="ignore"):
            fall, rise = _at(rises, left) / below, _at(rises, right) / above
            offset = (fall * above - rise * below) / (2 * (fall + rise))
        is_smooth = np.isfinite(offset) & ~(self.diverged[left] | self.diverged[right])
        return np.asarray(self.logs[best] + np.where(is_smooth, offset, 0))

    def possible_gain(self, log_lr: float | None = None) -> float:
        """Returns how much lower the loss might be at LRs that were not tried, such as `log_lr`."""
        best, last, logs = self.best, len(self.logs) - 1, self.logs
        is_tried = log_lr is not None and bool(np.isclose(logs, log_lr).any())
        rises = np.where(self.diverged, np.inf, self.losses - self.losses[best])
        if best in (0, last):
            beside = 1 if best == 0 else best - 1
            if not last or rises[beside] == np.inf:
                return 0.0 if is_tried else np.inf
            # The loss may go on falling, for one more step or as far as that LR.
            steps = 1.0 if log_lr is None else (log_lr - logs[best]) / (logs[best] - logs[beside])
            return float(rises[beside] * max(1.0, steps))
        if is_tried:
            return 0.0
        left, right = np.minimum(rises[[best - 1, best + 1]], self.margin)
        if right == self.margin and log_lr is not None and logs[best] < log_lr < logs[best + 1]:
            # It may also go on falling right up to a cliff.
            return float(left * (log_lr - logs[best]) / (logs[best] - logs[best - 1]))
        return float((left - right) ** 2 / (8 * (left + right) or 1))  # the dip of a parabola

    def without_bad_luck(self, is_chancy: bool) -> "Valley":
        """Forgives the divergences that other seeds might not have had.

        One is certain if every seed had it. If runs diverge by chance, so must all at the LR below.
        """
        certain = self.counts == 0
        if is_chancy:
            certain = certain & np.append(False, certain[:-1])
        kept = certain | (self.counts > 0)
        arrays = self.logs[kept], self.losses[kept], self.counts[kept], certain[kept]
        return Valley(*arrays, self.margin)

    def _rises(self, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each loss minus its curve's best, and which LRs lie above the best."""
        best = self.best_in(losses)
        return losses - _at(losses, best)[:, None], np.arange(len(self.logs)) > best[:, None]


def _at(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.asarray(values[np.arange(len(values)), columns])
