"""The causes of instability. Each is one class, with its sign, its words and its cure.

docs/diagnosis.md explains each threshold.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from repro.analysis.series import series
from repro.store.outcome import CauseName, Evidence
from repro.store.records import Header, Logs, Record
from repro.text import readable

LOGIT_FACTOR = 4.0
SATURATED_SHARE = 0.5
BEYOND_CAP = 4.0
# Where forcing large logits through a norm begins to hurt (Wortsman et al.).
HARMFUL_NORMED_LOGIT = 1e3
# QK-Clip acts after a step, so a probe can find a logit this many times its tau.
CLIP_OVERSHOOT = 3.0
LOG_Z_FACTOR = 3.0
# A signal that a pretrained checkpoint came with is a sign only once it has grown this many times.
INHERITED_GROWTH = 2.0
STARVED_SHARE_OF_PROBES = 0.5
UPDATE_JUMP = 1.75
STALE_RATIO = 1.5
# In logged steps. One rare token makes a matrix look stale for a single step.
STALE_WINDOW = 10
# The least and the most history in which the updates' lull is sought.
UPDATE_HISTORY, LULL_REACH = 20, 50
# Momentum carries a spike on, so the loss can take this many steps to show it.
SPIKE_REACH = 100
LOWEST_BETA2 = 0.8


class Cure(NamedTuple):
    """What to change against a cause, leaving out whatever the run has already."""

    words: str
    overrides: str
    """For `repro train`. Empty if the run has everything that would help."""
    otherwise: str = ""
    """Overrides for a model that cannot take the first ones."""


class Cause(ABC):
    """One reason why training fails. Defining a subclass adds it to CAUSES."""

    name: ClassVar[CauseName]
    words: ClassVar[str]
    letter: ClassVar[str]
    """Marks the cause in the page's grid of runs."""
    shows_in_one_probe: ClassVar[bool] = False
    """If so, the trainer looks for the sign as it goes, and keeps a snapshot when it shows."""
    is_event: ClassVar[bool] = False
    """An event is sought only just before the loss turned, and only in a model that was sound."""
    allows_recovery: ClassVar[bool] = False
    """Whether the loss can come back while the sign lasts."""
    lr_group: ClassVar[str | None] = None
    """The weights whose LR `repro cure` lowers, if the model cannot take the cure."""

    def __init_subclass__(cls) -> None:
        CAUSES[cls.name] = cls()

    @abstractmethod
    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        """Finds the first sign of this cause. `loss_step` is where the loss turned, if it did."""

    @abstractmethod
    def cure(self, logs: Logs) -> Cure: ...

    def doubt(self, logs: Logs, has_failed: bool) -> str:
        """Says why the sign is harmless in this run. Empty if it is not."""
        return ""

    def risk(self, logs: Logs, evidence: Evidence) -> str:
        """Sums up a sign that lasts."""
        return f"{self.words} by step {evidence.step:,}"

    def _evidence(
        self, logs: Logs, signal: str, step: float, value: float, threshold: float, **more: Any
    ) -> Evidence:
        cure = self.cure(logs)
        fits = logs.header.has_our_model and _reach_the_optimizer(cure.overrides, logs.header)
        advice = cure.overrides if cure.overrides and fits else cure.words
        return Evidence(self.name, signal, int(step), float(value), threshold, advice, **more)


CAUSES: dict[CauseName, Cause] = {}


def _reach_the_optimizer(overrides: str, header: Header) -> bool:
    """Tells whether they work, since a user's optimiser may have its own betas and eps."""
    takes = header.facts.optimizer.takes if header.facts.optimizer else None
    keys = {"betas": "optim.beta", "eps": "optim.eps"}
    return takes is None or all(name in takes or key not in overrides for name, key in keys.items())


def cause_words(name: str) -> str:
    return CAUSES[CauseName(name)].words if name in CAUSES else "cause unknown"


def inherited(header: Header, probes: Iterable[Record]) -> list[Record]:
    """Returns the probes of the model as someone's loop began with it, which may be pretrained."""
    is_foreign = header.origin == "recorder"
    return [*takewhile(lambda probe: is_foreign and probe["step"] <= 1, probes)]


def _outgrows_its_start(logs: Logs, signal: str, values: np.ndarray) -> np.ndarray:
    _, start = series(inherited(logs.header, logs.probes), signal)
    return ~(values <= INHERITED_GROWTH * start[0]) if len(start) else np.full(values.shape, True)


