"""What to change against each cause, leaving out whatever the run has already."""

import math

from repro.analysis.evidence import Logs

LOWEST_BETA2 = 0.8


def for_attention(logs: Logs) -> str:
    settings, facts = logs.header["settings"], logs.header["facts"]
    if logs.is_outside:
        normalise = "normalise each head's queries and keys (QK-norm)"
        restrain = "freeze the QK-norm's gains or apply weight decay to them"
        if facts.get("qk_normed") is None:
            return f"{normalise}; if the model does already, {restrain}"
        return f"{restrain}, or lower the learning rate" if facts["qk_normed"] else normalise
    if settings.get("norm.gain"):
        return "norm.gain=false"
    has_gains = any("qk_gain_max" in probe for probe in logs.probes[-1:])
    return "norm=layernorm norm.gain=false" if has_gains else "norm=layernorm"


def for_drift(logs: Logs) -> str:
    if logs.is_outside:
        return "subtract the mean output embedding after each step, or add or strengthen a z-loss"
    if not logs.header["settings"].get("loss.center"):
        return "loss.center=true"
    return f"loss.z_loss={max(1e-4, 10 * logs.setting('loss.z_loss', 0.0)):g}"


def for_epsilon(logs: Logs, grad_over_eps: float) -> str:
    eps = logs.setting("optim.eps", math.nan if logs.is_outside else 1e-8)
    if math.isnan(eps):
        return "make Adam's eps at least 10,000 times smaller"
    smaller = f"1e{math.floor(math.log10(max(grad_over_eps * eps, 1e-26))) - 4}"
    return f"lower Adam's eps to {smaller}" if logs.is_outside else f"optim.eps={smaller}"


def for_spike(logs: Logs) -> str:
    beta2, clips = logs.setting("optim.beta2", math.nan), logs.setting("optim.clip", 0.0) > 0
    lower = 0.95 if math.isnan(beta2) else max(min(0.95, 2 * beta2 - 1), LOWEST_BETA2)
    # Each remedy as an override, and in words.
    remedies = {}
    if not clips:
        remedies["optim.clip=1"] = "clip the gradient norm if the loop does not"
    if not beta2 <= LOWEST_BETA2:
        target = "" if math.isnan(beta2) else f" to {lower:g}"
        remedies[f"optim.beta2={lower:g}"] = f"lower Adam's beta2{target}"
    if not remedies:
        eps = 100 * logs.setting("optim.eps", 1e-8)
        remedies[f"optim.eps={eps:g}"] = f"raise Adam's eps to {eps:g}"
    return ", and ".join(remedies.values()) if logs.is_outside else " ".join(remedies)
