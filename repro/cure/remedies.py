"""Lists the changes worth trying on a run.

The most telling come first, as a budget cuts from the end.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.causes import CAUSES, AttentionLogitGrowth
from repro.analysis.series import series
from repro.config.arguments import signature
from repro.config.overrides import with_overrides
from repro.config.schema import Config
from repro.cure.case import Case, best_of, stored_settings
from repro.custom.optimizer_check import check_optimizer
from repro.custom.summary import summarise
from repro.errors import UserError
from repro.model.build import variant_class
from repro.model.interface import ModelParts
from repro.sweep.checks import check_settings

GROUPS = {
    "qk": "q and k", "vo": "v and out", "mlp": "the MLPs", "gain": "the gains",
    "embedding": "the embedding", "head": "the head",
}  # fmt: skip
GUARDS = ("update_clip", "zclip", "skip_steps")
# More decay forgets a weight this many times in a run, and takes at most this share in a step.
DECAY_LIFETIMES, MOST_DECAY = 5, 0.1
LEAST_WARMUP, MOST_WARMUP = 0.25, 0.5


@dataclass(frozen=True)
class Remedy:
    """A change to try, as overrides, and what it is meant to show."""

    purpose: str
    overrides: tuple[str, ...]
    cause: str = ""
    """Whose cure it is, if anyone's."""


def from_the_start(case: Case) -> list[Remedy]:
    """Lists the remedies for training the run again from step 0."""
    optim, of_causes = case.config.optim, _of_causes(case)
    warmup = min(max(LEAST_WARMUP, 2 * optim.warmup), MOST_WARMUP)
    general = _more_decay(case)
    if warmup > optim.warmup:
        general.append(Remedy("a longer warm-up", (f"optim.warmup={warmup:g}",)))
    general = _applicable(case, general)
    blamed = {item.cause for item in case.run.evidence if not item.doubt}
    own = [remedy for remedy in of_causes if remedy.cause in blamed]
    together = tuple(override for remedy in (*own, *general) for override in remedy.overrides)
    guards = [Remedy("a guard", (f"optim.{name}=true",)) for name in GUARDS]
    groups = [
        Remedy(f"a lower LR for {words}", (_lower_group(case, group),))
        for group, words in GROUPS.items()
        if _parts(case).lr_groups[group]
    ]
    combined = Remedy("several at once", together)
    return _applicable(case, [*of_causes, *general, combined, *groups, *guards])


def in_mid_run(case: Case, batches_to_skip: int) -> list[Remedy]:
    """Lists the remedies for a rescue.

    None adds a weight, or needs a history that the run lacks.
    """
    # A QK-norm cannot be added in mid-run. QK-clip and a cap stand in for it below.
    config, shown = case.config, {e.cause for e in case.run.evidence} - {AttentionLogitGrowth.name}
    remedies = [remedy for remedy in _of_causes(case, in_mid_run=True) if remedy.cause in shown]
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
    return _applicable(case, remedies)


def _of_causes(case: Case, in_mid_run: bool = False) -> list[Remedy]:
    """Lists every cause's cure: the named cause's, those of its other signs, then the controls."""
    shown, remedies = {item.cause for item in case.run.evidence}, []
    # No part can be added to a model in mid-run, or to one that is not ours.
    is_fixed, groups = in_mid_run or case.config.arch.factory, _parts(case).lr_groups
    for name in sorted(CAUSES, key=lambda name: (name != case.run.cause, name not in shown)):
        cause = CAUSES[name]
        cure = cause.cure(case.logs)
        lower_lr = " ".join(_lower_group(case, group) for group in cause.lr_groups if groups[group])
        options = (tuple(text.split()) for text in (cure.overrides, cure.otherwise or lower_lr))
        usable = (x for x in options if x and not (is_fixed and x[0].startswith("arch.")))
        overrides = next((option for option in usable if _changed_config(case, option)), ())
        remedies.append(
            Remedy(f"{'cure' if name in shown else 'control'}: {name}", overrides, name)
        )
    return _applicable(case, remedies)


def _more_decay(case: Case) -> list[Remedy]:
    optim = case.config.optim
    per_step = optim.lr if optim.decay == "coupled" else 1.0
    shrink = max(10 * optim.weight_decay * per_step, DECAY_LIFETIMES / case.config.train.steps)
    decay = float(f"{min(shrink, MOST_DECAY) / per_step:.2g}")
    more = Remedy("more decay", (f"optim.weight_decay={decay:g}",))
    return [more] if decay > optim.weight_decay else []


def _lr_factor(case: Case) -> float:
    """Returns the factor that takes the LR down to that of the sweep's best run, or else 0.1."""
    best = best_of(case.peers)
    ratio = stored_settings(best)["optim.lr"] / case.config.optim.lr if best else 1.0
    return float(ratio) if ratio <= 0.5 else 0.1


def _lower_group(case: Case, group: str) -> str:
    return f"optim.{group}_lr_factor={case.config.optim.lr_factor(group) * _lr_factor(case):.2g}"


def _parts(case: Case) -> ModelParts:
    return summarise(case.config, case.cell.corpus.vocab_size).parts


def _applicable(case: Case, remedies: Iterable[Remedy]) -> list[Remedy]:
    """Drops the remedies that are on already, repeat another, or clash with the run's settings."""
    seen, kept = [case.config], []
    for remedy in remedies:
        if (config := _changed_config(case, remedy.overrides)) and config not in seen:
            seen.append(config)
            kept.append(remedy)
    return kept


def _changed_config(case: Case, overrides: Sequence[str]) -> Config | None:
    """Returns the run's config with these overrides, or None if it cannot take them."""
    try:
        config = with_overrides(case.config, overrides)
        check_settings(config, case.cell.corpus.vocab_size)
        check_optimizer(config, case.cell.corpus.vocab_size)
    except UserError:
        return None
    return config
