"""The causes that strike at one step: in the data, the number format, the LR or the optimiser."""

import math
from itertools import takewhile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from repro.analysis.cause import Cause, Cure, last_of
from repro.analysis.exams import Finding, exam_at, exams
from repro.analysis.series import number, series
from repro.analysis.verdict import SHORT_WINDOW, least_rise
from repro.store.outcome import CauseName, Evidence
from repro.store.records import Logs
from repro.text import readable

# Momentum carries a spike on, so the loss can take this many steps to show it.
SPIKE_REACH = 100
UPDATE_JUMP = 1.75
STALE_RATIO = 1.5
# In logged steps. One rare token makes a matrix look stale for a single step.
STALE_WINDOW = 10
# The least and the most history in which the updates' lull is sought.
UPDATE_HISTORY, LULL_REACH = 20, 50
# A spike that the loss does not show must be this stale, and leave this share of the updates.
VERY_STALE_RATIO, STALLED_SHARE = 5.0, 1 / 3
# An update's RMS nears 1 only if momentum has nothing to average out.
STUCK_UPDATE, LEAST_MOMENTUM = 0.85, 0.8
LOWEST_BETA2 = 0.8
# A linear warm-up never takes the LR above twice its median so far.
LR_RISE = 2.5
LOST_SHARE = 0.25
WIDER_FORMATS = {"fp16": "fp32", "bf16": "fp32", "bf16_true": "bf16"}


class BadBatch(Cause):
    """Some batches are unlike the others, and the weights are sound."""

    name, words, letter = CauseName.BAD_BATCH, "bad batches", "B"

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        if not (exam := exam_at(logs, loss_step, Finding.DATA)):
            return None
        high = exam.level + least_rise(exam.level)
        later = (row for row in logs.metrics if row["step"] > exam.jump)
        steps = [row["step"] for row in takewhile(lambda r: not number(r["loss"]) <= high, later)]
        which = f"steps {exam.jump} to {steps[-1]}" if steps else f"step {exam.jump}"
        detail = (
            f"the loss was up at {which}. On the same weights, that data scored "
            f"{readable(exam.batch)} and earlier batches {readable(exam.earlier)}"
        )
        if exam.worst:
            detail += f". The worst sequences are {' and '.join(map(repr, exam.worst))}"
        return self._evidence(
            logs, "batch", exam.jump, exam.batch, high, lasts=False, detail=detail
        )

    def cure(self, logs: Logs) -> Cure:
        words = "look at the batches of those steps, then filter or shuffle the data, or skip them"
        jumps = [exam.jump for exam in exams(logs) if exam.finding == Finding.DATA]
        if not jumps:
            return Cure(words, "")
        skipped = int(logs.header.number("train.skip_batches", 0)) + jumps[-1] + SPIKE_REACH
        return Cure(words, f"train.skip_batches={skipped}")


