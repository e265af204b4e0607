"""Scores how much of the harm a trial undid, and concludes what that says of the cause."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.causes import cause_words
from repro.analysis.series import losses, number, series
from repro.analysis.verdict import LossMonitor
from repro.cure.case import Case, final_loss
from repro.store.records import Logs, Record
from repro.store.run_folder import RunFolder

REMOVES = 0.5
"""A trial removes the failure when it closes this share of the gap."""
SMOOTHING_STEPS = 25
# Nats of validation loss above the training loss, from which it measures memorising alone.
MEMORISED = 1.0


def lowest_training_loss(logs: Logs) -> float:
    _, loss = series(logs.metrics, "loss")
    loss = loss[np.isfinite(loss)]
    window = min(SMOOTHING_STEPS, len(loss))
    return float(np.convolve(loss, np.ones(window) / window, "valid").min()) if window else math.inf


def highest_jump(logs: Logs) -> float:
    jumps = LossMonitor(logs.header.init_loss).feed(losses(logs.metrics)).jumps
    return max((jump.peak - jump.level for jump in jumps), default=0.0)


def spiked_while_memorising(case: Case) -> bool:
    lowest = lowest_training_loss(case.logs)
    has_memorised = number(case.run.final_loss) - lowest > MEMORISED > lowest
    return has_memorised and highest_jump(case.logs) > 0


@dataclass(frozen=True)
class Scale:
    """Measures a trial between the failed run, at `start`, and a healthy one, at `goal`."""

    measure: str
    start: float
    goal: float
    case: Case

    def harm(self, folder: RunFolder) -> float:
        loss = final_loss(folder)
        if self.measure == "final_loss":
            return _capped(loss, self.case)
        if not math.isfinite(loss):
            return math.inf
        logs = folder.logs()
        # A model that learns less must not pass for a cured one.
        unlearned = lowest_training_loss(logs) - lowest_training_loss(self.case.logs)
        return highest_jump(logs) + max(0.0, unlearned)

    def share(self, harm: float) -> float | None:
        return (self.start - harm) / (self.start - self.goal) if self.shows_failure else None

    @property
    def shows_failure(self) -> bool:
        return self.start - self.goal > (self.case.margin if self.measure == "final_loss" else 0)


def make_scale(case: Case, best: RunFolder | None) -> Scale:
    start = _capped(final_loss(case.folder), case)
    goal = min(start, final_loss(best)) if best else start
    by_loss, jump = Scale("final_loss", start, goal, case), highest_jump(case.logs)
    if jump > 0 and (not by_loss.shows_failure or spiked_while_memorising(case)):
        return Scale("spike", jump, 0.0, case)
    return by_loss


def _capped(loss: float, case: Case) -> float:
    """Caps a loss at the untrained model's, as the sensitivity does."""
    untrained = number(case.run.init_loss)
    return loss if loss < untrained else untrained


def removes(trial: Record) -> bool:
    return trial["share"] is not None and trial["share"] >= REMOVES


def conclude(
    named: str, trials: Sequence[Record], untried: Sequence[str], blamed: Sequence[str] = ()
) -> tuple[str, str]:
    """Confirms the cause if its own cure removes the failure, and the other causes' cures do not.

    `untried` are the causes whose cures have no result yet. `blamed` are all those whose signs are
    blamed in the run, so that their cures are no controls.
    """
    if untried:
        causes = ", ".join(map(cause_words, untried))
        return "incomplete", f"No conclusion yet: the cures of {causes} are still to be tried."
    named, shown = cause_words(named), set(map(cause_words, blamed))
    tried = [cause_words(trial["cause"]) for trial in trials if trial["cause"]]
    working = [cause_words(trial["cause"]) for trial in trials if trial["cause"] and removes(trial)]
    if working == [named]:
        return "confirms", (
            f"The experiment confirms {named}: its cure removes the failure, and the other causes' "
            "cures do not."
        )
    if working and shown >= {named, *working}:
        others = " and of ".join(cause for cause in working if cause != named)
        if named in working:
            return "confirms", (
                f"The experiment confirms {named}: its cure removes the failure, and no control "
                f"does. So does the cure of {others}, whose sign the run shows too."
            )
        return "no_single_cure", (
            f"The experiment finds no single cure: the run shows {named}, but the cure of "
            f"{others}, whose sign it shows too, does more. Use them together."
        )
    if working and named in tried and named not in working:
        return "contradicts", (
            f"The experiment contradicts {named}: its cure does not remove the failure, and that "
            f"of {' and of '.join(working)} does."
        )
    if len(working) == 1:
        return "suggests", (
            f"The experiment suggests {working[0]}: of the causes' cures, only its own removes the "
            "failure."
        )
    if working:
        found = f"those of {' and of '.join(working)} each remove the failure"
    else:
        found = "no cause's own cure removes the failure"
    return "no_single_cure", f"The experiment finds no single cure: {found}."


def conclude_rescue(trials: Sequence[Record], is_whole: bool) -> tuple[str, str]:
    """Says how late the run could have been saved. `trials` come best first."""
    saving = [trial for trial in trials if removes(trial)]
    if not saving and not is_whole:
        return "incomplete", "No conclusion yet: none of the branches so far saves the run."
    if not saving:
        first = min(trial["from_step"] for trial in trials)
        return "not_saved", f"No change saves the run, even from step {first}."
    latest = max(saving, key=lambda trial: trial["from_step"])
    later = [trial["from_step"] for trial in trials if trial["from_step"] > latest["from_step"]]
    return "saved", (
        f"The run could have been saved as late as step {latest['from_step']}, with "
        f"{' '.join(latest['overrides'])}. "
        + (
            f"From step {min(later)}, nothing tried saves it."
            if later
            else "No later step was tried."
        )
    )
