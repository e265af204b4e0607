"""Finds where a loss rises by more than its noise explains. docs/diagnosis.md gives the rule."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice
from statistics import median

from repro.analysis.noise import Noise

# In logged points: for a spike, a shift, and a slow rise under heavy noise.
SHORT_WINDOW, LONG_WINDOW, LONGEST_WINDOW = 5, 25, 125
UPDATES_PER_WINDOW = 5
# A rise that matters: a tenth of the level, and 0.25 nats. Under 0.25, a doubling of 0.1 or more.
MIN_JUMP_SHARE = 0.1
MIN_JUMP_NATS = 0.25
MIN_DOUBLING_NATS = 0.1
# The lowest of n medians of w normal draws lies near LUCK x sigma x sqrt(ln n / w) under the mean.
LUCK = 1.8
MIN_JUMP_LUCKS = 2.5
# Hard batches come in clusters, so a brief rise must be higher.
SHORT_FACTOR = 1.6
# Single hard batches in real logs reach 16 sigma and 1.6 nats.
LONE_SIGMAS = 24.0
LONE_NATS = 2.0
# A noise measured on this many points is doubled, for doubt.
DOUBT_POINTS = 10
MIN_POINTS = 9
# A uniform guess costs at least this, over bytes or any larger vocabulary.
UNTRAINED_NATS = 5.5


@dataclass
class Jump:
    start: int
    level: float
    margin: float
    peak: float
    end: int | None = None
    seen: int = 0
    """The step that confirmed it. `start` is dated back from there."""


def least_rise(level: float) -> float:
    size = abs(level)
    return max(MIN_JUMP_SHARE * size, min(MIN_JUMP_NATS, max(size, MIN_DOUBLING_NATS)))


@dataclass
class _Window:
    size: int
    factor: float = 1.0
    median: float = math.inf
    lowest: float = math.inf
    is_up: bool = False

    def __post_init__(self) -> None:
        least_luck = LUCK * math.sqrt(math.log(MIN_POINTS) / self.size)
        self.calm_sigmas = self.factor * MIN_JUMP_LUCKS * least_luck


class JumpFinder:
    """Takes finite losses in order of step, at a constant cost for each."""

    def __init__(self, init_loss: float | None = None) -> None:
        self.jumps: list[Jump] = []
        self.points = 0
        self.noise = Noise()
        self._start = init_loss
        self._is_lone_up = False
        self._early_low = self._ceiling = math.inf
        self._calm_until = -math.inf
        self._short, self._long = _Window(SHORT_WINDOW, SHORT_FACTOR), _Window(LONG_WINDOW)
        self._longest = _Window(LONGEST_WINDOW)
        # Newest first.
        self._steps: deque[int] = deque(maxlen=LONGEST_WINDOW)
        self._losses: deque[float] = deque(maxlen=LONGEST_WINDOW)

    @property
    def open_jump(self) -> Jump | None:
        return self.jumps[-1] if self.jumps and self.jumps[-1].end is None else None

    @property
    def level(self) -> float | None:
        """The lowest smoothed loss so far."""
        return next(
            (w.lowest for w in (self._long, self._short) if w.lowest < math.inf), self._start
        )

    def recent_loss(self) -> float:
        """The median of just enough of the last points to resolve a rise that matters."""
        if self._is_lone_up:
            return self._losses[0]
        needed = min(4 * self.noise.sigma / least_rise(self._short.median), LONGEST_WINDOW) ** 2
        count = min(max(3, math.ceil(needed)), max(1, self.points // 4))
        return median(islice(self._losses, count))

    def add(self, step: int, loss: float) -> None:
        short, long, longest = self._short, self._long, self._longest
        if not self.points:
            short.median = self._start = loss if self._start is None else self._start
            if self._start >= UNTRAINED_NATS:
                # Far worse than an untrained model: a violent start must not pass for noise.
                self._ceiling = self._start + 2 * least_rise(self._start)
        usual = short.median if short.median < long.median else long.median
        if self.points < SHORT_WINDOW:  # too few for a median to outvote a blow-up
            usual = min(usual, self._start or usual)
        self._steps.appendleft(step)
        self._losses.appendleft(loss)
        self.points += 1

        self._is_lone_up = loss - usual > LONE_SIGMAS * self.noise.sigma and self._is_far(usual)
        if self._is_lone_up:
            self._open(usual, least_rise(usual), loss)
        self._update(short)
        if short.median == short.lowest:
            self._calm_until = max(self._calm_until, self._steps[SHORT_WINDOW // 2])
        if self.points == LONG_WINDOW:
            # The descent fills the first long window, which so misses a low before a slow rise.
            self._early_low = short.lowest + self._luck(short) / 2
        for window in long, longest:
            if self.points * UPDATES_PER_WINDOW % window.size == 0:
                self._update(window)

        if jump := self.open_jump:
            jump.peak = max(jump.peak, loss)
            if not (self._is_lone_up or short.is_up or long.is_up or longest.is_up):
                jump.end = self._calm_until = step
        else:
            self.noise.add(loss, usual)

    def _is_far(self, usual: float) -> bool:
        """A single step may be just a hard batch. Between sparse points, a whole spike can pass."""
        excess = self._losses[0] - usual
        before = self._losses[1] - usual if self.points > 1 else 0.0
        small, large = 2 * least_rise(usual), max(abs(usual), LONE_NATS)
        if self.points < MIN_POINTS:  # the noise is not known yet, unless the model is untrained
            return (excess if usual >= UNTRAINED_NATS else min(excess, before)) > large
        may_last = before > small or self._steps[0] - self._steps[1] > 1
        return excess > (small if may_last else large)

    def _update(self, window: _Window) -> None:
        values = sorted(islice(self._losses, window.size))
        now = window.median = values[len(values) // 2]
        if self.points < window.size:
            return
        if now < window.lowest:
            window.lowest = now
        lowest = window.lowest
        if self._early_low < lowest and self.points >= LONG_WINDOW + window.size:
            lowest = self._early_low
        # Most steps end here, under any margin that the lines below could give.
        calm = window.calm_sigmas * self.noise.sigma
        is_calm = now - lowest <= calm and now < self._ceiling and not window.is_up
        if is_calm or self.points < MIN_POINTS:
            return
        luck = self._luck(window)
        level = lowest + luck
        margin = window.factor * max(least_rise(lowest), MIN_JUMP_LUCKS * luck)
        if lowest + margin > self._ceiling:
            level = lowest = min(lowest, self._start or lowest)
            margin = self._ceiling - lowest
        window.is_up = now - lowest > (margin / 2 if window.is_up else margin)
        if window.is_up:
            self._open(level, margin, now)

    def _luck(self, window: _Window) -> float:
        """How far under the true level chance alone takes a window's lowest median."""
        sigma = self.noise.sigma * (1 + DOUBT_POINTS / self.points)
        return LUCK * sigma * math.sqrt(math.log(self.points) / window.size)

    def _open(self, level: float, margin: float, now: float) -> None:
        if self.open_jump:
            return
        # It began where the points since then most outvote the halfway mark.
        half, votes, most, start = (level + now) / 2, 0, 0, self._steps[0]
        peak = highest = now
        for step, loss in zip(self._steps, self._losses, strict=True):
            votes += 1 if loss > half else -1
            highest = max(highest, loss)
            if step <= self._calm_until or votes < most - SHORT_WINDOW:
                break
            if votes > most:
                most, start, peak = votes, step, highest
        self.jumps.append(Jump(start, level, margin, peak, seen=self._steps[0]))
