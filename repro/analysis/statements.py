"""Says in one line how a run went. Every command takes its words from here."""

import math

from repro.analysis.causes import cause_words
from repro.analysis.diagnosis import describe_risk
from repro.analysis.series import number
from repro.analysis.symptoms import idle_experts
from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, STABLE, Outcome
from repro.store.records import Logs
from repro.text import readable


def statement(outcome: Outcome, risk: str = "") -> str:
    """States a verdict with its cause and its grounds. `risk` describes a lasting sign."""
    if (verdict := outcome.verdict) is None:
        return ""
    if verdict.name == STABLE:
        return f"at risk: {risk}" if risk else f"stable: {verdict.reason}"
    when = "at" if verdict.name == SPIKED else "from"
    since = "" if verdict.step is None else f" {when} step {verdict.step:,}"
    return f"{verdict.name}{since} ({cause_words(outcome.cause)}): {verdict.reason}"


def trouble(outcome: Outcome, logs: Logs) -> str:
    """States what is known to be wrong with a finished run. Empty if nothing is.

    It never says `stable`, since a run at a lower LR may yet show this one to be degraded.
    """
    if outcome.at_risk:
        return statement(outcome, describe_risk(logs, outcome.cause, outcome.evidence))
    if outcome.is_unstable:
        return statement(outcome)
    bigram_loss = logs.header.facts.bigram_loss or math.inf
    is_poor = number(outcome.final_loss) >= bigram_loss
    return idle_experts(logs) or ("no better than a bigram model" if is_poor else "")


def ending(final_loss: float | None, said: str) -> str:
    """Puts the final loss before a statement, unless that says how the run ended."""
    if said.startswith((DIVERGED, DEGRADED)):
        return said
    return ", ".join(filter(None, [f"final loss {loss_text(final_loss)}", said]))


def loss_text(loss: float | None) -> str:
    value = number(loss)
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.3f}" if abs(value) < 100 else readable(value)
