"""Says in one line how a run went. Every command takes its words from here."""

import math

from repro.analysis.causes import Evidence, cause_words
from repro.analysis.diagnosis import describe_risk, is_at_risk
from repro.analysis.series import number
from repro.analysis.verdict import Verdict
from repro.store.records import Logs, Result
from repro.text import readable


def statement(verdict: Verdict, cause: str, risk: str = "") -> str:
    """States a verdict with its cause and its grounds. `risk` describes a lasting sign."""
    if verdict.name == "stable":
        return f"at risk: {risk}" if risk else f"stable: {verdict.reason}"
    when = "at" if verdict.name == "spiked" else "from"
    since = "" if verdict.step is None else f" {when} step {verdict.step:,}"
    why = cause_words(cause)
    return f"{verdict.name}{since} ({why}): {verdict.reason}"


def trouble(result: Result, logs: Logs) -> str:
    """States what is known to be wrong with a finished run. Empty if nothing is.

    It never says `stable`, since a run at a lower LR may yet show this one to be degraded.
    """
    verdict = Verdict(str(result.verdict), result.verdict_step, str(result.reason))
    if is_at_risk(verdict, result.cause):
        evidence = [Evidence(**item) for item in result.evidence]
        return statement(verdict, result.cause, describe_risk(logs, result.cause, evidence))
    if result.verdict not in ("stable", None):
        return statement(verdict, result.cause)
    bigram_loss = logs.header.facts.get("bigram_loss") or math.inf
    return "no better than a bigram model" if number(result.final_loss) >= bigram_loss else ""


def ending(final_loss: float | None, said: str) -> str:
    """Puts the final loss before a statement, unless that says how the run ended."""
    if said.startswith(("diverged", "degraded")):
        return said
    return ", ".join(filter(None, [f"final loss {loss_text(final_loss)}", said]))


def loss_text(loss: float | None) -> str:
    value = number(loss)
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.3f}" if abs(value) < 100 else readable(value)
