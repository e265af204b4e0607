"""Sums up a sweep's unstable runs for the terminal: each cause once, with what to try."""

from collections import Counter
from collections.abc import Iterator, Sequence

from repro.analysis.causes import cause_words
from repro.analysis.next_step import next_step
from repro.analysis.runs import Run
from repro.curves.study import Study
from repro.iterables import group
from repro.text import listed, printable

MAX_CURVES, MAX_LRS = 8, 6

Named = tuple[str, Run]
"""A run, and the name of its curve."""


def trouble_by_cause(study: Study) -> str:
    has_panels = len(study.panels) > 1
    troubled = [
        (curve.title + f" in {panel.title.partition(' (')[0]}" * has_panels, run)
        for panel in study.panels
        for curve in panel.curves
        for run in curve.runs
        if run.is_unstable or run.at_risk
    ]
    causes = sorted(group(troubled, lambda named: named[1].cause), key=len, reverse=True)
    return "\n".join(printable(line) for same in causes for line in _lines(same))


def _lines(troubled: Sequence[Named]) -> Iterator[str]:
    runs = [run for _, run in troubled]
    kinds = Counter(
        r.verdict.name.value if r.verdict and r.is_unstable else "at risk" for r in runs
    )
    cause = cause_words(runs[0].cause)
    yield f"{cause[0].upper()}{cause[1:]}: {', '.join(f'{n} {k}' for k, n in kinds.most_common())}"
    curves = group(troubled, lambda named: named[0])
    for same in curves[:MAX_CURVES]:
        lrs = [f"{lr:g}" for lr in sorted({run.lr for _, run in same})]
        yield f"  {same[0][0]}: LR {listed(lrs, MAX_LRS)}"
    if len(curves) > MAX_CURVES:
        yield f"  and {len(curves) - MAX_CURVES:,} more curves, which `repro diagnose` lists"
    # The lowest LR that failed is the one most worth curing.
    first = min(runs, key=lambda run: (run.at_risk, run.lr))
    if step := next_step(first, first.origin, first.folder.path if first.folder else first.source):
        yield from (f"  {line}" for line in step.lines())
