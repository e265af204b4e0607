"""Judges other people's logs, alone and beside each other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from repro.analysis.degraded import degraded_if_worse
from repro.analysis.series import stays_above
from repro.analysis.verdict import MIN_POINTS, SHORT_WINDOW, decide
from repro.importers.loss_logs import LossLog, ends_early
from repro.iterables import group
from repro.store.outcome import DIVERGED, STABLE, UNCLEAR, Verdict


def judge_log(log: LossLog) -> Verdict:
    """Returns a verdict or, where the log cannot tell, UNCLEAR and the reason."""
    verdict = decide(log.points(), final_loss=log.final_loss)
    notes = [*log.notes, *verdict.notes]
    if len(log.steps) < MIN_POINTS:
        notes.append(f"with {len(log.steps)} point(s), only a gross failure can show")
    if verdict.name == DIVERGED:
        pass
    elif log.dead_validation_step is not None:
        verdict = Verdict(DIVERGED, log.dead_validation_step, "the validation loss is not finite")
    elif log.doubt or (log.is_outlasted and verdict.name == STABLE):
        notes.append(f"up to step {log.steps[-1]}, {verdict.reason}")
        verdict = Verdict(UNCLEAR, None, log.doubt or ends_early(log))
    elif log.is_outlasted:
        notes.append(ends_early(log))
    return replace(verdict, notes=tuple(notes))


def judge_together(logs: Sequence[LossLog], margin: float, across_files: bool) -> list[Verdict]:
    """Judges logs as one sweep where they share their steps and the step of their peak LR.

    A log does not say which model it is of, so separate files are compared only on request.
    """
    verdicts = [judge_log(log) for log in logs]
    peaks = {index: log.peak_lr for index, log in enumerate(logs) if log.peak_lr}
    endings = {index: _ending(logs[index]) for index in peaks}

    def sweep(index: int) -> tuple[object, ...]:
        log = logs[index]
        return (
            log.steps.tobytes(),
            peaks[index][0],
            log.final_loss is None,
            across_files or log.path,
        )

    for members in group(peaks, sweep):
        sound = [index for index in members if verdicts[index].name not in (DIVERGED, UNCLEAR)]
        for index in sound:
            lower = [other for other in sound if peaks[other][1] < peaks[index][1]]
            if lower:
                best = min(lower, key=endings.__getitem__)
                own, other = ((logs[i].steps, logs[i].losses) for i in (index, best))
                where = f"in {logs[best].name}, which has the same steps and LR {peaks[best][1]:g}"
                departure = partial(stays_above, own, other, margin)
                verdicts[index] = degraded_if_worse(
                    verdicts[index], endings[index], endings[best], where, margin, departure
                )
    return verdicts


def _ending(log: LossLog) -> float:
    if log.final_loss is not None:
        return log.final_loss
    finite = log.losses[np.isfinite(log.losses)]
    tail = finite[-max(SHORT_WINDOW, len(finite) // 20) :]
    return float(np.median(tail)) if len(tail) else np.inf
