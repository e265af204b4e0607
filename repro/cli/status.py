"""Shows how far a sweep has come: its runs, their steps, losses and signs, and the time left.

It only reads the sweep's files, so it works from any terminal that sees them.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from repro.analysis.names import name_order, names_in_sweep
from repro.analysis.statements import ending, loss_text
from repro.analysis.status import LIVE, STATES, RunStatus, Status, headline, read_status, signs
from repro.errors import UserError
from repro.files.writing import json_safe
from repro.store.activity import SILENT_SECONDS
from repro.store.records import Record
from repro.store.run_folder import RunFolder, find_runs
from repro.text import as_notes, duration, listed, paragraphs, printable, short_path, table

STATUS_FORMAT = 1
MAX_LISTED = 20

Names = Mapping[RunFolder, str]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro status", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep's out_dir, or one run")
    parser.add_argument("--json", action="store_true", help="print a JSON object, with every run")
    args = parser.parse_args(arguments)

    folder = args.folder.expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"{args.folder} is not a folder. Name a sweep's out_dir.")
    if not (folders := find_runs(folder)):
        raise UserError(
            f"{args.folder} holds no runs. Name a sweep's out_dir. A sweep that has just begun "
            "has none until its data is tokenised."
        )
    names = names_in_sweep(folders)
    status = read_status(sorted(folders, key=lambda run: name_order(names[run])))
    if args.json:
        print(json.dumps(json_safe(_as_json(status, names)), indent=1))
    else:
        print(describe(status, names))


def describe(status: Status, names: Names) -> str:
    def having(*states: str) -> list[RunStatus]:
        return [run for run in status.runs if run.state in states]

    queued = [
        f"{state.capitalize()}: {listed([names[run.folder] for run in having(state)], 4)}"
        for state in ("waiting", "submitted", "not started")
        if having(state)
    ]
    return paragraphs(
        headline(status),
        _live_table(having(*LIVE), names),
        "\n".join(queued),
        _listing("Ended early:", having("stopped", "failed", "damaged"), names),
        _listing("Finished:", having("finished"), names),
        as_notes(note for run in status.runs if (note := _what_to_do(run))),
    )


def _live_table(runs: Sequence[RunStatus], names: Names) -> str:
    rows = [("run", "state", "step", "loss", "time left", "signs")]
    for run in runs:
        state, silent = run.state, run.seconds_silent or 0.0
        if state == "training" and silent > SILENT_SECONDS:
            state += f" (no step for {duration(silent)})"
        loss = loss_text(run.loss) if run.step else "-"
        left = duration(run.seconds_left) if run.seconds_left else "-"
        rows.append((names[run.folder], state, _step(run), loss, left, signs(run) or "-"))
    return table(rows) if runs else ""


def _listing(heading: str, runs: Sequence[RunStatus], names: Names) -> str:
    """Gives each run a line, and one in trouble its folder. Those come first."""
    troubled = {run.folder for run in runs if run.state != "finished" or run.folder.result().cause}
    lines = [heading]
    for run in sorted(runs, key=lambda run: run.folder not in troubled)[:MAX_LISTED]:
        lines.append(f"{names[run.folder]}: {_line(run)}")
        if run.folder in troubled:
            path = run.folder.traceback_path if run.error else run.folder.path
            lines.append(f"  {short_path(path)}")
    if len(runs) > MAX_LISTED:
        lines.append(f"and {len(runs) - MAX_LISTED:,} more, which --json lists")
    return "\n".join(map(printable, lines)) if runs else ""


def _line(run: RunStatus) -> str:
    if run.state == "finished":
        return ending(run.loss, signs(run))
    if run.state == "damaged":
        return "its run.json is lost or damaged"
    ago = "" if run.seconds_silent is None else f", {duration(run.seconds_silent)} ago"
    return f"{run.state} at step {_step(run)}{ago}" + (f": {run.error}" if run.error else "")


def _step(run: RunStatus) -> str:
    return f"{run.step:,}" + (f" of {run.steps:,}" if run.steps else "")


def _what_to_do(run: RunStatus) -> str:
    if run.state == "submitted":
        return (
            "No command is waiting for the submitted runs, and only `squeue` knows whether Slurm "
            "still has them. Repeat the sweep's command to wait for them, or to submit them again."
        )
    if run.state not in ("stopped", "not started", "failed", "damaged"):
        return ""
    if run.header and run.header.origin == "recorder":
        return "To resume a recorded run, start its loop again with the same Recorder arguments."
    if run.header and run.header.origin == "command":
        return "To resume, repeat the command that began the sweep. An unfinished trial runs again."
    return (
        "To resume, repeat the command that began the sweep. Each run goes on from its checkpoint."
    )


def _as_json(status: Status, names: Names) -> Record:
    return {
        "format": STATUS_FORMAT,
        "counts": {state: sum(run.state == state for run in status.runs) for state in STATES},
        "seconds_left": None if status.is_lower_bound else status.seconds_left,
        "seconds_left_at_least": status.seconds_left if status.is_lower_bound else None,
        "adds_runs": status.adds_runs,
        "runs": [
            {
                "name": run.folder.path.name,
                "label": names[run.folder],
                **{key: value for key, value in vars(run).items() if key != "header"},
                "folder": str(run.folder.path),
                "signs": signs(run),
            }
            for run in status.runs
        ],
    }
