"""What is worth trying on a run, most telling first, so that a budget cuts from the end."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from repro.analysis import cures
from repro.analysis.series import series
from repro.config.arguments import signature
from repro.config.overrides import changed
from repro.cure.case import Case, best_of, stored_settings
from repro.errors import UserError
from repro.model.build import variant_class
from repro.model.interface import Anatomy
from repro.sweep.costs import counts

GROUPS = {
    "qk": "q and k", "vo": "v and out", "mlp": "the MLPs", "gain": "the gains",
    "embedding": "the embedding", "head": "the head",
}  # fmt: skip
GUARDS = ("update_clip", "zclip", "skip_steps")
# More decay forgets a weight this many times in a run, and takes at most this share in a step.
DECAY_LIFETIMES, MOST_DECAY = 5, 0.1
LEAST_WARMUP, MOST_WARMUP = 0.25, 0.5
ATTENTION, SPIKE = "attention_logit_growth", "optimizer_spike"


@dataclass(frozen=True)
class Remedy:
    purpose: str
    overrides: tuple[str, ...]
    cause: str = ""
    """Whose cure it is, if anyone's."""


def from_the_start(case: Case) -> list[Remedy]:
    optim, of_causes = case.config.optim, _of_causes(case)
    warmup = min(max(LEAST_WARMUP, 2 * optim.warmup), MOST_WARMUP)
    general = _more_decay(case)
    if warmup > optim.warmup:
        general.append(Remedy("a longer warm-up", (f"optim.warmup={warmup:g}",)))
    general = _fitting(case, general)
    own = [remedy for remedy in of_causes if remedy.cause == case.run.cause]
    together = tuple(override for remedy in (*own, *general) for override in remedy.overrides)
    guards = [Remedy("a guard", (f"optim.{name}=true",)) for name in GUARDS]
    groups = [
        Remedy(f"a lower LR for {words}", (_lower_group(case, group),))
        for group, words in GROUPS.items()
        if _anatomy(case).lr_groups[group]
    ]
    combined = Remedy("several at once", together)
    return _fitting(case, [*of_causes, *general, combined, *groups, *guards])


def in_mid_run(case: Case, batches_to_skip: int) -> list[Remedy]:
    """None adds a weight, or needs a history that the run did not keep."""
    config, shown = case.config, {item.cause for item in case.run.evidence} - {ATTENTION}
    remedies = [remedy for remedy in _of_causes(case) if remedy.cause in shown]
    remedies.append(Remedy("a lower LR", (f"optim.lr={config.optim.lr * _lr_factor(case):.3g}",)))
    if not config.arch.factory:
        # A quarter of the logit that counts as a sign.
        limit = round(math.sqrt(config.model.head_dim) * math.log(config.train.seq_len))
        if config.norm["name"] == "none" and not config.norm.get("cap"):
            remedies.append(Remedy("QK-clip", ("norm=qk_clip", f"norm.tau={limit}")))
        variant: type = variant_class(config)
        takes_cap = "cap" in signature(variant)[0]
        if takes_cap and limit < (config.norm.get("cap") or math.inf):
            remedies.append(Remedy("a cap on attention logits", (f"++norm.cap={limit}",)))
    remedies += _more_decay(case)
    _, norms = series(case.logs.metrics, "grad_norm")
    usual = float(np.median(norms[np.isfinite(norms)])) if np.isfinite(norms).any() else 1.0
    clip = min(usual, (config.optim.clip or math.inf) / 2)
    skipped = config.train.skip_batches + batches_to_skip
    remedies += [
        Remedy("tighter clipping", (f"optim.clip={clip:.2g}",)),
        Remedy("other batches", (f"train.skip_batches={skipped}",)),
    ]
    return _fitting(case, remedies)


def _of_causes(case: Case) -> list[Remedy]:
    """The named cause's cure, then those of its other signs, then the controls."""
    # A user's model gets its cures in words, unless it passes for ours.
    header = {**case.logs.header, "facts": {**case.logs.header["facts"], "external": False}}
    logs = replace(case.logs, header=header)
    starved = [item.value for item in case.run.evidence if item.cause == "adam_epsilon"]
    found = {
        ATTENTION: cures.for_attention(logs),
        SPIKE: cures.for_spike(logs),
        "output_logit_drift": cures.for_drift(logs),
        "adam_epsilon": cures.for_epsilon(logs, min(starved, default=1.0)),
    }
    if case.config.arch.factory:  # nothing can put a norm into it
        found[ATTENTION] = _lower_group(case, "qk") if _anatomy(case).qk else ""
    else:
        found |= {item.cause: item.cure for item in case.run.evidence}
        if case.config.norm.get("gain") is False:  # its logits are bounded already
            found[ATTENTION] = ""
    if _anatomy(case).head is None:
        found["output_logit_drift"] = f"loss.z_loss={max(1e-4, 10 * case.config.loss.z_loss):g}"
    shown = {item.cause for item in case.run.evidence}
    order = sorted(found, key=lambda cause: (cause != case.run.cause, cause not in shown))
    return _fitting(
        case,
        (
            Remedy(f"{'cure' if c in shown else 'control'}: {c}", tuple(found[c].split()), c)
            for c in order
        ),
    )


def _more_decay(case: Case) -> list[Remedy]:
    optim = case.config.optim
    per_step = optim.lr if optim.decay == "coupled" else 1.0
    shrink = max(10 * optim.weight_decay * per_step, DECAY_LIFETIMES / case.config.train.steps)
    decay = float(f"{min(shrink, MOST_DECAY) / per_step:.2g}")
    more = Remedy("more decay", (f"optim.weight_decay={decay:g}",))
    return [more] if decay > optim.weight_decay else []


def _lr_factor(case: Case) -> float:
    """Down to the LR of the sweep's best run, or else to a tenth."""
    best = best_of(case.peers)
    ratio = stored_settings(best)["optim.lr"] / case.config.optim.lr if best else 1.0
    return float(ratio) if ratio <= 0.5 else 0.1


def _lower_group(case: Case, group: str) -> str:
    return f"optim.{group}_lr_factor={case.config.optim.lr_factor(group) * _lr_factor(case):.2g}"


def _anatomy(case: Case) -> Anatomy:
    return counts(case.config, case.cell.corpus.vocab_size).anatomy


def _fitting(case: Case, remedies: Iterable[Remedy]) -> list[Remedy]:
    """Without those that are on already, repeat another, or clash with the run's settings."""

    def new_ones() -> Iterator[Remedy]:
        seen = [case.config]
        for remedy in remedies:
            try:
                config = changed(case.config, remedy.overrides)
            except UserError:
                continue
            if config not in seen:
                seen.append(config)
                yield remedy

    return list(new_ones())
