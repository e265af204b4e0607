"""Chooses the next LRs of one setting and seed, from the losses so far."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from repro.curves.curve import UsableLR, largest_usable_lr, valley_floor

# The usual grid, so that a sweep's runs can be reused. Far out, where there is none, it is coarser.
LADDER = (1e-7, 1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0, 100.0)
FIRST_LRS = (3e-3, 1e-2, 3e-2, 0.1)
# LRs are rounded to three digits, which can widen a ratio by this much.
SLACK = 1.01


def rounded(lr: float) -> float:
    return float(f"{lr:.3g}")


@dataclass
class Losses:
    """What is known of one seed's curve."""

    margin: float
    by_lr: dict[float, float] = field(default_factory=dict)
    """Capped at the initial loss."""
    diverged: set[float] = field(default_factory=set)
    init_loss: float = math.inf

    @property
    def lrs(self) -> list[float]:
        return sorted(self.by_lr)

    @property
    def best_lr(self) -> float | None:
        """None until some run has gained more than the margin, since only then is there an edge."""
        sound = (lr for lr in self.lrs if lr not in self.diverged)
        best = min(sound, key=self.by_lr.__getitem__, default=None)
        return best if best and self.by_lr[best] + self.margin < self.init_loss else None

    @property
    def edge(self) -> UsableLR | None:
        if (best := self.best_lr) is None:
            return None
        losses = [self.by_lr[lr] for lr in self.lrs]
        return largest_usable_lr(self.lrs, losses, self.by_lr[best] + self.margin, self.diverged)

    @property
    def bracket(self) -> tuple[float, float] | None:
        """Returns the first LR above the best that is not usable, and the one before it."""
        if (best := self.best_lr) is None:
            return None
        ceiling = self.by_lr[best] + self.margin
        for low, high in pairwise(lr for lr in self.lrs if lr >= best):
            if high in self.diverged or self.by_lr[high] > ceiling:
                return low, high
        return None


def explore(known: Losses, tolerance: float) -> list[float]:
    """Returns the LRs that narrow the best LR and the edge. Empty once both are found."""
    lrs = known.lrs
    if not lrs:
        return list(FIRST_LRS)
    lower = [lr for lr in LADDER if lr < lrs[0] / tolerance][-1:]
    higher = [lr for lr in LADDER if lr > lrs[-1] * tolerance][:1]
    if (best := known.best_lr) is None:
        return lower if lrs[-1] in known.diverged else lower + higher
    wanted = lower if best == lrs[0] else []
    if bracket := known.bracket:
        wanted += _between(*bracket, tolerance) or _below(bracket[0], best, lrs, tolerance)
    else:
        wanted += higher
    if lrs[0] < best < lrs[-1]:
        wanted += _near_the_best(known, best, wanted, tolerance)
    return wanted


def _below(usable: float, best: float, lrs: list[float], tolerance: float) -> list[float]:
    """Checks just under the last usable LR, since one lucky run can put the edge far too high."""
    before = max((lr for lr in lrs if best <= lr < usable), default=usable)
    return [rounded(usable / tolerance**2)] if usable / before > SLACK * tolerance**3 else []


def _near_the_best(
    known: Losses, best: float, planned: list[float], tolerance: float
) -> list[float]:
    at = known.lrs.index(best)
    near = known.lrs[at - 1 : at + 2]
    # Valleys are lopsided, so a parabola through far neighbours misses the floor.
    side = min(near[::2], key=known.by_lr.__getitem__)
    is_far = max(side / best, best / side) > tolerance**4
    lr = math.sqrt(side * best) if is_far else valley_floor(near, [known.by_lr[x] for x in near])
    is_new = all(abs(math.log(lr / other)) > math.log(tolerance) for other in (*near, *planned))
    return [rounded(lr)] if is_new else []


def confirm(known: Losses, lead: Losses, tolerance: float) -> list[float]:
    """Returns the LRs that find a further seed's edge, starting from the first seed's.

    The seeds' spread then sets the interval, so a bracket twice as wide will do.
    """
    assert lead.best_lr and lead.edge
    guess, lrs = lead.edge.lr, known.lrs
    first = {lead.best_lr, rounded(guess / tolerance), rounded(guess * tolerance)}
    if missing := sorted(first - {*lrs}):
        return missing
    if known.best_lr is None:
        return explore(known, tolerance)
    if (bracket := known.bracket) is None:
        further = rounded(lrs[-1] * max(lrs[-1] / guess, tolerance) ** 2)
        return [min(further, LADDER[-1])] if lrs[-1] < LADDER[-1] else []
    low, high = bracket
    if high / low <= SLACK * tolerance**2:
        return []
    # The edge is likelier just under the first seed's than halfway down to the best LR.
    return [rounded(max(math.sqrt(low * high), high * min(high / guess, 1 / tolerance) ** 2))]


def _between(low: float, high: float, tolerance: float) -> list[float]:
    """Cuts a bracket in three, or in two if that is enough. Each round can wait in a queue."""
    parts = min(3, math.ceil(math.log(high / low / SLACK) / math.log(tolerance)))
    return [rounded(low * (high / low) ** (part / parts)) for part in range(1, parts)]
