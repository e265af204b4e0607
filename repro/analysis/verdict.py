"""Judges a training run by its loss alone. docs/diagnosis.md gives the rules.

LossMonitor gives the verdict. It rests on JumpFinder, for a rise beyond the Noise, and on
TurnFinder, for a small rise that lasts.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import fmean, median
from typing import NamedTuple

from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, STABLE, Verdict
from repro.text import readable

NEAR_UNIGRAM = 0.9
MAX_SHARE_IN_SPIKES = 0.25
BLOW_UP_MARGINS = 3.0
PATIENCE_STEPS = 50
MIN_PROGRESS_SHARE = 0.01
# A uniform guess costs the same in every batch.
UNTRAINED_NOISE_SHARE = 0.005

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
# In a log this short, the descent itself can pass for noise.
FEW_POINTS = 50
VALLEY_NOISES = 4.0
# A uniform guess costs at least this, over bytes or any larger vocabulary.
UNTRAINED_NATS = 5.5

NOISE_WINDOW = 100
# The means of the two measures on unit normal draws.
MEAN_BEND, MEAN_EXCESS = 1.954, 0.5
# An outlier counts as at most this many times the usual value, or as this many nats.
CLIP_FACTOR, CLIP_NATS = 8.0, 0.5
# Points count late, or the start of a jump would raise its own threshold.
DELAY = 2
RISE_ALLOWANCE = 1.25

# In blocks of points: a low, the time that a rise may take, and the stretch that stays up.
BLOCK_POINTS, LOW_BLOCKS, RISING_BLOCKS, HIGH_BLOCKS = 25, 2, 2, 8
MIN_TURN_NATS, MIN_TURN_SIGMAS = 0.1, 4.5
# The standard error of high minus low, in sigmas of one point. A median has sqrt(pi / 2) a mean's.
STANDARD_ERROR = math.sqrt(math.pi / 2 / BLOCK_POINTS * (1 / LOW_BLOCKS + 1 / HIGH_BLOCKS))


@dataclass
class Jump:
    """A stretch of steps in which the loss stood above its earlier `level`."""

    start: int
    level: float
    margin: float
    peak: float
    end: int | None = None
    seen: int = 0
    """The step that confirmed it. `start` is dated back from there."""


def decide(
    losses: Iterable[tuple[int, float]] = (),
    *,
    init_loss: float | None = None,
    final_loss: float | None = None,
    unigram_loss: float | None = None,
    bigram_loss: float | None = None,
) -> Verdict:
    """Returns the verdict on one run, from whatever is known of it.

    `losses` are (step, training loss), which a row of a table lacks. The others are validation
    losses.
    """
    return LossMonitor(init_loss).feed(losses).verdict(final_loss, unigram_loss, bigram_loss)


class LossMonitor:
    """Follows the loss step by step. Training and the report feed it the same numbers."""

    def __init__(self, init_loss: float | None = None) -> None:
        self._init_loss = init_loss if init_loss is not None and math.isfinite(init_loss) else None
        self._finder = JumpFinder(self._init_loss)
        self.jumps, self._turns = self._finder.jumps, TurnFinder()
        self.step = 0
        self.non_finite_step: int | None = None
        """From when the loss has not been finite. None again once a finite loss follows."""
        self._non_finite_streak = self._non_finite_count = self._first_non_finite = 0
        self._opening: list[tuple[int, float]] = []
        self._steps_blown_up = 0

    @property
    def level(self) -> float | None:
        """Returns the lowest smoothed loss so far."""
        return self._finder.level

    @property
    def open_jump(self) -> Jump | None:
        return self._finder.open_jump

    @property
    def history(self) -> list[tuple[int, float]]:
        """Returns the latest finite points, oldest first."""
        return self._finder.history

    @property
    def new_trouble(self) -> int | None:
        """Returns where a jump or a non-finite stretch began, if the last step first showed it."""
        if self.non_finite_step == self.step:
            return self.step
        return self.jumps[-1].start if self.jumps and self.jumps[-1].seen == self.step else None

    def feed(self, steps_and_losses: Iterable[tuple[int, float]]) -> "LossMonitor":
        for step, loss in steps_and_losses:
            if math.isfinite(loss):
                self.non_finite_step, self._non_finite_streak = None, 0
                if len(self._opening) < 3:
                    self._opening.append((step, loss))
                self._finder.add(step, loss)
                self._turns.add(step, loss, self._finder.noise.sigma)
                jump = self.open_jump if self.jumps else None
                if jump and _is_blown_up(jump, loss):
                    self._steps_blown_up += step - self.step
            else:
                if not self._non_finite_count:
                    self._first_non_finite = step
                if not self._non_finite_streak:
                    self.non_finite_step = step
                self._non_finite_count += 1
                self._non_finite_streak += 1
            self.step = step
        return self

    def is_hopeless(self, total_steps: int) -> bool:
        """Tells whether the loss has stayed up for so long that an early stop should give up."""
        jump = self.open_jump
        if jump is None or self.step - jump.seen < max(PATIENCE_STEPS, total_steps // 10):
            return False
        return _is_still_up(jump, self._finder.recent_loss())

    def verdict(
        self, final_loss: float | None, unigram_loss: float | None, bigram_loss: float | None = None
    ) -> Verdict:
        """Judges the run so far.

        `final_loss` is the validation loss, or None while there is none.
        """
        if verdict := self._non_finite(final_loss):
            return verdict
        if self.jumps:
            verdict = self._after_jumps(final_loss, unigram_loss, bigram_loss)
        elif bigram_loss is not None:
            verdict = self._after_a_turn(final_loss, bigram_loss)
        if verdict is None and self._finder.points <= FEW_POINTS:
            verdict = _after_a_valley(self._finder.history)
        if verdict is None or verdict.name != DIVERGED:
            verdict = self._without_progress(final_loss, unigram_loss) or verdict
        calm = "the loss never jumped" if self._opening else "judged by the final loss alone"
        verdict = verdict or Verdict(STABLE, None, calm)
        if self._non_finite_count:
            note = (
                f"{self._non_finite_count} step(s), from step {self._first_non_finite}, had no "
                "finite loss or gradient, and training went on: a masked batch or a skipped step"
            )
            verdict = replace(verdict, notes=(note,))
        return verdict

    def _non_finite(self, final_loss: float | None) -> Verdict | None:
        """Tells a divergence from a few non-finite steps.

        Broken weights never give a finite loss again. After a masked batch, they do.
        """
        reason = "the loss or its gradient was not finite"
        ends_finite = final_loss is not None and math.isfinite(final_loss)
        if self._non_finite_streak >= (SHORT_WINDOW if ends_finite else 1):
            return Verdict(DIVERGED, self.non_finite_step, reason)
        count = self._non_finite_count
        if count and count >= MAX_SHARE_IN_SPIKES * (count + self._finder.points):
            return Verdict(DIVERGED, self._first_non_finite, reason)
        if final_loss is not None and not ends_finite:
            step = self.step if self._opening else None
            return Verdict(DIVERGED, step, "the final loss is not finite")
        return None

    def _ending(self, final_loss: float | None) -> float:
        """Returns the final loss, unless overfitting has taken it far above the training loss."""
        recent = self._finder.recent_loss()
        if final_loss is None or final_loss > recent + 2 * least_rise(recent):
            return recent
        return final_loss

    def _after_jumps(
        self, final_loss: float | None, unigram_loss: float | None, bigram_loss: float | None
    ) -> Verdict:
        ending = self._ending(final_loss)
        lowest = min(ending, self._finder.recent_loss())
        for jump in reversed(self.jumps):
            # One that is no longer open may only have become the usual level.
            if _is_blown_up(jump, lowest) or (jump.end is None and _is_still_up(jump, lowest)):
                reason = f"{_describe(jump)} and ended at {readable(ending)}"
                return Verdict(DIVERGED, jump.start, reason)
        first, highest = self.jumps[0], max(self.jumps, key=lambda jump: jump.peak)
        story = _describe(highest)
        if len(self.jumps) > 1:
            story += f" at step {highest.start}, the highest of {len(self.jumps)} jumps,"
        for model, loss, share in (
            ("bigram", bigram_loss, 1),
            ("unigram", unigram_loss, NEAR_UNIGRAM),
        ):
            if loss is not None and ending >= share * loss:
                beside = f"a {model} model has {readable(loss)}"
                reason = f"{story} and ended at {readable(ending)}; {beside}"
                return Verdict(DIVERGED, first.start, reason)
        # Without a baseline, only its length tells a blow-up from a spike.
        lost, span = self._steps_blown_up, self.step - self._opening[0][0]
        if unigram_loss is None and bigram_loss is None and lost > MAX_SHARE_IN_SPIKES * span:
            return Verdict(DIVERGED, first.start, f"{story} and stayed up for {lost} steps")
        return Verdict(SPIKED, first.start, f"{story} and came back")

    def _after_a_turn(self, final_loss: float | None, bigram_loss: float) -> Verdict | None:
        """Calls a turn a divergence if the run ends no better than a bigram model.

        A model that fails during its warm-up has little loss to give back.
        """
        turn = self._turns.first
        if turn is None or (ending := self._ending(final_loss)) < bigram_loss:
            return None
        reason = (
            f"the loss turned up from {readable(turn.low)} to {readable(turn.high)} and ended at "
            f"{readable(ending)}; a bigram model has {readable(bigram_loss)}"
        )
        return Verdict(DIVERGED, turn.step, reason)

    def _without_progress(self, final: float | None, unigram_loss: float | None) -> Verdict | None:
        start, noise = self._init_loss, 0.0
        if not self._opening:
            if start is None or final is None:
                return None
            ending, is_trained = final, starts_trained(start, unigram_loss)
            if final > start * (1 + MIN_PROGRESS_SHARE * is_trained):
                return Verdict(DIVERGED, None, "the final loss is above the initial one")
        else:
            ending, sigma = self._ending(final), self._finder.noise.sigma
            is_known = start is not None and not math.isclose(
                start, self._opening[0][1], rel_tol=1e-7
            )
            if start is None or not is_known:
                start, noise = median(loss for _, loss in self._opening), sigma
            is_even = sigma < UNTRAINED_NOISE_SHARE * start and unigram_loss is None
            is_trained = starts_trained(start, unigram_loss) and not is_even
            # Training losses alone do not say where a trained model, or a late log, began.
            if not is_known and (is_trained or self._opening[0][0] > self.step / 10):
                return None
        tolerance = max(MIN_PROGRESS_SHARE * abs(start), 3 * noise)
        is_brief = bool(self._opening) and self.step < PATIENCE_STEPS
        if ending > start + (max(tolerance, least_rise(start)) if is_brief else tolerance):
            step = self.jumps[0].start if self.jumps else None
            reason = f"the loss ended at {readable(ending)}, above its initial {readable(start)}"
            return Verdict(DIVERGED, step, reason)
        # A trained model that an LR leaves as it was has come to no harm.
        if ending > start - tolerance and not (is_brief or is_trained):
            return Verdict(DEGRADED, None, f"the loss ended where it began, at {readable(ending)}")
        return None


def starts_trained(init_loss: float, unigram_loss: float | None) -> bool:
    """Tells whether a model knew something before its first step, as a checkpoint does."""
    return init_loss < (unigram_loss or UNTRAINED_NATS)


def _after_a_valley(points: list[tuple[int, float]]) -> Verdict | None:
    """Finds a short log that falls and then climbs, by far more than it ever turns back."""
    losses = [loss for _, loss in points]
    at = min(range(len(losses)), key=losses.__getitem__, default=0)
    if not 2 <= at < len(losses) - 3:
        return None
    low, changes = losses[at], [after - before for before, after in pairwise(losses)]
    noise = max(*changes[:at], *(-change for change in changes[at:]))
    if min(losses[-2:]) - low <= max(2 * least_rise(low), VALLEY_NOISES * noise):
        return None
    step = next(step for step, loss in points[at:] if loss > low + least_rise(low))
    return Verdict(
        DIVERGED, step, f"the loss climbed from {readable(low)} to {readable(losses[-1])}"
    )


def _is_still_up(jump: Jump, loss: float) -> bool:
    return loss >= jump.level + least_rise(jump.level) / 2


def _is_blown_up(jump: Jump, loss: float) -> bool:
    return loss > jump.level + BLOW_UP_MARGINS * least_rise(jump.level)


def _describe(jump: Jump) -> str:
    return f"the loss jumped from {readable(jump.level)} to {readable(jump.peak)}"


class Noise:
    """Estimates the loss's standard deviation from step to step, as the larger of two measures.

    Second differences ignore a descent, but miss noise that lasts several steps, as when batches
    are sorted by length. The excess over the usual level catches that. It may grow only a little
    while the loss is away from its low, or a rise would hide in the noise that it made itself.
    """

    def __init__(self) -> None:
        self.sigma = 0.0
        self._by_bend = self._by_excess = self._excess_at_low = 0.0
        self._points = 0
        self._losses: deque[float] = deque(maxlen=3 + DELAY)
        self._excesses: deque[float] = deque(maxlen=1 + DELAY)

    def forget_rise(self) -> None:
        self._by_excess = self._excess_at_low

    def add(self, loss: float, usual: float, low: float) -> None:
        self._losses.append(loss)
        self._excesses.append(loss - usual)
        if len(self._losses) < 3 + DELAY:
            return
        a, b, c, d, e = self._losses
        # An unbroken fall bends too, most of all at the start, but that is no noise.
        bend = 0.0 if a > b > c > d > e else abs(a - 2 * b + c) / MEAN_BEND
        excess = self._excesses[0] / MEAN_EXCESS if self._excesses[0] > 0 else 0.0
        self._points += self._points < NOISE_WINDOW
        if bend > CLIP_NATS or excess > CLIP_NATS:
            cap = max(CLIP_FACTOR * self.sigma, CLIP_NATS)
            bend, excess = min(bend, cap), min(excess, cap)
        self._by_bend += (bend - self._by_bend) / self._points
        self._by_excess += (excess - self._by_excess) / self._points
        if loss <= low + self.sigma:
            self._excess_at_low = self._by_excess
        self.sigma = max(self._by_bend, min(self._by_excess, RISE_ALLOWANCE * self._excess_at_low))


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
    """Finds where the loss rises by more than its noise explains, at a constant cost a step."""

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
        """Returns the lowest smoothed loss so far."""
        return next(
            (w.lowest for w in (self._long, self._short) if w.lowest < math.inf), self._start
        )

    @property
    def history(self) -> list[tuple[int, float]]:
        """Returns the latest points, oldest first."""
        return [*zip(self._steps, self._losses, strict=True)][::-1]

    def recent_loss(self) -> float:
        """Returns the median of just enough of the last points to resolve a rise that matters."""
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
            self.noise.add(loss, usual, long.lowest)

    def _is_far(self, usual: float) -> bool:
        """Tells whether the newest loss is too far above the usual level to be chance.

        A single step may be just a hard batch. Between sparse points, a whole spike can pass.
        """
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
        """Returns how far under the true level chance alone takes a window's lowest median."""
        sigma = self.noise.sigma * (1 + DOUBT_POINTS / self.points)
        return LUCK * sigma * math.sqrt(math.log(self.points) / window.size)

    def _open(self, level: float, margin: float, now: float) -> None:
        if self.open_jump:
            return
        self.noise.forget_rise()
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


class Turn(NamedTuple):
    """A lasting rise of the loss from `low` to `high`."""

    step: int
    low: float
    high: float


class TurnFinder:
    """Finds a loss that turns upward for good, by too little to count as a jump."""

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
