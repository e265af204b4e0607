"""The causes that build up over many steps, and the list of all. events.py has the others."""

import math

import numpy as np

from repro.analysis.cause import Cause, Cure, last_of
from repro.analysis.events import BadBatch, LrJump, Numerics, OptimizerSpike
from repro.analysis.series import series
from repro.store.outcome import CauseName, Evidence
from repro.store.records import Logs
from repro.text import readable

LOGIT_FACTOR = 4.0
SATURATED_SHARE = 0.5
BEYOND_CAP = 4.0
# Where forcing large logits through a norm begins to hurt (Wortsman et al.).
HARMFUL_NORMED_LOGIT = 1e3
# QK-Clip acts after a step, so a probe can find a logit this many times its tau.
CLIP_OVERSHOOT = 3.0
# The stream's growth for each layer. A decade less is ordinary, and a decade more is a risk.
RESIDUAL_FACTOR, RESIDUAL_DECADE = 250.0, 10.0
LOG_Z_FACTOR = 3.0
# A signal that a pretrained checkpoint came with is a sign only once it has grown this many times.
INHERITED_GROWTH = 2.0
STARVED_SHARE_OF_PROBES = 0.5


def _outgrows_its_start(logs: Logs, signal: str, values: np.ndarray) -> np.ndarray:
    """A model that is not ours may come trained. Some loops probe only after their first step."""
    steps, start = series(logs.probes[:1], signal)
    if logs.header.has_our_model or not (len(steps) and steps[0] <= 1):
        return np.full(values.shape, True)
    return ~(values <= INHERITED_GROWTH * start[0])


class AttentionLogitGrowth(Cause):
    """Attention logits grow until the softmax saturates, and heads stop learning."""

    name, words, letter = CauseName.ATTENTION_LOGIT_GROWTH, "attention logit growth", "A"
    shows_in_one_probe, allows_recovery, lr_groups = True, True, ("qk",)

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
            lasts=bool(shows[-1].any()), calm_step=last_of(steps[ordinary]),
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
        # If half of the heads have collapsed after one step, that step is likelier to blame.
        if len(steps) and (steps[0] == 0 or shows[0].mean() < 0.5):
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
        is_normed = logs.header.settings.get("norm.gain") or logs.header.facts.qk_normed
        if is_normed and not (logit > HARMFUL_NORMED_LOGIT).any():
            return "under a QK-norm, removing logits of this size leaves most of the failure"
        return ""


class ResidualGrowth(Cause):
    """Branches write so much to the residual stream that the tokens' embeddings are lost in it."""

    name, words, letter = CauseName.RESIDUAL_GROWTH, "residual growth", "R"
    shows_in_one_probe, lr_groups = True, ("vo", "mlp")

    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        steps, size, threshold = self._sizes(logs)
        if not (size > threshold).any():
            return None
        shows = np.fmax.reduce(size, axis=1) > threshold
        onset = int(shows.argmax())
        layer = int(np.nanargmax(size[onset]))
        is_ordinary = (size[:onset] <= threshold / RESIDUAL_DECADE).all(axis=1)
        return self._evidence(
            logs, "activation_rms", steps[onset], size[onset, layer], threshold, layer=layer,
            lasts=bool(shows[-1]), calm_step=last_of(steps[:onset][is_ordinary]),
        )  # fmt: skip

    @staticmethod
    def _sizes(logs: Logs) -> tuple[np.ndarray, np.ndarray, float]:
        steps, size = series(logs.probes, "activation_rms")
        if not len(steps):
            return steps, size, math.inf
        # A branch reads a normed input, so each layer may add about 1, however small the start.
        return steps, size, RESIDUAL_FACTOR * size.shape[1] * float(np.fmax.reduce([1, *size[0]]))

    def doubt(self, logs: Logs, has_failed: bool) -> str:
        _, size, threshold = self._sizes(logs)
        if not has_failed and not (size[-1] > RESIDUAL_DECADE * threshold).any():
            return "a stream of this size often costs less than the margin"
        return ""

    def cure(self, logs: Logs) -> Cure:
        lower = "lower the LR of the matrices that write to the stream: v, out and the MLPs"
        if logs.header.settings.get("arch.norm_place") == "both":
            return Cure(lower, "")
        return Cure(f"{lower}; or put a norm on each branch's output", "arch.norm_place=both")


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
            calm_step=last_of(steps[:onset]),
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
            calm_step=last_of(steps[:onset]),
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
        shows &= over_eps > 0  # no eps is small enough for a gradient of 0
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


# Of two signs that begin at the same step, the one that comes first here led to the other.
CAUSES: dict[CauseName, Cause] = {
    cause.name: cause
    for cause in (
        Numerics(), BadBatch(), LrJump(), OptimizerSpike(), AttentionLogitGrowth(),
        ResidualGrowth(), OutputLogitDrift(), AdamEpsilon(),
    )
}  # fmt: skip


def cause_words(name: str) -> str:
    return CAUSES[CauseName(name)].words if name in CAUSES else "cause unknown"
