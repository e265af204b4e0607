"""Says what to try on a run in trouble, and gives the command that tests it."""

import shlex
from pathlib import Path
from typing import Literal, NamedTuple

from repro.config.identity import SOURCE_KEYS
from repro.store.outcome import Outcome
from repro.store.records import Origin
from repro.store.run_folder import RunFolder
from repro.text import short_path

WITHOUT_A_CAUSE = "a third of the learning rate, or a longer warm-up"
# What would let the next run's cause be found.
MORE_SIGNS = {
    "trainer": "",
    "command": ". To find the cause, give the program a repro.Recorder, with probes and loss_fn",
    "recorder": ". A cause shows only if the Recorder has probes, the optimiser and loss_fn",
    "table": ". To find the cause, record the run with repro.Recorder",
    "log": ". To find the cause, record the run with repro.Recorder",
}


class NextStep(NamedTuple):
    change: str
    command: str

    def lines(self) -> list[str]:
        return [f"try: {self.change}", f"test: {self.command}"]


def next_step(
    outcome: Outcome, origin: Origin | Literal["log"], path: Path | str | None
) -> NextStep | None:
    """Returns None if nothing is wrong. `path` is the run's folder, its table or its log."""
    if not (outcome.is_unstable or outcome.at_risk):
        return None
    # Causes add up, so the cure of one leaves the harm of another that lasts.
    blamed = [e for e in outcome.evidence if not e.doubt and (e.lasts or e.cause == outcome.cause)]
    blamed.sort(key=lambda evidence: evidence.cause != outcome.cause)
    cures = [*dict.fromkeys(evidence.cure for evidence in blamed)]
    joint = " " if all("=" in cure for cure in cures) else ". Also "
    change = joint.join(cures) or WITHOUT_A_CAUSE + MORE_SIGNS[origin]
    if origin == "trainer":
        header = RunFolder(Path(path)).header() if path else None
        has_code = header and not header.settings.keys().isdisjoint(SOURCE_KEYS)
        option = " --config-dir .  # or wherever your code is" if has_code else ""
        return NextStep(change, f"repro cure {_quoted(path)}{option}")
    if origin in ("recorder", "command"):
        sweep = _quoted(path and Path(path).parent.parent)
        return NextStep(change, f"repro report {sweep}  # after a run with that change")
    if origin == "table":
        return NextStep(change, f"repro report {_quoted(path)}  # with a row for that run")
    return NextStep(change, f"repro diagnose {_quoted(path)} NEW_LOG --compare")


def _quoted(path: Path | str | None) -> str:
    return shlex.quote(str(short_path(Path(path)))) if path else "PATH"