class AttentionLogitGrowth(Cause):
    """Attention logits grow until the softmax saturates, and heads stop learning."""

    name, words, letter = CauseName.ATTENTION_LOGIT_GROWTH, "attention logit growth", "A"
    shows_in_one_probe, allows_recovery, lr_group = True, True, "qk"

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        """Finds the first head that is both saturated and beyond the threshold.

        The probes decide whether heads collapsed. The training batches, if logged, say when.
        """
        facts = logs.header.facts
        steps, logit, shows, threshold = self.collapses(logs)
        if not (onset := _first_collapse(steps, logit, shows)):
            return None
        if logs.heads is not None:
            # Step n + 1 trains on the weights that the probe of step n saw.
            maps, cap = logs.heads[logs.heads["step"] <= onset[0] + 1], facts.attention_cap
            top = maps["max_logit"]
            found = _has_collapsed(
                top, cap * np.tanh(top / cap) if cap else top, maps["saturated"], threshold
            )
            onset = _first_collapse(maps["step"], top, found) or onset
        step, layer, head, value = onset
        ordinary = (steps < step) & ~(logit[:, layer, head] > threshold / LOGIT_FACTOR)
        return self._evidence(
            logs, "max_logit", step, value, threshold, layer=layer, head=head,
            lasts=bool(shows[-1].any()), calm_step=_last(steps[ordinary]),
        )  # fmt: skip

    @staticmethod
    def collapses(logs: Logs) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Returns the probes' steps, max logits and collapsed heads, and the threshold."""
        steps, logit, capped, saturated = series(
            logs.probes, "max_logit", "max_logit_capped", "saturated"
        )
        facts, threshold = logs.header.facts, math.inf
        if facts.head_dim and facts.seq_len:
            # A unit-gain norm bounds a logit by sqrt(D). Picking one of T keys takes a gap of ln T.
            threshold = LOGIT_FACTOR * math.sqrt(facts.head_dim) * math.log(facts.seq_len)
        shows = _has_collapsed(logit, capped, saturated, threshold)
        # A pretrained model can come with a few such heads, but not with half of them.
        if len(steps) and shows[0].mean() < 0.5:
            shows &= _outgrows_its_start(logs, "max_logit", logit)
        return steps, logit, shows, threshold

    def risk(self, logs: Logs, evidence: Evidence) -> str:
        steps, logit, shows, _ = self.collapses(logs)
        if not shows.any():
            return super().risk(logs, evidence)
        at = int(shows.sum(axis=(1, 2)).argmax())
        return (
            f"{shows[at].sum()} of {shows[at].size} heads collapsed by step {steps[at]:,} "
            f"(max logit {readable(np.nanmax(logit[at]))})"
        )

    def cure(self, logs: Logs) -> Cure:
        normalise = "normalise each head's queries and keys (QK-norm)"
        restrain = "freeze the QK-norm's gains or apply weight decay to them"
        words = f"{normalise}; if the model does already, {restrain}"
        if (is_normed := logs.header.facts.qk_normed) is not None:
            words = f"{restrain}, or lower the learning rate" if is_normed else normalise
        if (gain := logs.header.settings.get("norm.gain")) is not None:
            return Cure(words, "norm.gain=false" if gain else "")
        has_gains = any("qk_gain_max" in probe for probe in logs.probes[-1:])
        return Cure(words, "norm=layernorm norm.gain=false" if has_gains else "norm=layernorm")

    def doubt(self, logs: Logs, has_failed: bool) -> str:
        _, logit = series(logs.probes, "max_logit")
        held = min(CLIP_OVERSHOOT * logs.header.number("norm.tau", 0.0), HARMFUL_NORMED_LOGIT)
        is_clipped = logs.header.settings.get("norm.name") == "qk_clip"
        if is_clipped and not has_failed and not (logit[-1] > held).any():
            return "QK-Clip holds the logits near its tau"
        if logs.header.settings.get("norm.gain") and not (logit > HARMFUL_NORMED_LOGIT).any():
            return "under a QK-norm, removing logits of this size leaves most of the failure"
        return ""


class OptimizerSpike(Cause):
    """Adam's second moment lags behind a rising gradient, so the updates swell."""

    name, words, letter = CauseName.OPTIMIZER_SPIKE, "optimiser spike", "S"
    is_event = True

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        # The whole model's mean hides a single stale matrix, but is all that some logs hold.
        by_matrix = any("max_grad_over_v" in row for row in logs.metrics)
        signal = "max_grad_over_v" if by_matrix else "grad_over_v"
        rows = [row for row in logs.metrics if signal in row and "update_rms" in row]
        if loss_step is None or len(rows) <= UPDATE_HISTORY:
            return None
        steps, update, ratio = series(rows, "update_rms", signal)
        staleness = _trailing(ratio, STALE_WINDOW, 0.0).mean(axis=1)
        usual = np.median(_trailing(update, STALE_WINDOW, np.inf), axis=1)
        lull = np.fmin.reduce(_trailing(usual, LULL_REACH, np.inf), axis=1)
        shows = (staleness > STALE_RATIO) & (update > UPDATE_JUMP * lull)
        shows &= (loss_step - SPIKE_REACH <= steps) & (steps <= loss_step)
        shows[:UPDATE_HISTORY] = False
        if not shows.any():
            return None
        at = int(shows.argmax())
        worst = max(range(at - STALE_WINDOW + 1, at + 1), key=ratio.__getitem__)
        return self._evidence(
            logs, signal, steps[at], staleness[at], STALE_RATIO, lasts=False,
            tensor=rows[worst].get("stalest"),
        )  # fmt: skip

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


