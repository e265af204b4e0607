"""Puts the answer in words: which variant, which LR, on what budget, and what went wrong."""

from collections import Counter
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.analysis.runs import Run
from repro.analysis.verdict import UNSTABLE
from repro.curves.curve import Curve, paired_difference
from repro.curves.study import Panel, Study
from repro.iterables import group
from repro.text import listed


def is_unstable(run: Run) -> bool:
    return run.verdict is not None and run.verdict.name in UNSTABLE


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _safe_lr(curve: Curve) -> float | None:
    return curve.best_of(sorted(curve.points.keys() - curve.worst_verdicts.keys()))


def _trained(panel: Panel) -> dict[Curve, float]:
    """Returns the best loss of each complete curve that has an LR at which no seed failed."""
    return {
        curve: curve.best_loss.mean
        for curve in panel.curves
        if curve.best_loss and curve.whole_seeds
        if _safe_lr(curve)
    }


def _ranking(panel: Panel) -> list[Curve]:
    """Ranks the curves, least sensitive first.

    Empty if there are no rivals, or they share no grid.
    """
    # A model that never learns is insensitive too, so only those near the best loss compete.
    scored = {c: c.sensitivity.mean for c in _trained(panel) if c.sensitivity}
    scores = {curve: score for curve, score in scored.items() if curve.usable_lr(panel.ceiling)}
    if len(scored) < 2 or len({tuple(curve.sensitivity_lrs) for curve in scores}) > 1:
        return []
    return sorted(scores, key=lambda curve: scores[curve])


def choice(panel: Panel) -> Curve | None:
    trained = _trained(panel)
    return next(iter(_ranking(panel)), min(trained, key=lambda c: trained[c], default=None))


def advice(study: Study) -> list[str]:
    """Returns one recommendation, from the largest size that has one, and then its grounds."""
    chosen = [(panel, curve) for panel in study.panels if (curve := choice(panel))]
    if not chosen:
        return [_no_answer(study.curves)]
    panel, curve = chosen[-1]
    lines = [_headline(panel, curve), _grounds(panel, curve)]
    if len(study.panels) > 1:
        others = [f"{c.name} in {p.title}" for p, c in chosen if c.name != curve.name]
        agreement = " The other panels with a result agree." if len(chosen) > 1 else ""
        rest = f" Elsewhere the choice differs: {listed(others, 4)}." if others else agreement
        lines.append(f"This holds for {panel.title or 'the untitled panel'}.{rest}")
    return lines


def _no_answer(curves: list[Curve]) -> str:
    if all(curve.all_diverged for curve in curves):
        return "Nothing is usable: every finished run diverged. Try lower LRs."
    if any(curve.whole_seeds for curve in curves):
        return "Nothing can be recommended: every LR of the complete curves has a failed run."
    return "No curve is complete yet."


def _headline(panel: Panel, curve: Curve) -> str:
    safe = _safe_lr(curve) or 0.0
    text = f"Use {curve.name} with a learning rate of {safe:g}."
    if (usable := curve.usable_lr(panel.ceiling)) is None:
        return text
    if usable.at_least:
        text += f" It is still usable at {usable.lr:g}, the highest that was tried"
    else:
        text += f" It stays usable up to about {usable.lr:.2g}"
    # The mean over seeds can be usable where some of them fail.
    if failed := [lr for lr in curve.worst_verdicts if safe < lr <= usable.lr]:
        runs = [run for run in curve.runs if run.lr == min(failed)]
        count = sum(map(is_unstable, runs))
        text += f", but {count} of {_count(len(runs), 'seed')} failed at {min(failed):g}"
    return f"{text}."


def _grounds(panel: Panel, curve: Curve) -> str:
    trained, ranking = _trained(panel), _ranking(panel)
    best = min(trained, key=lambda other: trained[other])
    lowest = f"Lowest loss: {best.name} at LR {best.best_lr:g} ({trained[best]:.3f})."
    if not ranking or curve.sensitivity is None:
        return lowest
    text = (
        f"Of the variants that come within {panel.margin:g} nats of the lowest loss, it is the "
        f"least sensitive to the learning rate ({curve.sensitivity.mean:.3f})."
    )
    if best is not curve:
        text += f" Its own best loss is {trained[curve]:.3f}."
    if len(curve.whole_seeds) < 2:
        text += " One seed cannot tell close variants apart."
    elif ties := [other.name for other in ranking[1:] if not _clearly_above(other, curve)]:
        text += f" The seeds do not tell it apart from {listed(ties, 4)}."
    return f"{text} {lowest}"


def _clearly_above(curve: Curve, baseline: Curve) -> bool:
    difference = paired_difference(curve, baseline)
    return bool(difference and (difference.sensitivity.low or 0) > 0)


def budget(panel: Panel) -> str:
    """Describes the data, and how long each run trained."""
    runs = [run for curve in panel.curves for run in curve.runs]
    facts, settings = runs[0].facts, runs[0].settings
    lengths = [settings.get(f"train.{key}") for key in ("steps", "batch_size", "seq_len")]
    parts = []
    if facts.get("data"):
        parts.append(f"Data and tokenizer: {facts['data']}.")
    if facts.get("bigram_loss"):
        parts.append(f"A bigram model's loss on it is {facts['bigram_loss']:.2f}.")
    if all(isinstance(length, int) for length in lengths):
        steps, batch, tokens = (int(length or 0) for length in lengths)
        parts.append(
            f"Each run trains for {steps:,} steps of {batch} sequences of {tokens} tokens: "
            f"{steps * batch * tokens:,} tokens."
        )
    if not parts:
        sources = listed(list(dict.fromkeys(Path(run.source).name or "." for run in runs)))
        parts.append(f"From {sources}, where the data and the token budget are not recorded.")
    lrs, seeds = {run.lr for run in runs}, {run.seed for run in runs}
    span = " to ".join(dict.fromkeys(f"{lr:g}" for lr in (min(lrs), max(lrs))))
    parts.append(f"{_count(len(lrs), 'learning rate')} ({span}), {_count(len(seeds), 'seed')}.")
    return " ".join(parts)


def tally(runs: list[Run]) -> str:
    """Counts the same runs as the tables' last column."""
    judged = [run for run in runs if run.verdict]
    causes = Counter(cause_words(run.cause) for run in judged if is_unstable(run))
    were = "was" if causes.total() == 1 else "were"
    text = f"{causes.total():,} of {_count(len(judged), 'finished run')} {were} unstable"
    if causes:
        text += f" ({'; '.join(f'{cause}: {count:,}' for cause, count in causes.most_common())})"
    crashed = sum(run.status == "failed" for run in runs)
    return f"{text}. {_count(crashed, 'run')} crashed." if crashed else f"{text}."


def failures(curve: Curve) -> list[tuple[str, list[Run]]]:
    """Returns the runs worth opening, under a heading for each kind."""

    def heading(run: Run) -> str:
        if is_unstable(run):
            return f"unstable, {cause_words(run.cause)}"
        if run.cause:
            return f"stable, but with signs of trouble ({cause_words(run.cause)})"
        return "crashed" if run.status == "failed" else ""

    return [(heading(runs[0]), runs) for runs in group(curve.runs, heading) if heading(runs[0])]
