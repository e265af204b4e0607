"""The result of `repro cure` in words and a table, for the terminal and the page alike."""

import math
import re

from repro.analysis.causes import CAUSES, cause_words
from repro.analysis.series import number
from repro.store.records import Record


def cure_view(result: Record) -> Record:
    """Lays out a result.

    Its `table` starts with a header, and is empty if no trial has finished. `winner` counts the
    rows under it to the best trial, if that closed any of the gap.
    """
    trials, is_rescue = result["trials"], result["kind"] == "rescue"
    by_spike = result.get("measure") == "spike"
    columns = {
        "from step": lambda trial: str(trial["from_step"]),
        "final loss": lambda trial: _nats(trial["final_loss"]),
        "spike": lambda trial: _nats(trial["harm"]),
        "gap closed": lambda trial: _share(trial["share"]),
        "tries": lambda trial: in_words(trial["purpose"]),
        "overrides": lambda trial: " ".join(trial["overrides"]),
    }
    for name, is_shown in (("from step", is_rescue), ("spike", by_spike)):
        if not is_shown:
            del columns[name]
    ordered = sorted(trials, key=lambda trial: trial["from_step"])
    rows = [[cell(trial) for cell in columns.values()] for trial in ordered]
    return {
        "title": "Rescues tried" if is_rescue else "Cures tried",
        "conclusion": result["text"],
        "table": [list(columns), *rows] if rows else [],
        "notes": _notes(result, by_spike),
        "winner": ordered.index(trials[0]) if trials and (trials[0]["share"] or 0) > 0 else None,
        "reference": None if by_spike else (result.get("best") or {}).get("name"),
    }


def in_words(purpose: str) -> str:
    return re.sub("|".join(CAUSES), lambda name: cause_words(name[0]), purpose)


def _notes(result: Record, by_spike: bool) -> list[str]:
    notes = []
    if by_spike:
        notes.append(
            f"The final loss does not show the harm, so the gap is the loss's highest jump, "
            f"{_nats(result['harm'])}. A trial's spike is its own, plus what it failed to learn."
        )
    elif best := result.get("best"):
        notes.append(
            f"The gap runs from {_nats(result['harm'])} to {_nats(best['final_loss'])}, the loss "
            f"of the best run to compare with, {best.get('label', best['name'])}."
        )
    if (repeat := result.get("repeat")) and repeat["exact"]:
        notes.append("With no change, the run repeated itself bit for bit.")
    elif repeat:
        notes.append(
            f"With no change, the run ended at {_nats(repeat['final_loss'])} (gap closed: "
            f"{_share(repeat['share'])}). Rounding alone makes such a difference."
        )
    if result.get("untried"):
        notes.append(f"{result['untried']} run(s) are left. The same command goes on with them.")
    return notes


def _nats(value: float | None) -> str:
    return f"{value:.3f}" if math.isfinite(number(value)) else "not finite"


def _share(value: float | None) -> str:
    return f"{round(100 * number(value))}%" if math.isfinite(number(value)) else "-"
