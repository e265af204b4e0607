"""Names the cause of an instability from the probes. docs/diagnosis.md explains each threshold."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from repro.analysis import cures
from repro.analysis.evidence import Evidence, Logs
from repro.analysis.series import series
from repro.analysis.verdict import Verdict

LOGIT_FACTOR = 4.0
SATURATED_SHARE = 0.5
BEYOND_CAP = 4.0
# Where forcing large logits through a norm begins to hurt (Wortsman et al.).
HARMFUL_NORMED_LOGIT = 1e3
LOG_Z_FACTOR = 3.0
STARVED_SHARE_OF_PROBES = 0.5
UPDATE_JUMP = 1.75
STALE_RATIO = 1.5
# Both are this much stricter where no jump of the loss bears the sign out.
UNCONFIRMED_FACTOR = 1.5
# In logged steps. One rare token makes a matrix look stale for a single step.
STALE_WINDOW = 10
# The least and the most history in which the updates' lull is sought.
UPDATE_HISTORY, LULL_REACH = 20, 50
# Momentum carries a spike on, so the loss can take this many steps to show it.
SPIKE_REACH = 100


def attention_logit_growth(logs: Logs) -> Evidence | None:
    """The probes decide whether heads collapsed. The training batches, if logged, say when."""
    steps, logit, capped, saturated = series(
        logs.probes, "max_logit", "max_logit_capped", "saturated"
    )
    facts = logs.header["facts"]
    if not (len(steps) and facts.get("head_dim") and facts.get("seq_len")):
        return None
    # Unit-gain norms bound a logit by sqrt(D), and singling out one of T keys takes a gap of ln T.
    threshold = LOGIT_FACTOR * math.sqrt(facts["head_dim"]) * math.log(facts["seq_len"])
    shows = _has_collapsed(logit, capped, saturated, threshold)
    if not (onset := _first_collapse(steps, logit, shows)):
        return None
    if logs.heads is not None:
        # Step n + 1 trains on the weights that the probe of step n saw.
        maps, cap = logs.heads[logs.heads["step"] <= onset[0] + 1], facts.get("attention_cap")
        top = maps["max_logit"]
        found = _has_collapsed(
            top, cap * np.tanh(top / cap) if cap else top, maps["saturated"], threshold
        )
        onset = _first_collapse(maps["step"], top, found) or onset
    step, layer, head, value = onset
    ordinary = (steps < step) & ~(logit[:, layer, head] > threshold / LOGIT_FACTOR)
    return Evidence(
        "attention_logit_growth", "max_logit", step, value, threshold, cures.for_attention(logs),
        layer, head, lasts=bool(shows[-1].any()), calm_step=_last(steps[ordinary]),
    )  # fmt: skip


def _has_collapsed(
    logit: np.ndarray, capped: np.ndarray, saturated: np.ndarray, threshold: float
) -> np.ndarray:
    return (logit > threshold) & ((saturated > SATURATED_SHARE) | (logit / BEYOND_CAP > capped))


def _first_collapse(
    steps: np.ndarray, logit: np.ndarray, shows: np.ndarray
) -> tuple[int, int, int, float] | None:
    """The first step that shows it, and the layer, head and logit of the worst head there."""
    if not shows.any():
        return None
    at = int(shows.any(axis=(1, 2)).argmax())
    layer, head = np.unravel_index(np.where(shows[at], logit[at], 0).argmax(), logit.shape[1:])
    return int(steps[at]), int(layer), int(head), float(logit[at, layer, head])


def output_logit_drift(logs: Logs) -> Evidence | None:
    # The RMS, because tokens can drift in opposite directions and leave the mean near 0.
    steps, size, log_z, mean_logit = series(logs.probes, "log_z_rms", "log_z", "output_logit_mean")
    if not (len(steps) and logs.header["facts"].get("vocab_size")):
        return None
    threshold = LOG_Z_FACTOR * math.log(logs.header["facts"]["vocab_size"])
    # Logits that merely spread out raise log Z too. Drift takes their mean along with it.
    shows = (size > threshold) & (log_z - mean_logit < size / 2)
    if not shows.any():
        return None
    onset = int(shows.argmax())
    return Evidence(
        "output_logit_drift", "log_z_rms", int(steps[onset]), float(size[onset]), threshold,
        cures.for_drift(logs), lasts=bool(shows[-1]), calm_step=_last(steps[:onset]),
    )  # fmt: skip


def adam_epsilon(logs: Logs) -> Evidence | None:
    steps, over_eps, update = series(logs.probes, "grad_over_eps", "update_rms")
    if not len(steps) or logs.header["settings"].get("optim.name") == "muon":
        return None
    # Adam's update has this RMS on pure noise, and half of it once the gradient is down to eps.
    beta1 = logs.setting("optim.beta1", 0.9)
    shows = (over_eps < 1) & (update < math.sqrt((1 - beta1) / (1 + beta1)) / 2)
    starved = shows.mean(axis=0) >= STARVED_SHARE_OF_PROBES
    if not starved.any():
        return None
    onset = int((shows & starved).any(axis=1).argmax())
    layer = int(np.where(shows & starved, over_eps, np.inf)[onset].argmin())
    cure = cures.for_epsilon(logs, float(np.nanmedian(over_eps[:, layer])))
    return Evidence(
        "adam_epsilon", "grad_over_eps", int(steps[onset]), float(over_eps[onset, layer]), 1.0,
        cure, layer, calm_step=_last(steps[:onset]),
    )  # fmt: skip


def optimizer_spike(logs: Logs, loss_step: int | None) -> Evidence | None:
    """The first time, in reach of `loss_step` if given, that updates swell on a stale moment."""
    # The whole model's mean is all that older logs hold. It hides a single stale matrix.
    by_matrix = any("max_grad_over_v" in row for row in logs.metrics)
    signal = "max_grad_over_v" if by_matrix else "grad_over_v"
    rows = [row for row in logs.metrics if signal in row and "update_rms" in row]
    if len(rows) <= UPDATE_HISTORY:
        return None
    steps, update, ratio = series(rows, "update_rms", signal)
    staleness = _trailing(ratio, STALE_WINDOW, 0.0).mean(axis=1)
    usual = np.median(_trailing(update, STALE_WINDOW, np.inf), axis=1)
    lull = np.fmin.reduce(_trailing(usual, LULL_REACH, np.inf), axis=1)
    strictness = UNCONFIRMED_FACTOR if loss_step is None else 1.0
    threshold = strictness * STALE_RATIO
    shows = (staleness > threshold) & (update > strictness * UPDATE_JUMP * lull)
    shows[:UPDATE_HISTORY] = False
    if loss_step is not None:
        shows &= (loss_step - SPIKE_REACH <= steps) & (steps <= loss_step)
    if not shows.any():
        return None
    at = int(shows.argmax())
    worst = max(range(at - STALE_WINDOW + 1, at + 1), key=ratio.__getitem__)
    return Evidence(
        "optimizer_spike", signal, int(steps[at]), float(staleness[at]), threshold,
        cures.for_spike(logs), lasts=False, tensor=rows[worst].get("stalest"),
    )  # fmt: skip


def _trailing(values: np.ndarray, size: int, filler: float) -> np.ndarray:
    """A row for each value: the `size` values that end with it."""
    return sliding_window_view(np.concatenate([np.full(size - 1, filler), values]), size)


def _last(steps: np.ndarray) -> int | None:
    return int(steps[-1]) if len(steps) else None


Sign = Callable[[Logs], Evidence | None]
FORWARD_SIGNS: tuple[Sign, ...] = (attention_logit_growth, output_logit_drift)


def diagnose(logs: Logs, verdict: Verdict) -> tuple[str, list[Evidence]]:
    """The cause ("" if there is nothing to explain), and all evidence in order of onset.

    The cause is that of the first evidence without a `doubt`.
    """
    troubled = verdict.name != "stable"
    found = [
        replace(evidence, doubt=_doubt(evidence, sign, logs, verdict))
        for sign in (*FORWARD_SIGNS, adam_epsilon)
        if (evidence := sign(logs)) and (troubled or evidence.lasts)
    ]
    spike = optimizer_spike(logs, verdict.step) if troubled and verdict.step is not None else None
    # A model that is already broken jolts the optimiser too.
    if spike and not any(e.lasts and not e.doubt and e.step <= spike.step for e in found):
        found.append(spike)
    if verdict.step is not None:
        found = [replace(e, lead=verdict.step - e.step) for e in found]
    found.sort(key=lambda e: e.step)
    return next((e.cause for e in found if not e.doubt), "unknown" if troubled else ""), found


def _doubt(evidence: Evidence, sign: Sign, logs: Logs, verdict: Verdict) -> str:
    if sign is attention_logit_growth and logs.header["settings"].get("norm.gain"):
        _, logit = series(logs.probes, "max_logit")
        if not (logit > HARMFUL_NORMED_LOGIT).any():
            return "under a QK-norm, removing logits of this size leaves most of the failure"
    if (turned := verdict.step) is None:
        return ""
    if evidence.calm_step is not None and evidence.calm_step >= turned:
        return "it began after the loss had turned"
    if not evidence.lasts:
        earlier = sum(probe["step"] <= turned - SPIKE_REACH for probe in logs.probes)
        if not sign(replace(logs, probes=logs.probes[max(0, earlier - 1) :])):
            return "it had passed long before the loss turned"
    elif verdict.name == "spiked" and sign is not attention_logit_growth:
        return "the loss came back while it lasted"
    return ""
