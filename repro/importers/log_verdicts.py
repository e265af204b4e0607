"""Judges other people's logs, alone and beside each other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from repro.analysis.degraded import degraded_if_worse
from repro.analysis.series import stays_above
from repro.analysis.verdict import MIN_POINTS, decide
from repro.errors import UserError
from repro.importers.loss_logs import LossLog
from repro.importers.objections import ends_early, overdue
from repro.iterables import group
from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, STABLE, UNCLEAR, Verdict
from repro.text import listed

SEVERITY = (STABLE, UNCLEAR, SPIKED, DEGRADED, DIVERGED)


def judge_log(log: LossLog) -> Verdict:
    """Returns the gravest verdict that the log supports. It is UNCLEAR if the log cannot tell."""
    found = [decide(log.points(), final_loss=log.final_loss), *log.objections]
    verdict = max(found, key=lambda each: SEVERITY.index(each.name))
    notes = [*log.notes, *found[0].notes]
    if verdict.name != DIVERGED:
        notes += [other.reason for other in log.objections if other is not verdict]
    if len(log.steps) < MIN_POINTS:
        notes.append(f"with {len(log.steps)} point(s), only a gross failure can show")
    return replace(verdict, notes=tuple(notes))


def peak_lrs(logs: Sequence[LossLog], given: Sequence[float]) -> list[float]:
    """An LR that is not known is 0."""
    if given and (len(given) != len(logs) or not min(given) > 0):
        raise UserError(f"--lrs needs {len(logs)} LR(s) above 0. {ask_for_lrs(logs)}.")
    return [*given] or [0 if x.lrs is None else float(np.nan_to_num(x.lrs).max()) for x in logs]


def ask_for_lrs(logs: Sequence[LossLog]) -> str:
    return f"Give --lrs the peak LR of each, in this order: {listed([x.name for x in logs], 50)}"


def judge_together(
    logs: Sequence[LossLog], margin: float, across_files: bool, given_lrs: Sequence[float] = ()
) -> list[Verdict]:
    """Judges logs as one sweep where they end at the same step.

    A log does not say which model it is of, so separate files are compared only on request.
    """
    verdicts, lrs = [*map(judge_log, with_peers(logs, across_files))], peak_lrs(logs, given_lrs)
    sound = [at for at, verdict in enumerate(verdicts) if verdict.name not in (DIVERGED, UNCLEAR)]

    def sweep(index: int) -> tuple[object, ...]:
        log = logs[index]
        warm_up = None if log.lrs is None else log.steps[np.nan_to_num(log.lrs).argmax()]
        return log.steps[-1], log.final_loss is None, across_files or (log.path, log.stage, warm_up)

    for members in group(sound, sweep):
        for at in members:
            if lower := [other for other in members if 0 < lrs[other] < lrs[at]]:
                best = min(lower, key=lambda other: logs[other].ending)
                own, other = ((logs[i].steps, logs[i].losses) for i in (at, best))
                where = f"in {logs[best].name}, which has the same steps and LR {lrs[best]:g}"
                departure = partial(stays_above, own, other, margin)
                verdicts[at] = degraded_if_worse(
                    verdicts[at], logs[at].ending, logs[best].ending, where, margin, departure
                )
            elif across_files and (not lrs[at] or len(members) == 1 < len(sound)):
                why = "no other log ends as it does"
                why = why if lrs[at] else f"it has no LR. {ask_for_lrs(logs)}"
                notes = (*verdicts[at].notes, f"not compared, because {why}")
                verdicts[at] = replace(verdicts[at], notes=notes)
    return verdicts


def with_peers(logs: Sequence[LossLog], across_files: bool = False) -> list[LossLog]:
    """A run that ends before the others may have gone blank with NaN."""
    short = dict[int, list[Verdict]]()
    in_files = group(logs, lambda log: (log.path, log.stage))
    for peers in in_files + group(logs, lambda log: log.stage) * across_files:
        end = np.array([max(log.steps[-1] for log in peers)])
        early = [log for log in peers if len(overdue(log.steps, end - 1))]
        # Two runs that end together show a budget. One shows it only for the same model, and the
        # untrained loss gives another model away.
        starts = [log.losses[0] for log in peers if log.steps[0] <= 1 and log.losses[0] > 0]
        is_alike = not starts or max(starts) < 1.5 * min(starts)
        if len(peers) - len(early) > 1 or (is_alike and len({log.path for log in peers}) == 1):
            short |= {id(log): [*log.objections, ends_early(log.steps[-1])] for log in early}
    return [replace(log, objections=short.get(id(log), log.objections)) for log in logs]
