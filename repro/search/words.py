"""Puts a search's answers in words."""

from collections.abc import Sequence

from repro.search.bracket import LADDER
from repro.search.setting import Answer
from repro.text import printable, readable, table

HEADER = "setting", "best LR", "best loss", "largest usable LR", "interval", "seeds", "runs"


def describe_answers(answers: Sequence[Answer], margin: float) -> str:
    rows = [HEADER, *map(_row, answers)]
    lines = [printable(line) for each in answers for line in _remarks(each, margin)]
    legend = f"Usable means within {margin:g} nats of the setting's own best loss."
    counts = {len(each.seeds) for each in answers if each.high}
    if 1 in counts:
        legend += (
            " With one seed, the interval is only the two runs on either side of that LR, and "
            "noise can move it further. Pass seed=0,1,2 for one that covers that."
        )
    if counts - {1}:
        legend += " With several seeds, it is a 95% interval over them."
    return "\n\n".join(filter(None, [table(rows), "\n".join(lines), legend]))


def _row(each: Answer) -> list[str]:
    runs = f"{each.runs}" + (f" ({each.reused} reused)" if each.reused else "")
    if each.max_usable_lr is None:
        return [each.name, "-", "-", "-", "-", "-", runs]
    edge, span = f"at least {each.max_usable_lr:.3g}", "-"
    if each.high:
        edge, span = f"{each.max_usable_lr:.3g}", f"{each.low:.3g} to {each.high:.3g}"
    best = f"{each.best_lr:g}", f"{each.best_loss:.3f}"
    return [each.name, *best, edge, span, str(len(each.seeds)), runs]


def _remarks(each: Answer, margin: float) -> list[str]:
    outcome = {
        "never_fails": f"never failed, up to an LR of {LADDER[-1]:g}",
        "never_learns": f"never learned: no LR that was tried, down to {LADDER[0]:g}, lowered its "
        f"loss by {margin:g} nats",
        "some_seeds_never_learn": "learned at no LR on some seeds, which are left out",
        "out_of_runs": "is unfinished, because the budget is spent. Repeat with a larger --runs",
    }.get(each.outcome)
    lines = [f"{each.name} {outcome}."] if outcome else []
    if ratio := each.ratio:
        spread = "one seed"
        if ratio["low"]:
            spread = (
                f"{ratio['low']:.3g} to {ratio['high']:.3g}, over {ratio['seeds']} paired seeds"
            )
        lines.append(
            f"The largest usable LR of {each.name} is {readable(ratio['value'])} times that of "
            f"{ratio['to']} ({spread})."
        )
    return lines
