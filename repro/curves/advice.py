"""Puts the answer in words: which variant, which LR, on what budget, and what went wrong."""

from collections import Counter
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.analysis.runs import Run
from repro.curves.choice import Choice, Gap, Option, choose, loss_gap, room_gap
from repro.curves.curve import Curve
from repro.curves.study import Panel, Study
from repro.iterables import group
from repro.text import counted, listed

MAX_NAMED = 4
MAX_PANELS_ADVISED = 12


def advice(study: Study) -> list[str]:
    """Returns the advice for one panel and its grounds, and then a line for each other panel."""
    main = study.panels[advised_panel(study)]
    headline, *grounds = panel_advice(main)
    if len(study.panels) == 1:
        return [headline, *grounds]
    others = [panel for panel in study.panels if panel is not main][-MAX_PANELS_ADVISED:]
    return [
        f"{main.title or 'Untitled panel'}: {headline}",
        *grounds,
        *(f"{panel.title or 'Untitled panel'}: {panel_advice(panel)[0]}" for panel in others),
    ]


def advised_panel(study: Study) -> int:
    """Returns the position of the largest size at which something trained."""
    return max((at for at, panel in enumerate(study.panels) if choose(panel)), default=0)


def panel_advice(panel: Panel) -> list[str]:
    """Returns a headline, and then its grounds."""
    if (choice := choose(panel)) is None:
        return [_no_answer(panel.curves)]
    if winner := choice.winner:
        name, rate = winner.curve.title, f"a learning rate of {winner.lr:g}"
        is_alone = len(panel.ranked) == 1
        use = f"For {name}, use {rate}." if is_alone else f"Use the variant {name} with {rate}."
        return [f"{use} {_reach(winner)}", *_grounds(choice)]
    names = listed([f"{o.curve.title} at LR {o.lr:g}" for o in choice.leaders], MAX_NAMED)
    behind = [option.curve for option in (*choice.tight, *choice.worse, *choice.on_cliffs)]
    headline = f"Cannot tell yet which is best: {names}. "
    if out := [*behind, *choice.failed]:
        headline += f"{_variants_are(out, MAX_NAMED)} ruled out. "
    return [headline + _next_runs(choice.leaders), *_grounds(choice)]


def _variants_are(curves: list[Curve], limit: int) -> str:
    """Says "variant", since a bare "none" would read as "no variant"."""
    names = listed([curve.title for curve in curves], limit)
    return f"The variant {names} is" if len(curves) == 1 else f"The variants {names} are"


def _reach(option: Option) -> str:
    """Says how far above the advised LR training still works."""
    curve, edge = option.curve, option.edge
    if len(curve.lrs) == 1:
        return "No other LR was tried."
    if option.next_lr is None:
        return "That is the highest that was tried, so a higher one may be better still."
    if option.is_on_a_cliff:
        text = f"It diverges at {option.next_lr:g}, the next that was tried"
    elif edge is None or edge.lr == option.lr:
        text = f"It fails at {option.next_lr:g}, the next that was tried"
    elif edge.at_least:
        text = f"It is still usable at {edge.lr:g}, the highest that was tried"
    else:
        text = (
            f"Its loss stays within {option.margin:g} nats of its best up to an LR of about "
            f"{edge.lr:.2g}"
        )
    # The mean over seeds can be usable where some of them fail.
    if edge and (failed := [lr for lr in curve.worst_verdicts if option.lr < lr <= edge.lr]):
        runs = [run for run in curve.runs if run.lr == min(failed)]
        count = sum(run.is_unstable for run in runs)
        text += f", but {count} of {counted(len(runs), 'seed')} failed at {min(failed):g}"
    if option.lr == curve.lrs[0]:
        text += ". No lower LR was tried, and one may be better"
    return f"{text}."


def _next_runs(leaders: list[Option]) -> str:
    wanted = []
    if low := [o.curve.title for o in leaders if o.fall_at_the_end and o.next_lr]:
        wanted.append(f"lower LRs for {listed(low, MAX_NAMED)}")
    if high := [o.curve.title for o in leaders if not o.next_lr or (o.edge and o.edge.at_least)]:
        wanted.append(f"higher LRs for {listed(high, MAX_NAMED)}")
    seeds = min(len(option.losses) for option in leaders)
    wanted.append(f"more seeds ({max(3, 2 * seeds)} in all)")
    return f"Run {', and '.join(wanted)}."


def _grounds(choice: Choice) -> list[str]:
    first, named = choice.leaders[0], choice.worse[:1]
    lines = []
    for same in group(choice.leaders[1:MAX_NAMED], lambda other: _why_tied(other, first)):
        lines += [f"{_beside(other, first)}." for other in same]
        subject = "That" if len(same) == 1 else "Each of these"
        lines.append(f"{subject} {_why_tied(same[0], first)}.")
    if choice.tight:
        roomiest = max(choice.leaders, key=lambda option: option.room)
        rival = max(choice.tight, key=lambda option: option.room)
        named.append(rival)
        at_least = "at least " if roomiest.edge and roomiest.edge.at_least else ""
        lines.append(
            f"{_beside(rival, roomiest)}, but its LR can rise only {_fold(rival)} "
            f"before the loss is {rival.margin:g} nats worse, against {at_least}"
            f"{_fold(roomiest)} (the difference in factors of 10 is "
            f"{_with_interval(room_gap(roomiest, rival), '.2f')})."
        )
    if choice.worse:
        lines.append(f"{_beside(choice.worse[0], first)}, which is clearly worse.")
    if rest := [o.curve for o in (*choice.tight, *choice.worse) if o not in named]:
        lines.append(f"{_variants_are(rest, 10)} also behind.")
    lines += [
        f"{_beside(option, first)}, but it diverges at the next LR tried, {option.next_lr:g}."
        for option in choice.on_cliffs[:1]
    ]
    if choice.failed:
        names = listed([curve.title for curve in choice.failed], MAX_NAMED)
        lines.append(f"A run failed at every LR of {names}.")
    for option in choice.leaders[:MAX_NAMED]:
        if risky := [run for run in option.curve.runs if run.lr == option.lr and run.at_risk]:
            cause = cause_words(risky[0].cause)
            lines.append(f"At LR {option.lr:g}, {option.curve.title} is at risk: {cause}.")
    return lines


def _fold(option: Option) -> str:
    return f"{10**option.room:.{int(option.room < 1)}f}-fold"


def _why_tied(option: Option, first: Option) -> str:
    if loss_gap(option, first).is_clear:
        return "is higher, but still falling at the end of its LR grid"
    return "is a tie within the noise, and neither side clearly tolerates a larger rise in LR"


def _beside(option: Option, other: Option) -> str:
    return (
        f"The variant {option.curve.title} has a loss of {option.loss:.3f} against "
        f"{other.loss:.3f} for {other.curve.title} "
        f"({_with_interval(loss_gap(option, other), '.3f')})"
    )


def _with_interval(gap: Gap, spec: str) -> str:
    if gap.size.interval is None:
        return f"{gap.size:+{spec}}, from one seed"
    seeds = f"{gap.pairs} paired seeds" if gap.pairs else "unpaired seeds"
    return f"{gap.size:+{spec}} over {seeds}"


def _no_answer(curves: list[Curve]) -> str:
    if all(curve.all_diverged for curve in curves):
        return "Nothing is usable: every finished run diverged. Try lower LRs."
    if any(curve.whole_seeds for curve in curves):
        return "Nothing can be recommended: every LR of the complete curves has a failed run."
    return "No curve is complete yet."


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
