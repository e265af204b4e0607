"""Finds the curves of a panel that its runs do not rule out. See docs/method.md."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.curves.curve import Curve
from repro.curves.study import Panel

# The chance that each test rules out any of a panel's equal curves.
LOSS_RISK, WIDTH_RISK = 0.03, 0.01
ROUNDING = 1e-9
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

    @cached_property
    def width_error(self) -> float:
        """Returns the 95% error of the usable range's width, in log LR."""
        draws = self.curve.draws()
        widths = self.valley.edges(draws)[0] + self.valley.mirrored().edges(draws[:, ::-1])[0]
        return float(np.ptp(np.quantile(widths, [0.025, 0.975]))) / 2

    def possible_gain(self, rival: "Option") -> float:
        luck = self.loss - self.lucky.losses[self.lucky.best]
        return float(luck) + self.lucky.possible_gain(math.log(rival.best_lr))

    def reach(self, rival: "Option", is_mirrored: bool) -> tuple[float, float]:
        """Returns this curve's and a rival's end of the usable range, with the doubt in its favour.

        On one grid, both curves are interpolated alike. Otherwise, and beside a blow-up, this
        one's end lies as far out as it could.
        """
        own, other = (v.mirrored() if is_mirrored else v for v in (self.lucky, rival.valley))
        ((end,), (is_open,)), ((theirs,), _) = (v.edges(v.losses[None]) for v in (own, other))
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


def choose(panel: Panel) -> Choice | None:
    """Rules out a clearly higher loss, and then a narrower range. None if nothing learned."""
    if not (valleys := {c: c.valley for c in panel.ranked if c.valley and c.has_learned}):
        return None
    is_chancy = any((valley.diverged & (valley.counts > 0)).any() for valley in valleys.values())
    options = [Option(curve, is_chancy) for curve in valleys]
    options.sort(key=lambda option: (round(option.loss, 9), option.curve.name))
    lowest, noise = options[0], options[0].curve.noise
    clear, rare = (noise.clear_gap(len(options), risk) for risk in (LOSS_RISK, WIDTH_RISK))
    # How many 95% errors a gap in width must have, since any pair could show one by chance.
    factor = max(1.0, rare / math.sqrt(2) / (noise.of_gap + ROUNDING))

    def trails(option: Option, rival: Option, gain: float = 0.0) -> bool:
        noisy = clear * math.sqrt((1 / option.seeds + 1 / rival.seeds) / 2)
        return option.loss - gain - rival.loss > noisy + ROUNDING

    worse = [o for o in options if trails(o, lowest, o.possible_gain(lowest))]
    unsettled = [o for o in options if o not in worse and trails(o, lowest)]
    close = [o for o in options if o not in worse and o not in unsettled]
    # However noisy the runs, a wide range does not make up for a loss that is a margin higher.
    near = [o for o in close if o.loss <= lowest.loss + panel.margin]
    widest = max(near, key=lambda option: round(option.decades, 9))

    def is_narrower(option: Option) -> bool:
        if option is widest or not (option.curve.edge and widest.curve.edge):
            return False
        ends = (option.reach(widest, is_mirrored) for is_mirrored in (False, True))
        gap = sum(theirs - own for own, theirs in ends)
        return bool(gap > factor * math.hypot(option.width_error, widest.width_error) + ROUNDING)

    narrow = [option for option in close if is_narrower(option)]
    # A best LR at an end of its grid leaves both the loss and the range open.
    unsettled += [
        o for o in narrow if o.curve.best_on_edge and trails(widest, o, -o.possible_gain(widest))
    ]
    narrow = [option for option in narrow if option not in unsettled]
    leaders = [option for option in options if option not in worse and option not in narrow]
    failed = [curve for curve in panel.ranked if not curve.has_learned]
    return Choice(leaders, unsettled, narrow, worse, failed, clear)
