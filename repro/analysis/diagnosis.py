"""Weighs the signs of all causes against a run's loss, and names the one to blame."""

from collections.abc import Sequence
from dataclasses import replace

from repro.analysis.causes import CAUSES, SPIKE_REACH, Cause, cause_words, inherited
from repro.store.outcome import SPIKED, STABLE, CauseName, Evidence, Verdict
from repro.store.records import Logs


def diagnose(logs: Logs, verdict: Verdict) -> tuple[CauseName, list[Evidence]]:
    """Returns the cause, and all the evidence in order of onset.

    The cause is that of the first evidence without a `doubt`. If there is none, it is `unknown`
    for a run that failed, and empty for a stable one.
    """
    has_failed = verdict.name != STABLE
    found = [
        replace(
            evidence,
            doubt=cause.doubt(logs, has_failed) or _mistimed(cause, evidence, logs, verdict),
        )
        for cause in CAUSES.values()
        if not cause.is_event and (evidence := cause.sign(logs)) and (has_failed or evidence.lasts)
    ]
    for cause in CAUSES.values():
        event = cause.sign(logs, verdict.step) if cause.is_event and has_failed else None
        # A model that is already broken jolts the optimiser too.
        if event and not any(e.lasts and not e.doubt and e.step <= event.step for e in found):
            found.append(event)
    if verdict.step is not None:
        found = [replace(e, lead=verdict.step - e.step) for e in found]
    found.sort(key=lambda e: e.step)
    otherwise = CauseName.UNKNOWN if has_failed else CauseName.NONE
    return next((e.cause for e in found if not e.doubt), otherwise), found


def describe_risk(logs: Logs | None, cause: CauseName, evidence: Sequence[Evidence]) -> str:
    """Says in a few words why a run is at risk."""
    first = next((item for item in evidence if item.cause == cause), None)
    if logs is None or first is None:
        return cause_words(cause)
    return CAUSES[cause].risk(logs, first)


def _mistimed(cause: Cause, evidence: Evidence, logs: Logs, verdict: Verdict) -> str:
    """Says why a sign's timing clears it of the blame. Empty if it does not."""
    if (turned := verdict.step) is None:
        return ""
    if evidence.calm_step is not None and evidence.calm_step >= turned:
        return "it began after the loss had turned"
    if not evidence.lasts:
        earlier = sum(probe["step"] <= turned - SPIKE_REACH for probe in logs.probes)
        later = logs.probes[max(0, earlier - 1) :]
        if not cause.sign(replace(logs, probes=[*inherited(logs.header, logs.probes), *later])):
            return "it had passed long before the loss turned"
    elif verdict.name == SPIKED and not cause.allows_recovery:
        return "the loss came back while it lasted"
    return ""
