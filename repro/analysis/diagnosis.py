"""Weighs the signs of all causes against a run's loss, and names the one to blame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repro.analysis.cause import Cause
from repro.analysis.causes import CAUSES, cause_words
from repro.analysis.events import SPIKE_REACH, stuck_gradient
from repro.analysis.exams import Finding
from repro.analysis.series import losses
from repro.analysis.verdict import LossMonitor
from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, STABLE, CauseName, Evidence, Verdict
from repro.store.records import Header, Logs

# The signals that an examination measures at the jump itself, and what each shows.
EXAMINED = {"batch": Finding.DATA, "fp32": Finding.FORMAT}
ONLY_SLOWING = ("grad_over_eps", "lost_updates")


def diagnose(logs: Logs, verdict: Verdict) -> tuple[CauseName, list[Evidence]]:
    """Returns the cause, and all the evidence in order of onset.

    The cause is `unknown` for a run that failed with no sign to blame, and empty for a stable one.
    """
    each = [evidence_at(logs, replace(verdict, step=step)) for step in _turns(logs, verdict)]
    blamed = [item for found in each for item in found if not item.doubt]
    # A sign that both jumps share is listed once, and as blamed if it is for either.
    every = {(e.cause, e.step): e for e in [*(e for found in each for e in found), *blamed[::-1]]}
    otherwise = CauseName.NONE if verdict.name == STABLE else CauseName.UNKNOWN
    return blamed[0].cause if blamed else otherwise, sorted(every.values(), key=lambda e: e.step)


def diagnose_log(
    steps: np.ndarray, loss: np.ndarray, lrs: np.ndarray | None, verdict: Verdict
) -> tuple[CauseName, list[Evidence]]:
    """Diagnoses someone's log, which holds no signal but the loss and perhaps the LR."""
    lrs = np.full(len(steps), np.nan) if lrs is None or verdict.step is None else lrs
    points = zip(steps.tolist(), loss.tolist(), lrs.tolist(), strict=True)
    rows = [{"step": s, "loss": x, "lr": lr} for s, x, lr in points] if (lrs > 0).any() else []
    return diagnose(Logs(Header("table", {}), rows, []), verdict)


def _turns(logs: Logs, verdict: Verdict) -> list[int | None]:
    """Returns the verdict's step and that of the highest jump, the one that matters more first."""
    if verdict.step is None or not all("loss" in row for row in logs.metrics):
        return [verdict.step]
    jumps = LossMonitor(logs.header.init_loss).feed(losses(logs.metrics)).jumps
    highest = [max(jumps, key=lambda jump: jump.peak).start] if jumps else []
    steps = [*highest, verdict.step] if verdict.name == SPIKED else [verdict.step, *highest]
    return [*dict.fromkeys(steps)]


def evidence_at(logs: Logs, verdict: Verdict) -> list[Evidence]:
    """Weighs each sign against the turn of the loss at the verdict's step, earliest first."""
    has_failed, found = verdict.name != STABLE, []
    for cause in CAUSES.values():
        if (sign := cause.sign(logs, verdict.step)) and (has_failed or sign.lasts):
            doubt = cause.doubt(logs, has_failed) or _mistimed(cause, sign, logs, verdict)
            lead = None if verdict.step is None else verdict.step - sign.step
            found.append(replace(sign, doubt=doubt, lead=lead))
    found.sort(key=lambda e: e.step)

    # An examination settles a jump, but not why a run that came back from it ended badly.
    proof = next((e for e in found if e.signal in EXAMINED), None)
    if proof and verdict.name != DEGRADED:
        found = [e if e is proof else _cleared(e, EXAMINED[proof.signal].value) for e in found]
    elif (found or has_failed) and (stuck := stuck_gradient(logs)):
        return [stuck, *(_cleared(e, stuck.detail) for e in found)]
    # A model that is already broken jolts the optimiser too.
    broken = min((e.step for e in found if e.lasts and not e.doubt), default=np.inf)
    return [e for e in found if not (CAUSES[e.cause].is_event and e.step > broken)]


def _cleared(evidence: Evidence, why: str) -> Evidence:
    return replace(evidence, doubt=evidence.doubt or why)


def describe_risk(logs: Logs | None, cause: CauseName, evidence: Sequence[Evidence]) -> str:
    """Says in a few words why a run is at risk."""
    first = next((item for item in evidence if item.cause == cause), None)
    if logs is None or first is None:
        return cause_words(cause)
    return CAUSES[cause].risk(logs, first) if cause in CAUSES else first.detail


def _mistimed(cause: Cause, evidence: Evidence, logs: Logs, verdict: Verdict) -> str:
    """Says why a sign's timing clears it of the blame. Empty if it does not."""
    if (turned := verdict.step) is None or cause.is_event or evidence.signal in EXAMINED:
        return ""
    if evidence.calm_step is not None and evidence.calm_step >= turned:
        return "it began after the loss had turned"
    if not evidence.lasts:
        earlier = sum(probe["step"] <= turned - SPIKE_REACH for probe in logs.probes)
        probes = [*logs.probes[:1], *logs.probes[max(1, earlier - 1) :]]
        if not cause.sign(replace(logs, probes=probes)):
            return "it had passed long before the loss turned"
    elif verdict.name == SPIKED and not cause.allows_recovery:
        return "the loss came back while it lasted"
    elif verdict.name == DIVERGED and evidence.signal in ONLY_SLOWING:
        return "it slows learning, but does not raise the loss"
    return ""
