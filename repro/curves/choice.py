"""Finds the curves of a panel that its runs do not rule out. See docs/method.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.curves.curve import Curve
from repro.curves.study import Panel

# The chance that each test rules out any of a panel's equal curves.
LOSS_RISK, WIDTH_RISK = 0.03, 0.01
ROUNDING = 1e-9
# The ends of a usable range.
HIGH, LOW = False, True
# A lower LR is advised if the best lies within this factor of the edge, and the lower one costs
# less than this share of the margin.
NEAR_THE_EDGE, SMALL_COST = 2.0, 0.1


class Option:
    """A curve that has learned, with the numbers by which it is compared."""

    def __init__(self, curve: Curve, is_chancy: bool) -> None:
        assert curve.valley and curve.best_lr
        self.curve, self.valley, self.best_lr = curve, curve.valley, curve.best_lr
        self.loss, self.seeds = curve.means[self.best_lr], len(curve.points[self.best_lr])
        self.lucky = self.valley.without_bad_luck(is_chancy)
        self.decades = curve.usable_span.decades if curve.usable_span else 0.0

    @cached_property
    def lr(self) -> float:
        """Returns the LR to use. In a flat valley the best one can lie right at the cliff."""
        curve, edge = self.curve, self.curve.edge
        lower = max((lr for lr in curve.points if lr < self.best_lr), default=None)
        if not (lower and edge) or edge.at_least or edge.lr >= NEAR_THE_EDGE * self.best_lr:
            return self.best_lr
        is_cheap = curve.means[lower] - self.loss < SMALL_COST * curve.margin
        return lower if is_cheap and lower not in curve.diverged_lrs else self.best_lr

    def error(self, sides: Sequence[bool]) -> float:
        """Returns the 95% error of the usable range's ends together, in log LR."""
        draws = self.curve.draws()
        ends = (
            self.valley.mirrored().edges(draws[:, ::-1]) if is_low else self.valley.edges(draws)
            for is_low in sides
        )
        return float(np.ptp(np.quantile(sum(end for end, _ in ends), [0.025, 0.975]))) / 2

    def trails(self, rival: "Option", clear_gap: float, gain: float = 0.0) -> bool:
        """Tells whether its loss is clearly higher, even if that were lower by `gain`."""
        noisy = clear_gap * math.sqrt((1 / self.seeds + 1 / rival.seeds) / 2)
        return self.loss - gain - rival.loss > noisy + ROUNDING

    def falls_short(self, rival: "Option", clear_gap: float, sides: Sequence[bool]) -> bool:
        """Tells whether its usable range clearly reaches less far, summed over those sides."""
        if not (self.curve.edge and rival.curve.edge):
            return False
        gap = sum(theirs - own for own, theirs in (self._ends(rival, side) for side in sides))
        # As many 95% errors as a clear gap in loss has.
        factor = max(1.0, clear_gap / math.sqrt(2) / (self.curve.noise.of_gap + ROUNDING))
        return bool(gap > factor * math.hypot(self.error(sides), rival.error(sides)) + ROUNDING)

    def possible_gain(self, rival: "Option") -> float:
        luck = self.loss - self.lucky.losses[self.lucky.best]
        return float(luck) + self.lucky.possible_gain(math.log(rival.best_lr))

    def _ends(self, rival: "Option", is_mirrored: bool) -> tuple[float, float]:
        """Returns this curve's and a rival's end of the usable range, with the doubt in its favour.

        On one grid, both curves are interpolated alike. Otherwise, and beside a blow-up, this
        one's end lies as far out as it could.
        """
        own, other = (v.mirrored() if is_mirrored else v for v in (self.lucky, rival.valley))
        (end, is_open), (theirs, _) = own.edge, other.edge
        if is_open:
            # Grids mostly start inside the valley, and the LRs below it are never dangerous.
            return max(end, theirs) if is_mirrored else math.inf, theirs
        if not np.array_equal(own.logs, other.logs) or own.diverged[own.logs > end][:1].any():
            end = own.highest_edges(own.losses[None])[0]
        return end, theirs


@dataclass(frozen=True)
class Choice:
    """A panel's curves, by what its runs say of them."""

    leaders: list[Option]
    """Those that nothing rules out, by rising loss. The runs decide if there is only one."""
    unsettled: list[Option]
    """Those of the leaders that trail, but might not at LRs that they did not try."""
    narrow: list[Option]
    """Within the noise of the lowest loss, but with a clearly narrower usable range."""
    worse: list[Option]
    """With a clearly higher loss."""
    failed: list[Curve]
    """Those that never learned, or of which a seed diverged at every LR."""
    clear_gap: float
    """The smallest gap in loss between two single runs that counts."""

    @property
    def winner(self) -> Option | None:
        return self.leaders[0] if len(self.leaders) == 1 else None

    @property
    def tied(self) -> list[Option]:
        return [option for option in self.leaders if option not in self.unsettled]


def widest_of(options: Sequence[Option]) -> Option:
    """Returns the one with the widest usable range. Rounding must not break a tie."""
    return max(options, key=lambda option: round(option.decades, 9))


def options_of(curves: Sequence[Curve]) -> list[Option]:
    """Takes curves that have learned, and that share their noise."""
    valleys = [curve.valley for curve in curves if curve.valley]
    is_chancy = any((valley.diverged & (valley.counts > 0)).any() for valley in valleys)
    return [Option(curve, is_chancy) for curve in curves]


def choose(panel: Panel) -> Choice | None:
    """Rules out a clearly higher loss, and then a narrower range. None if nothing learned."""
    if not (options := options_of([curve for curve in panel.ranked if curve.has_learned])):
        return None
    options.sort(key=lambda option: (round(option.loss, 9), option.curve.name))
    lowest, noise = options[0], options[0].curve.noise
    clear, rare = (noise.clear_gap(len(options), risk) for risk in (LOSS_RISK, WIDTH_RISK))
    worse = [o for o in options if o.trails(lowest, clear, o.possible_gain(lowest))]
    unsettled = [o for o in options if o not in worse and o.trails(lowest, clear)]
    close = [o for o in options if o not in worse and o not in unsettled]
    # However noisy the runs, a wide range does not make up for a loss that is a margin higher.
    near = [o for o in close if o.loss <= lowest.loss + panel.margin]
    widest = widest_of(near)
    narrow = [o for o in close if o is not widest and o.falls_short(widest, rare, (HIGH, LOW))]
    # A best LR at an end of its grid leaves both the loss and the range open.
    at_an_end = (option for option in narrow if option.curve.best_on_edge)
    unsettled += [o for o in at_an_end if widest.trails(o, clear, -o.possible_gain(widest))]
    narrow = [option for option in narrow if option not in unsettled]
    leaders = [option for option in options if option not in worse and option not in narrow]
    failed = [curve for curve in panel.ranked if not curve.has_learned]
    return Choice(leaders, unsettled, narrow, worse, failed, clear)
