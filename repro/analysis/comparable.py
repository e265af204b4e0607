"""Makes the runs of a swept command comparable, whatever each of them happened to print."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

from repro.analysis.series import losses, number
from repro.iterables import group
from repro.store.outcome import DIVERGED
from repro.store.records import Record

if TYPE_CHECKING:
    from repro.analysis.runs import Run

# A training loss ends in the last of this many equal parts of its log.
ENDING_PARTS = 20


def make_comparable(runs: Sequence["Run"]) -> None:
    """Gives a curve's runs one initial loss, and runs that compete one kind of final loss."""
    ours = [run for run in runs if run.origin == "command" and run.is_finished]
    for curve in group(ours, _untied_settings):
        # The first printed loss may come late, and the lowest LR's has moved the least by then.
        known = [(r.lr, r.seed, r.init_loss) for r in curve if r.init_loss is not None]
        starts = {seed: loss for lr, seed, loss in known if lr == min(known)[0]}
        for run in curve if starts else ():
            run.init_loss = starts.get(run.seed, max(starts.values()))
    axes = "args.size", "args.tokens", "args.batch"
    for panel in group(ours, lambda run: repr([run.settings.get(axis) for axis in axes])):
        kinds = {
            r.facts.final_loss_is or "validation" for r in panel if not r.has_verdict(DIVERGED)
        }
        for run in panel if kinds else ():
            logs = run.logs if len(kinds) > 1 and math.isfinite(number(run.final_loss)) else None
            run.final_loss = (
                training_ending(logs.metrics) if logs and logs.metrics else run.final_loss
            )
            run.facts = replace(run.facts, final_loss_is=min(kinds))


def _untied_settings(run: "Run") -> str:
    tied = (run.lr_ties or [{}])[0]
    return repr([item for item in run.settings.items() if item[0] not in tied])


def training_ending(metrics: Sequence[Record]) -> float:
    """Returns the mean of the last training losses, or NaN if the very last is not finite."""
    tail = [loss for _, loss in losses(metrics[-max(1, len(metrics) // ENDING_PARTS) :])]
    return fmean(filter(math.isfinite, tail)) if math.isfinite(tail[-1]) else math.nan
