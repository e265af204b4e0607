"""The answer in words: which variant, which LR, and what went wrong where."""

from collections import defaultdict

from repro.analysis.curves import Curve, paired_difference
from repro.analysis.study import Panel
from repro.report.tables import UNSTABLE

CAUSE_WORDS = {
    "attention_logit_growth": "attention logit growth",
    "output_logit_drift": "output logit drift",
    "adam_epsilon": "starved by Adam's epsilon",
    "optimizer_spike": "optimiser spike",
    "unknown": "no known sign",
}


def recommendation(panel: Panel) -> str:
    trained = {c: c.best_loss.mean for c in panel.curves if c.best_loss and c.whole_seeds}
    if not trained and any(curve.all_diverged for curve in panel.curves):
        return "Nothing is usable: every finished run diverged. Try lower LRs."
    if not trained:
        return "No curve is complete yet."
    best = min(trained, key=lambda curve: trained[curve])
    text = f"Lowest loss: {best.name} at LR {best.best_lr:g} ({trained[best]:.3f})."
    # A model that never learns is insensitive too, so only those near the best loss compete.
    scores = {
        c: c.sensitivity.mean for c in trained if c.sensitivity and c.usable_lr(panel.ceiling)
    }
    if len(panel.curves) < 2 or not scores or len({tuple(c.sensitivity_lrs) for c in scores}) > 1:
        return text
    calmest, *others = sorted(scores, key=lambda curve: scores[curve])
    text += (
        f" Least sensitive of the usable variants: {calmest.name} ({scores[calmest]:.3f}), whose "
        f"largest usable LR is {calmest.usable_lr(panel.ceiling)}."
    )
    if len(calmest.whole_seeds) < 2:
        return text + " One seed cannot tell close variants apart."
    if ties := [other.name for other in others if not _clearly_above(other, calmest)]:
        text += f" The seeds do not tell it apart from {'; '.join(ties)}."
    return text


def _clearly_above(curve: Curve, baseline: Curve) -> bool:
    difference = paired_difference(curve, baseline)
    return bool(difference and (difference.sensitivity.low or 0) > 0)


def troubles(panel: Panel) -> list[str]:
    lines = []
    for curve in panel.curves:
        lrs_by_cause = defaultdict(list)
        for run in curve.runs:
            if run.cause or (run.verdict and run.verdict.name in UNSTABLE):
                lrs_by_cause[CAUSE_WORDS.get(run.cause, "unstable")].append(run.lr)
        parts = [
            f"{cause} in {len(lrs)} run{'s' * (len(lrs) > 1)}, from LR {min(lrs):g}"
            for cause, lrs in lrs_by_cause.items()
        ]
        if parts:
            lines.append(f"{curve.name}: {'; '.join(parts)}.")
    return lines
