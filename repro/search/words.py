"""Puts a search's answers in words."""

import math
from collections.abc import Iterator, Sequence

from repro.search.next_runs import LADDER
from repro.search.setting import Answer
from repro.text import paragraphs, printable, readable, rounded_down, table

HEADER = (
    "setting", "safe LR", "best LR", "best loss", "largest usable LR", "95% interval", "seeds",
    "runs",
)  # fmt: skip


def describe_answers(answers: Sequence[Answer], tolerance: float) -> str:
    lines = [printable(line) for each in answers for line in _remarks(each, tolerance)]
    margins = " or ".join(dict.fromkeys(f"{each.margin:.2g}" for each in answers))
    legend = (
        f"Usable means within {margins} nats of the setting's own best loss. To be safe, stay "
        "below the low end of its interval."
    )
    if noise := next((each.assumed_noise for each in answers if each.assumed_noise), None):
        legend += f" With one seed, the interval takes the noise to be {noise:.2g} nats (--noise)."
    return paragraphs(table([HEADER, *map(_row, answers)]), "\n".join(lines), legend)


def _row(each: Answer) -> list[str]:
    runs = f"{each.runs}" + (f" ({each.reused} reused)" if each.reused else "")
    if not (each.max_usable_lr and each.safe_lr):
        return [each.name, *"-" * (len(HEADER) - 2), runs]
    edge = "at least " * (each.outcome == "never_fails") + f"{each.max_usable_lr:.3g}"
    numbers = f"{rounded_down(each.safe_lr):g}", f"{each.best_lr:g}", f"{each.best_loss:.3f}"
    return [each.name, *numbers, edge, _span(each.low, each.high), str(len(each.seeds)), runs]


def _span(low: float | None, high: float | None) -> str:
    return f"{low or 0:.3g} to {high:.3g}" if high else f"{low or 0:.3g} or more"


def _remarks(each: Answer, tolerance: float) -> Iterator[str]:
    if each.outcome == "never_fails":
        yield f"{each.name} never failed, up to an LR of {LADDER[-1]:g}."
    elif each.outcome == "never_learns":
        yield f"{each.name} never learned: no LR down to {LADDER[0]:g} lowered its loss."
    elif each.outcome == "out_of_runs":
        yield f"{each.name} is unfinished: the budget is spent. Repeat with a larger --runs."
    elif (needed := each.seeds_needed) and each.max_usable_lr and each.low:
        reached = max(each.max_usable_lr / each.low, (each.high or 0) / each.max_usable_lr)
        settle = f", or settle for --tolerance {math.ceil(10 * reached) / 10:g}" * bool(each.high)
        yield (
            f"{each.name} missed the tolerance of {tolerance:g}, because its seeds are spent. "
            f"About {needed} would meet it: pass 'seed=range({needed})'{settle}."
        )
    if ratio := each.ratio:
        yield (
            f"The largest usable LR of {each.name} is {readable(ratio['value'])} times that of "
            f"{ratio['to']} ({_span(ratio['low'], ratio['high'])})."
        )
