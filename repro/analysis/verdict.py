"""What happened to a training run, judged by its loss alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import median

from repro.analysis.jumps import LONG_WINDOW as LONG_WINDOW
from repro.analysis.jumps import MIN_JUMP_NATS as MIN_JUMP_NATS
from repro.analysis.jumps import MIN_JUMP_SHARE as MIN_JUMP_SHARE
from repro.analysis.jumps import SHORT_WINDOW as SHORT_WINDOW
from repro.analysis.jumps import UNTRAINED_NATS, JumpFinder, least_rise
from repro.analysis.jumps import Jump as Jump
from repro.analysis.noise import NOISE_WINDOW as NOISE_WINDOW
from repro.analysis.turns import TurnFinder

NEAR_UNIGRAM = 0.9
MAX_SHARE_IN_SPIKES = 0.25
BLOW_UP_MARGINS = 3.0
PATIENCE_STEPS = 50
MIN_PROGRESS_SHARE = 0.01
# A uniform guess costs the same in every batch.
UNTRAINED_NOISE_SHARE = 0.005


@dataclass(frozen=True)
class Verdict:
    name: str
    step: int | None
    reason: str
    notes: tuple[str, ...] = ()


def decide(
    losses: Iterable[tuple[int, float]] = (),
    *,
    init_loss: float | None = None,
    final_loss: float | None = None,
    unigram_loss: float | None = None,
    bigram_loss: float | None = None,
) -> Verdict:
    """The verdict on one run, from whatever is known of it. A row of a table has no `losses`.

    `losses` are (step, training loss), and the others are validation losses.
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
        """The lowest smoothed loss so far."""
        return self._finder.level

    @property
    def open_jump(self) -> Jump | None:
        return self._finder.open_jump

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
        """Whether the loss has stayed up for so long that an early stop gives up on it."""
        jump = self.open_jump
        if jump is None or self.step - jump.seen < max(PATIENCE_STEPS, total_steps // 10):
            return False
        return _is_still_up(jump, self._finder.recent_loss())

    def verdict(
        self, final_loss: float | None, unigram_loss: float | None, bigram_loss: float | None = None
    ) -> Verdict:
        """`final_loss` is the validation loss, or None while there is none."""
        if verdict := self._non_finite(final_loss):
            return verdict
        if self.jumps:
            verdict = self._after_jumps(final_loss, unigram_loss, bigram_loss)
        elif bigram_loss is not None:
            verdict = self._after_a_turn(final_loss, bigram_loss)
        if verdict is None or verdict.name != "diverged":
            verdict = self._without_progress(final_loss, unigram_loss) or verdict
        calm = "the loss never jumped" if self._opening else "judged by the final loss alone"
        verdict = verdict or Verdict("stable", None, calm)
        if self._non_finite_count:
            note = (
                f"{self._non_finite_count} step(s), from step {self._first_non_finite}, had no "
                "finite loss or gradient, and training went on: a masked batch or a skipped step"
            )
            verdict = replace(verdict, notes=(note,))
        return verdict

    def _non_finite(self, final_loss: float | None) -> Verdict | None:
        """Broken weights never give a finite loss again. After a masked batch, they do."""
        reason = "the loss or its gradient was not finite"
        ends_finite = final_loss is not None and math.isfinite(final_loss)
        if self._non_finite_streak >= (SHORT_WINDOW if ends_finite else 1):
            return Verdict("diverged", self.non_finite_step, reason)
        count = self._non_finite_count
        if count and count >= MAX_SHARE_IN_SPIKES * (count + self._finder.points):
            return Verdict("diverged", self._first_non_finite, reason)
        if final_loss is not None and not ends_finite:
            step = self.step if self._opening else None
            return Verdict("diverged", step, "the final loss is not finite")
        return None

    def _ending(self, final_loss: float | None) -> float:
        """The final loss, unless overfitting has taken it far above the training loss."""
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
                reason = f"{_describe(jump)} and ended at {ending:.3g}"
                return Verdict("diverged", jump.start, reason)
        first, highest = self.jumps[0], max(self.jumps, key=lambda jump: jump.peak)
        story = _describe(highest)
        if len(self.jumps) > 1:
            story += f" at step {highest.start}, the highest of {len(self.jumps)} jumps,"
        for model, loss, share in (
            ("bigram", bigram_loss, 1),
            ("unigram", unigram_loss, NEAR_UNIGRAM),
        ):
            if loss is not None and ending >= share * loss:
                reason = f"{story} and ended at {ending:.3g}; a {model} model has {loss:.3g}"
                return Verdict("diverged", first.start, reason)
        # Without a baseline, only its length tells a blow-up from a spike.
        lost, span = self._steps_blown_up, self.step - self._opening[0][0]
        if unigram_loss is None and bigram_loss is None and lost > MAX_SHARE_IN_SPIKES * span:
            return Verdict("diverged", first.start, f"{story} and stayed up for {lost} steps")
        return Verdict("spiked", first.start, f"{story} and came back")

    def _after_a_turn(self, final_loss: float | None, bigram_loss: float) -> Verdict | None:
        """A model that fails during its warm-up has little loss to give back."""
        turn = self._turns.first
        if turn is None or (ending := self._ending(final_loss)) < bigram_loss:
            return None
        reason = (
            f"the loss turned up from {turn.low:.3g} to {turn.high:.3g} and ended at {ending:.3g}; "
            f"a bigram model has {bigram_loss:.3g}"
        )
        return Verdict("diverged", turn.step, reason)

    def _without_progress(self, final: float | None, unigram_loss: float | None) -> Verdict | None:
        start, noise = self._init_loss, 0.0
        if not self._opening:
            if start is None or final is None:
                return None
            if final > start:
                return Verdict("diverged", None, "the final loss is above the initial one")
            ending = final
        else:
            ending = self._ending(final)
            if start is None or math.isclose(start, self._opening[0][1], rel_tol=1e-7):
                # Nothing but training losses says where it began. It may have been trained by then.
                start, noise = median(loss for _, loss in self._opening), self._finder.noise.sigma
                is_untrained = (
                    start >= min(UNTRAINED_NATS, unigram_loss or math.inf)
                    or noise < UNTRAINED_NOISE_SHARE * start
                )
                if not is_untrained or self._opening[0][0] > self.step / 10:
                    return None
        tolerance = max(MIN_PROGRESS_SHARE * abs(start), 3 * noise)
        is_brief = bool(self._opening) and self.step < PATIENCE_STEPS
        if ending > start + (max(tolerance, least_rise(start)) if is_brief else tolerance):
            step = self.jumps[0].start if self.jumps else None
            reason = f"the loss ended at {ending:.3g}, above its initial {start:.3g}"
            return Verdict("diverged", step, reason)
        if ending > start - tolerance and not is_brief:
            return Verdict("degraded", None, f"the loss ended where it began, at {ending:.3g}")
        return None


def _is_still_up(jump: Jump, loss: float) -> bool:
    return loss >= jump.level + least_rise(jump.level) / 2


def _is_blown_up(jump: Jump, loss: float) -> bool:
    return loss > jump.level + BLOW_UP_MARGINS * least_rise(jump.level)


def _describe(jump: Jump) -> str:
    return f"the loss jumped from {jump.level:.3g} to {jump.peak:.3g}"