class OutputLogitDrift(Cause):
    """All output logits move away from 0 together, which the softmax does not resist."""

    name, words, letter = CauseName.OUTPUT_LOGIT_DRIFT, "output logit drift", "O"
    shows_in_one_probe = True

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        # The RMS is used because tokens can drift in opposite directions, and leave the mean at 0.
        steps, size, log_z, mean = series(logs.probes, "log_z_rms", "log_z", "output_logit_mean")
        if not (len(steps) and logs.header.facts.vocab_size):
            return None
        threshold = LOG_Z_FACTOR * math.log(logs.header.facts.vocab_size)
        # Logits that merely spread out raise log Z too. Drift takes their mean along with it.
        shows = (size > threshold) & (log_z - mean < size / 2)
        shows &= _outgrows_its_start(logs, "log_z_rms", size)
        if not shows.any():
            return None
        onset = int(shows.argmax())
        return self._evidence(
            logs, "log_z_rms", steps[onset], size[onset], threshold, lasts=bool(shows[-1]),
            calm_step=_last(steps[:onset]),
        )  # fmt: skip

    def cure(self, logs: Logs) -> Cure:
        words = "subtract the mean output embedding after each step, or add or strengthen a z-loss"
        z_loss = f"loss.z_loss={max(1e-4, 10 * logs.header.number('loss.z_loss', 0.0)):g}"
        is_centred = logs.header.settings.get("loss.center")
        return Cure(words, z_loss if is_centred else "loss.center=true", otherwise=z_loss)


class AdamEpsilon(Cause):
    """A layer's gradient falls below Adam's epsilon, which then shrinks its updates."""

    name, words, letter = CauseName.ADAM_EPSILON, "starvation by Adam's epsilon", "E"

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        if not (starved := self._first_starved(logs)):
            return None
        (onset, layer), (steps, over_eps, _) = starved, self._signals(logs)
        return self._evidence(
            logs, "grad_over_eps", steps[onset], over_eps[onset, layer], 1.0, layer=layer,
            calm_step=_last(steps[:onset]),
        )  # fmt: skip

    def cure(self, logs: Logs) -> Cure:
        """Takes eps four decades below the starved layer's gradient."""
        starved = self._first_starved(logs)
        over_eps = float(np.nanmedian(self._signals(logs)[1][:, starved[1]])) if starved else 1.0
        eps = logs.header.number("optim.eps", math.nan)
        if math.isnan(eps):
            return Cure("make Adam's eps at least 10,000 times smaller", "")
        smaller = f"1e{math.floor(math.log10(max(over_eps * eps, 1e-26))) - 4}"
        return Cure(f"lower Adam's eps to {smaller}", f"optim.eps={smaller}")

    def _signals(self, logs: Logs) -> tuple[np.ndarray, ...]:
        return series(logs.probes, "grad_over_eps", "update_rms")

    def _first_starved(self, logs: Logs) -> tuple[int, int] | None:
        """Returns the probe and the layer at which it began."""
        steps, over_eps, update = self._signals(logs)
        if not len(steps) or logs.header.settings.get("optim.name") == "muon":
            return None
        # Adam's update has this RMS on pure noise, and half of it once the gradient is down to eps.
        beta1 = logs.header.number("optim.beta1", 0.9)
        shows = (over_eps < 1) & (update < math.sqrt((1 - beta1) / (1 + beta1)) / 2)
        shows &= shows.mean(axis=0) >= STARVED_SHARE_OF_PROBES
        if not shows.any():
            return None
        onset = int(shows.any(axis=1).argmax())
        return onset, int(np.where(shows, over_eps, np.inf)[onset].argmin())


def _has_collapsed(
    logit: np.ndarray, capped: np.ndarray, saturated: np.ndarray, threshold: float
) -> np.ndarray:
    return (logit > threshold) & ((saturated > SATURATED_SHARE) | (logit / BEYOND_CAP > capped))


def _first_collapse(
    steps: np.ndarray, logit: np.ndarray, shows: np.ndarray
) -> tuple[int, int, int, float] | None:
    """Returns the first step with a collapsed head, and that head's layer, number and logit."""
    if not shows.any():
        return None
    at = int(shows.any(axis=(1, 2)).argmax())
    layer, head = np.unravel_index(np.where(shows[at], logit[at], 0).argmax(), logit.shape[1:])
    return int(steps[at]), int(layer), int(head), float(logit[at, layer, head])


def _trailing(values: np.ndarray, size: int, filler: float) -> np.ndarray:
    """Returns a row for each value, holding the `size` values that end with it."""
    return sliding_window_view(np.concatenate([np.full(size - 1, filler), values]), size)


def _last(steps: np.ndarray) -> int | None:
    return int(steps[-1]) if len(steps) else None