class Numerics(Cause):
    """A 16-bit format overflows, or is too coarse for Adam's eps or for the updates."""

    name, words, letter = CauseName.NUMERICS, "numerics", "N"

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        if exam := exam_at(logs, loss_step, Finding.FORMAT):
            where = f"{exam.overflow} overflowed, and " if exam.overflow else ""
            detail = (
                f"{where}a batch that scored {_loss(exam.batch)} has {_loss(exam.fp32)} in fp32"
            )
            return self._evidence(logs, "fp32", exam.jump, exam.fp32, exam.level, detail=detail)
        return self._zero_eps(logs) or self._overflow(logs) or self._lost_updates(logs)

    def _zero_eps(self, logs: Logs) -> Evidence | None:
        steps, eps = series(logs.metrics, "eps_in_dtype")
        if not (eps == 0).any():
            return None
        detail = "Adam's eps is 0 in the weights' float16, so a tiny gradient is divided by 0"
        return self._evidence(logs, "eps_in_dtype", steps[eps == 0][0], 0, 0, detail=detail)

    def _overflow(self, logs: Logs) -> Evidence | None:
        if probe := next((probe for probe in logs.probes if "overflow" in probe), None):
            return self._evidence(
                logs, "overflow", probe["step"], 1, 0, detail=f"{probe['overflow']} overflowed",
                lasts="overflow" in logs.probes[-1],
            )  # fmt: skip
        steps, scale = series(logs.metrics, "loss_scale")
        if not (len(steps) and scale[-1] < 1):
            return None
        detail = "the gradients overflow float16 even with no loss scale"
        onset, calm = steps[scale < 1][0], last_of(steps[scale >= 1])
        return self._evidence(
            logs, "loss_scale", onset, scale[-1], 1, detail=detail, calm_step=calm
        )

    def _lost_updates(self, logs: Logs) -> Evidence | None:
        """Weighs each step by its LR, since little is at stake at a schedule's ends."""
        steps, lost, lr = series(logs.metrics, "lost_updates", "lr")
        if len(steps) < SPIKE_REACH or not lr.sum() > 0:
            return None
        if not (share := np.average(np.nan_to_num(lost), weights=lr)) > LOST_SHARE:
            return None
        detail = f"{share:.0%} of the updates were too small to move their 16-bit weights"
        onset = steps[lost > LOST_SHARE][0]
        return self._evidence(logs, "lost_updates", onset, share, LOST_SHARE, detail=detail)

    def cure(self, logs: Logs) -> Cure:
        words = "compute what overflows in fp32, or train in bf16"
        if any("lost_updates" in row for row in logs.metrics):
            words = "keep the weights and Adam's moments in fp32, and use bf16 autocast for speed"
        wider = WIDER_FORMATS.get(logs.header.settings.get("train.precision", ""))
        return Cure(words, f"train.precision={wider}" if wider else "")


def _loss(value: float) -> str:
    return readable(value) if math.isfinite(value) else "no finite loss"


class LrJump(Cause):
    """The LR leaps in mid-run, as when a schedule starts again on resuming."""

    name, words, letter = CauseName.LR_JUMP, "a jump in the LR", "L"
    is_event = True

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        if loss_step is None or not (rise := self._rise(logs, loss_step)):
            return None
        step, before, after = rise
        detail = f"the LR rose {after / before:.2g}-fold, from {before:.2g} to {after:.2g}"
        return self._evidence(logs, "lr", step, after / before, LR_RISE, lasts=False, detail=detail)

    def _rise(self, logs: Logs, loss_step: int) -> tuple[int, float, float] | None:
        """Returns the step at which the LR took off, and the LRs before it and at the jump."""
        steps, lr = series(logs.metrics, "lr")
        steps, lr = steps[np.isfinite(lr)], lr[np.isfinite(lr)]
        # A jump is dated by a noisy loss, so its LR may come one point later.
        end = int(np.searchsorted(steps, loss_step, "right")) + 1
        warm = int(np.append(np.diff(lr) <= 0, True).argmax())
        start = min(int(np.searchsorted(steps, loss_step - 2 * SPIKE_REACH)), end - SHORT_WINDOW)
        steps, lr = steps[max(warm, start) : end], lr[max(warm, start) : end]
        if not (len(lr) and 0 < LR_RISE * (usual := np.median(lr)) < lr[-2:].max()):
            return None
        last_usual = np.flatnonzero(lr[: len(lr) - 2 + lr[-2:].argmax()] <= usual)
        if not len(last_usual):
            return None
        at = last_usual[-1]
        return int(steps[at + 1]), float(lr[at] or usual), float(lr[-2:].max())

    def cure(self, logs: Logs) -> Cure:
        words = "restore the LR schedule's state on resuming, or raise the LR over a warm-up"
        is_own = "." in str(logs.header.settings.get("optim.schedule"))
        return Cure(words, "optim.schedule=cosine" if is_own else "")


