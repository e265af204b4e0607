"""Chooses among a panel's curves, or finds that the runs cannot tell. See docs/method.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev

from repro.curves.curve import Curve, Estimate, Seed, UsableLR, paired_seeds
from repro.curves.study import Panel

# What one seed cannot tell apart: in nats of loss, and in decades of room (a factor of 1.5).
SMALL_LOSS, SMALL_ROOM = 0.03, math.log10(1.5)
ROUNDING = 1e-9


@dataclass(eq=False)
class Option:
    """A curve at its best LR among those at which no seed failed."""

    curve: Curve
    lr: float
    margin: float

    @cached_property
    def losses(self) -> dict[Seed, float]:
        each = self.curve.seed_curves.items()
        return {seed: own.means[self.lr] for seed, own in each if self.lr in own.means}

    @property
    def loss(self) -> float:
        return fmean(self.losses.values())

    @cached_property
    def edge(self) -> UsableLR | None:
        """Returns the largest LR that stays within the margin of this curve's own loss."""
        edge = self.curve.usable_lr(self.loss + self.margin)
        return edge if edge and edge.lr >= self.lr else None

    @property
    def room(self) -> float:
        """Returns the decades from the LR up to the edge."""
        return math.log10(self.edge.lr / self.lr) if self.edge else 0.0

    @property
    def rooms(self) -> dict[Seed, float]:
        edges = self.curve.usable_lr_by_seed(self.loss + self.margin)
        return {
            seed: math.log10(edge.lr / self.lr) if edge else 0.0
            for seed, edge in zip(self.curve.seed_curves, edges, strict=True)
        }

    @property
    def next_lr(self) -> float | None:
        return next((lr for lr in self.curve.lrs if lr > self.lr), None)

    @property
    def is_on_a_cliff(self) -> bool:
        return self.next_lr in self.curve.diverged_lrs

    @property
    def fall_at_the_end(self) -> float:
        """Returns how far the loss fell in the last step toward an end of the grid.

        It is 0 unless the LR is at that end, where the loss may go on falling. A neighbour that
        failed says nothing of the slope.
        """
        lrs = self.curve.lrs
        if len(lrs) < 2 or self.lr not in (lrs[0], lrs[-1]):
            return 0.0
        beside = lrs[1] if self.lr == lrs[0] else lrs[-2]
        return 0.0 if beside in self.curve.worst_verdicts else self.curve.means[beside] - self.loss


@dataclass(frozen=True)
class Gap:
    """One option minus another, over seeds."""

    size: Estimate
    pairs: int
    """The number of paired seeds, or 0 if the two are compared unpaired."""
    is_clear: bool
    """Whether it is above 0 by more than the noise."""


def _gap(
    a: Option, b: Option, of_a: Mapping[Seed, float], of_b: Mapping[Seed, float], small: float
) -> Gap:
    seeds = [seed for seed in paired_seeds(a.curve, b.curve) if seed in of_a and seed in of_b]
    samples = [*of_a.values()], [*of_b.values()]
    if len(seeds) > 1:
        size = Estimate.of([of_a[seed] - of_b[seed] for seed in seeds])
    else:
        size, seeds = Estimate.unpaired(*samples), []
    if size.low is not None:
        return Gap(size, len(seeds), size.low > ROUNDING)
    noise = max(small, *(2 * stdev(values) if len(values) > 1 else 0 for values in samples))
    return Gap(size, 0, size.mean > noise + ROUNDING)


def loss_gap(option: Option, other: Option) -> Gap:
    return _gap(option, other, option.losses, other.losses, SMALL_LOSS)


def room_gap(option: Option, other: Option) -> Gap:
    return _gap(option, other, option.rooms, other.rooms, SMALL_ROOM)


def has_more_room(option: Option, other: Option) -> bool:
    if not other.edge or other.edge.at_least or other.fall_at_the_end:
        return False  # the other's room is only a lower bound
    # In a flat valley, chance picks the best LR, and so moves the room by a whole step of the grid.
    spans = [each.curve.usable_span(each.margin) for each in (option, other)]
    is_wider = bool(spans[0] and spans[1] and spans[0].decades > spans[1].decades + SMALL_ROOM / 2)
    return is_wider and option.room - other.room > SMALL_ROOM and room_gap(option, other).is_clear


@dataclass(frozen=True)
class Choice:
    """A panel's options, each list by rising loss. The runs decide if there is one leader."""

    leaders: list[Option]
    tight: list[Option] = field(default_factory=list)
    """Within noise of the lowest loss, but with less room."""
    worse: list[Option] = field(default_factory=list)
    """With a clearly higher loss."""
    on_cliffs: list[Option] = field(default_factory=list)
    """Set aside because the next LR diverges, while a rival within the margin's does not."""
    failed: list[Curve] = field(default_factory=list)
    """With a failed run at every LR."""

    @property
    def winner(self) -> Option | None:
        return self.leaders[0] if len(self.leaders) == 1 else None


def choose(panel: Panel) -> Choice | None:
    """Prefers the lower loss and then, within its noise, more room. None if nothing trained."""
    lrs = {c: c.best_of(sorted(c.points.keys() - c.worst_verdicts.keys())) for c in panel.ranked}
    options = [Option(curve, lr, panel.margin) for curve, lr in lrs.items() if lr]
    if not options:
        return None
    options.sort(key=lambda option: (round(option.loss, 9), option.curve.name))
    with_room = [option.loss for option in options if not option.is_on_a_cliff]
    reach = min(with_room, default=math.inf) - panel.margin
    on_cliffs = [option for option in options if option.is_on_a_cliff and option.loss >= reach]
    lowest, *others = (option for option in options if option not in on_cliffs)
    worse = [
        option
        for option in others
        if loss_gap(option, lowest).is_clear and option.loss - option.fall_at_the_end >= lowest.loss
    ]
    close = [lowest, *(option for option in others if option not in worse)]
    # Room cannot make up for a loss that is a margin higher, however noisy.
    near = [option for option in close if option.loss <= lowest.loss + panel.margin]
    roomiest = max(near, key=lambda option: round(option.room, 9))
    tight = [option for option in close if has_more_room(roomiest, option)]
    leaders = [option for option in close if option not in tight]
    return Choice(leaders, tight, worse, on_cliffs, [c for c, lr in lrs.items() if not lr])
