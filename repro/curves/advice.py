"""Puts the answer in words: which variant, which LR, on what budget, and what went wrong."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.analysis.runs import Run
from repro.curves.axes import group_settings, place, setting_labels, setting_name
from repro.curves.choice import Choice, Option, choose, widest_of
from repro.curves.curve import Curve, Estimate, gap_error
from repro.curves.study import Panel, Study
from repro.curves.trends import Trend
from repro.iterables import group
from repro.text import counted, listed

MAX_NAMED = 4
MAX_PANELS_ADVISED = 12
# More seeds than this are not worth asking for.
MAX_SEEDS = 12
SAME_LOSS = 1e-6


def advice(study: Study) -> list[str]:
    """Returns the advice for one panel and its grounds, and then a line for each other panel."""
    main = study.panels[advised_panel(study)]
    headline, *grounds = panel_advice(main)
    if len(study.panels) == 1:
        return [headline, *grounds]
    others = [panel for panel in study.panels if panel is not main][-MAX_PANELS_ADVISED:]
    return [
        f"{main.title or 'Untitled panel'}: {headline}",
        *filter(None, [for_a_larger_model(study)]),
        *grounds,
        *(f"{panel.title or 'Untitled panel'}: {panel_advice(panel)[0]}" for panel in others),
    ]


def advised_panel(study: Study) -> int:
    """Returns the position of the largest size at which something trained."""
    learned = (at for at, p in enumerate(study.panels) if any(c.has_learned for c in p.ranked))
    return max(learned, default=0)


def panel_advice(panel: Panel) -> list[str]:
    """Returns a headline, and then its grounds."""
    if (choice := choose(panel)) is None:
        return [_no_answer(panel.curves)]
    first, *others = choice.tied
    if others:
        headline = _tie(choice)
    else:
        variant = f"the variant {first.curve.title} with " if len(panel.ranked) > 1 else ""
        headline = f"Use {variant}a learning rate of {first.lr:g}. {_reach(first)}"
    return [headline, *_grounds(choice)]


def for_a_larger_model(study: Study) -> str:
    """Says what to use beyond the largest size. Empty unless a leader has several sizes."""
    # A curve that is alone at the largest size has beaten nothing there.
    contest = max(reversed(study.panels), key=lambda panel: len(panel.ranked))
    if (choice := choose(contest)) is None:
        return ""
    sized = [curve for curve in study.curves if curve.is_swept and "size" in place(curve)]
    families = {curve: same for same in group_settings(sized, ["size"]) for curve in same}
    trends = {o: Trend.of_best(families.get(o.curve, [])) for o in choice.tied}
    if not (options := [option for option in choice.tied if "size" in trends[option].axes]):
        return ""

    def holds(option: Option) -> bool:
        return bool(trends[option].transfers("size"))

    option = max(options, key=lambda option: (holds(option), option.decades))
    name = option.curve.user_label or setting_name(setting_labels(families[option.curve], ["size"]))
    if holds(option):
        return (
            f"For a larger model, use {name} with a learning rate of {option.lr:g}: its best LR "
            "holds at every size."
        )
    moves = "may move" if trends[option].transfers("size") is None else "moves"
    return (
        f"For a larger model, use {name}. Its best LR {moves} with the size, so take that from "
        "`repro forecast --size`."
    )


def _tie(choice: Choice) -> str:
    """Names the leader first. Of curves that tie, that with the widest range is the safest."""
    tied, names = choice.tied, [option.curve.title for option in choice.tied]
    if len({option.lr for option in tied}) == 1:
        use = f"{listed(names, MAX_NAMED)}, with a learning rate of {tied[0].lr:g}"
    else:
        use = listed([f"{o.curve.title} at LR {o.lr:g}" for o in tied], MAX_NAMED)
    widest, loss = widest_of(tied), tied[0].loss
    if all(o.loss - loss < SAME_LOSS and o.decades == widest.decades for o in tied):
        return f"Use any of the variants {use}. Their results are the same, so seeds cannot help."
    leads = f"The variant {names[0]} leads in loss"
    leads += "" if widest is tied[0] else f", and {widest.curve.title} in usable range"
    return f"Use any of the variants {use}. {leads}, but within the noise. {_more_seeds(choice)}"


def _more_seeds(choice: Choice) -> str:
    """Says whether more seeds could separate the first and the last of a tie."""
    first, last = choice.tied[0], choice.tied[-1]
    if first.curve.noise.level is not None:
        return "Three seeds would measure that noise, and may separate them."
    gap = last.loss - first.loss
    if gap * math.sqrt(MAX_SEEDS) > choice.clear_gap:
        seeds = max(last.seeds + 1, math.ceil((choice.clear_gap / gap) ** 2))
        return f"If their gap of {gap:.3f} nats is real, about {seeds} seeds would show it."
    if first.seeds == 2:  # two seeds say so little of the noise that the clear gap is far too wide
        return "A third seed would measure that noise better, and may separate them."
    return (
        f"They lie within {gap:.3f} nats, so even {MAX_SEEDS} seeds are unlikely to separate them."
    )


def _variants_are(curves: list[Curve]) -> str:
    """Says "variant", since a bare "none" would read as "no variant"."""
    names = listed([curve.title for curve in curves])
    return f"The variant {names} is" if len(curves) == 1 else f"The variants {names} are"


def _reach(option: Option) -> str:
    """Says how far above the advised LR training still works."""
    curve, edge = option.curve, option.curve.edge
    if edge is None:
        return "No other LR was tried."
    if option.lr == max(curve.points):
        return "That is the highest that was tried, so try higher ones."
    if edge.at_least:
        text = f"It is still usable at {edge.lr:g}, the highest that was tried"
    elif (above := min(lr for lr in curve.points if lr > edge.lr)) in curve.diverged_lrs:
        text = f"It is usable up to {edge.lr:g}, and diverges at {above:g}, the next that was tried"
    else:
        text = (
            f"Its loss stays within {curve.margin:.2g} nats of its best up to an LR of about "
            f"{edge} (95% interval {edge.interval})"
        )
    # The mean over seeds can be usable where some of them fail.
    if failed := [lr for lr in curve.worst_verdicts if option.lr <= lr <= edge.lr]:
        runs = [run for run in curve.runs if run.lr == min(failed)]
        count = sum(run.is_unstable for run in runs)
        text += f", but {count} of {counted(len(runs), 'seed')} failed at {min(failed):g}"
    if option.best_lr == min(curve.points):
        text += ". No lower LR was tried, so try some"
    return f"{text}."


def _grounds(choice: Choice) -> Iterator[str]:
    first = choice.tied[0]
    for option in choice.tied[:MAX_NAMED]:
        if option.lr != option.best_lr:
            cost = option.curve.means[option.lr] - option.loss
            yield (
                f"The best LR of {option.curve.title}, {option.best_lr:g}, gains only {cost:.3f} "
                f"nats more, and lies close to its edge, {option.curve.edge}."
            )
        if risky := [run for run in option.curve.runs if run.lr == option.lr and run.at_risk]:
            cause = cause_words(risky[0].cause)
            yield f"At LR {option.lr:g}, {option.curve.title} is at risk: {cause}."
    for option in choice.unsettled[:MAX_NAMED]:
        lrs = option.curve.points
        where = {min(lrs): "below", max(lrs): "above"}.get(option.best_lr, "around")
        where = "around" if len(lrs) == 1 else where
        yield f"{_beside(option, first)}, but may do better: try LRs {where} {option.best_lr:g}."
    widest = widest_of(choice.tied)
    for option in choice.narrow[:1]:
        yield (
            f"{_beside(option, widest)}, but it is ruled out by its narrower range: it is usable "
            f"over {option.curve.usable_span} decades up to LR {option.curve.edge}, against "
            f"{widest.curve.usable_span} up to {widest.curve.edge}."
        )
    for option in choice.worse[:1]:
        yield f"{_beside(option, first)}, which rules it out."
    if rest := [option.curve for option in (*choice.narrow[1:], *choice.worse[1:])]:
        yield f"{_variants_are(rest)} ruled out too."
    if choice.failed:
        yield f"{_variants_are(choice.failed)} ruled out: no LR trained on every seed."
    if (noise := first.curve.noise).is_assumed:
        yield f"One seed shows no noise, so {noise.level:.2g} nats is assumed. See --noise."
    elif noise.level:
        yield f"With one seed, this rests on the noise that you stated, {noise.level:g} nats."


def _beside(option: Option, other: Option) -> str:
    error = gap_error(option.curve, option.best_lr, other.curve, other.best_lr)
    return (
        f"The variant {option.curve.title} has a loss of {option.loss:.3f} against "
        f"{other.loss:.3f} for {other.curve.title} "
        f"({Estimate.within(option.loss - other.loss, error):+.3f})"
    )


def _no_answer(curves: list[Curve]) -> str:
    if all(curve.all_diverged for curve in curves):
        return "Nothing is usable: every finished run diverged. Try lower LRs."
    if any(curve.whole_seeds and curve.best_lr for curve in curves):
        return "Nothing is usable: no LR lowered the loss. Try other LRs, or train for longer."
    if any(curve.whole_seeds for curve in curves):
        return "Nothing is usable: a seed diverged at every LR. Try lower LRs."
    return "No curve is complete: finish one seed at every LR."


def budget(panel: Panel) -> str:
    """Describes the data, and how long each run trained."""
    runs = [run for curve in panel.curves for run in curve.runs]
    facts, settings = runs[0].facts, runs[0].settings
    lengths = [settings.get(f"train.{key}") for key in ("steps", "batch_size", "seq_len")]
    parts = []
    if facts.data:
        parts.append(f"The data and tokenizer are {facts.data}.")
    if facts.bigram_loss:
        parts.append(f"A bigram model's loss on it is {facts.bigram_loss:.2f}.")
    if all(isinstance(length, int) for length in lengths):
        steps, batch, tokens = (int(length or 0) for length in lengths)
        parts.append(
            f"Each run trains for {steps:,} steps of {batch} sequences of {tokens} tokens: "
            f"{steps * batch * tokens:,} tokens."
        )
    if not parts:
        sources = listed(list(dict.fromkeys(Path(run.source).name or "." for run in runs)))
        parts.append(f"The runs come from {sources}.")
        if count := facts.tokens:
            parts.append(f"Each trains on {count:,} tokens.")
    lrs, seeds = {run.lr for run in runs}, {run.seed for run in runs}
    span = " to ".join(dict.fromkeys(f"{lr:g}" for lr in (min(lrs), max(lrs))))
    grid = f"{counted(len(lrs), 'learning rate')} ({span}) and {counted(len(seeds), 'seed')}"
    parts.append(f"The sweep has {grid}.")
    return " ".join(parts)


def tally(runs: list[Run]) -> str:
    """Counts the same runs as the tables' last column."""
    judged = [run for run in runs if run.verdict]
    causes = Counter(cause_words(run.cause) for run in judged if run.is_unstable)
    were = "was" if causes.total() == 1 else "were"
    text = f"{causes.total():,} of {counted(len(judged), 'finished run')} {were} unstable"
    if causes:
        text += f" ({'; '.join(f'{cause}: {count:,}' for cause, count in causes.most_common())})"
    if at_risk := sum(run.at_risk for run in runs):
        text += f", and {at_risk:,} more {'is' if at_risk == 1 else 'are'} at risk"
    crashed = sum(run.status == "failed" for run in runs)
    return f"{text}. {counted(crashed, 'run')} crashed." if crashed else f"{text}."


def failures(curve: Curve) -> list[tuple[str, list[Run]]]:
    """Returns the runs worth opening, under a heading for each kind."""

    def heading(run: Run) -> str:
        if run.is_unstable:
            return f"unstable, {cause_words(run.cause)}"
        if run.at_risk:
            return f"at risk, {cause_words(run.cause)}"
        return "crashed" if run.status == "failed" else ""

    return [(heading(runs[0]), runs) for runs in group(curve.runs, heading) if heading(runs[0])]
