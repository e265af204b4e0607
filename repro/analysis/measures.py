"""The numbers that summarise a loss-against-LR curve. docs/method.md defines them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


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
    lr: float
    at_least: bool
    """The curve never rose above the ceiling, so `lr` is just the top of the grid."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.lr:.2g}"


def capped_loss(final_loss: float, init_loss: float) -> float:
    return min(final_loss, init_loss) if math.isfinite(final_loss) else init_loss


def sensitivity(capped_losses: Sequence[float]) -> float:
    best = min(capped_losses)
    return fmean(loss - best for loss in capped_losses)


def sides(capped_losses: Sequence[float]) -> tuple[float, float]:
    """The parts of the sensitivity from below and above the best LR. Losses are by rising LR."""
    best = min(capped_losses)
    at, excess = capped_losses.index(best), [loss - best for loss in capped_losses]
    return math.fsum(excess[:at]) / len(excess), math.fsum(excess[at:]) / len(excess)


def largest_usable_lr(
    lrs: Sequence[float], losses: Sequence[float], ceiling: float, diverged: Collection[float] = ()
) -> UsableLR | None:
    """Where the curve first crosses `ceiling`, right of its optimum. None if it is never below.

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