class OptimizerSpike(Cause):
    """Adam's second moment lags behind a rising gradient, so the updates swell."""

    name, words, letter = CauseName.OPTIMIZER_SPIKE, "optimiser spike", "S"
    is_event = True

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        """Without a turn of the loss, only a spike that has left the updates stalled counts."""
        # The whole model's mean hides a single stale matrix, but is all that some logs hold.
        by_matrix = any("max_grad_over_v" in row for row in logs.metrics)
        signal = "max_grad_over_v" if by_matrix else "grad_over_v"
        rows = [row for row in logs.metrics if signal in row and "update_rms" in row]
        if len(rows) <= UPDATE_HISTORY:
            return None
        steps, update, ratio = series(rows, "update_rms", signal)
        staleness = _trailing(ratio, STALE_WINDOW, 0.0).mean(axis=1)
        usual = np.median(_trailing(update, STALE_WINDOW, np.inf), axis=1)
        lull = np.fmin.reduce(_trailing(usual, LULL_REACH, np.inf), axis=1)
        is_unusual = update > UPDATE_JUMP * lull
        is_unusual[:UPDATE_HISTORY] = False
        if loss_step is None:
            is_unusual &= (staleness > VERY_STALE_RATIO) & (usual[-1] < STALLED_SHARE * lull)
        else:
            is_unusual &= (loss_step - SPIKE_REACH <= steps) & (steps <= loss_step)
            # A step's loss comes before its update. Bad batches swell the update too.
            is_first = (is_unusual & (steps < loss_step)).any()
            is_unusual &= is_first or bool(exam_at(logs, loss_step, Finding.WEIGHTS))
        if not (shows := is_unusual & (staleness > STALE_RATIO)).any():
            return None
        at = int(shows.argmax())
        worst = max(range(at - STALE_WINDOW + 1, at + 1), key=ratio.__getitem__)
        return self._evidence(
            logs, signal, steps[at], staleness[at], STALE_RATIO, lasts=loss_step is None,
            tensor=rows[worst].get("stalest"),
        )  # fmt: skip

    def risk(self, logs: Logs, evidence: Evidence) -> str:
        return f"an optimiser spike at step {evidence.step:,} has left the updates stalled"

    def cure(self, logs: Logs) -> Cure:
        beta2 = logs.header.number("optim.beta2", math.nan)
        words_by_override = {}
        if not logs.header.number("optim.clip", 0.0) > 0:
            words_by_override["optim.clip=1"] = "clip the gradient norm if the loop does not"
        if math.isnan(beta2):
            words_by_override["optim.beta2=0.95"] = "lower Adam's beta2"
        elif beta2 > LOWEST_BETA2:
            lower = max(min(0.95, 2 * beta2 - 1), LOWEST_BETA2)
            words_by_override[f"optim.beta2={lower:g}"] = f"lower Adam's beta2 to {lower:g}"
        if not words_by_override:
            eps = 100 * logs.header.number("optim.eps", 1e-8)
            words_by_override[f"optim.eps={eps:g}"] = f"raise Adam's eps to {eps:g}"
        return Cure(", and ".join(words_by_override.values()), " ".join(words_by_override))


def stuck_gradient(logs: Logs) -> Evidence | None:
    """Finds a loop whose gradient hardly changes between steps. No cause's cure mends that."""
    steps, update = series(logs.metrics, "update_rms")
    adam = logs.header.facts.optimizer
    has_momentum = logs.header.origin != "trainer" and adam and (adam.beta1 or 0) >= LEAST_MOMENTUM
    if not (
        has_momentum and len(steps) > LULL_REACH and (usual := np.median(update)) > STUCK_UPDATE
    ):
        return None
    return Evidence(
        CauseName.UNKNOWN, "update_rms", int(steps[0]), float(usual), STUCK_UPDATE,
        "check that the loop calls zero_grad() and takes a new batch at every step",
        detail="the gradient was nearly the same at every step",
    )  # fmt: skip


def _trailing(values: np.ndarray, size: int, filler: float) -> np.ndarray:
    """Returns a row for each value, holding the `size` values that end with it."""
    return sliding_window_view(np.concatenate([np.full(size - 1, filler), values]), size)
