"""Says whether a run was stable, spiked, degraded or diverged, and why.

It reads run folders, and loss logs from any trainer: CSV, JSON Lines, wandb exports,
trainer_state.json, TensorBoard events and console logs. A loss log alone shows no cause.
"""

import argparse
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.analysis.names import name_order, names_in_sweep
from repro.analysis.runs import Run, judge
from repro.analysis.statements import statement
from repro.cli.options import ENCODING_HELP, add_margin
from repro.curves.grouping import judge_folders
from repro.errors import UserError
from repro.files.writing import json_safe
from repro.importers.log_columns import LogOptions
from repro.importers.log_verdicts import judge_log, judge_together
from repro.importers.loss_logs import LossLog, read_log_source
from repro.store.outcome import STABLE, UNCLEAR, CauseName, Outcome, Verdict
from repro.store.records import Record
from repro.store.run_folder import RunFolder, find_runs
from repro.text import as_notes, listed, paragraphs, printable, short_path

log = logging.getLogger(__name__)


@dataclass
class Finding(Outcome):
    """What the command says about one run or log."""

    name: str
    so_far: Verdict | None = None
    """What the log of a run with no verdict shows."""
    risk: str = ""
    folder: RunFolder | None = None
    label: str = ""
    """A run's name in the terminal. `name` is that of its folder."""


def explain(
    sources: Sequence[Path], options: LogOptions, margin: float, alone: bool, compare: bool
) -> tuple[list[Finding], list[str]]:
    """Judges every run and log in the sources, in their order. Also returns notes on them."""
    notes: list[str] = []
    found: list[Finding | LossLog] = []
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        folders = find_runs(source.resolve()) if source.is_dir() else []
        found += _of_runs(folders, margin, notes) if folders else read_log_source(source, options)
    logs = [item for item in found if isinstance(item, LossLog)]
    verdicts = iter(map(judge_log, logs) if alone else judge_together(logs, margin, compare))

    def of_log(name: str, verdict: Verdict) -> Finding:
        if verdict.name == UNCLEAR:
            return Finding(name, status=UNCLEAR.value, so_far=verdict)
        cause = CauseName.NONE if verdict.name == STABLE else CauseName.UNKNOWN
        return Finding(name, status="finished", verdict=verdict, cause=cause)

    findings = [i if isinstance(i, Finding) else of_log(i.name, next(verdicts)) for i in found]
    names = names_in_sweep(finding.folder for finding in findings if finding.folder)
    return [replace(f, label=names[f.folder] if f.folder else f.name) for f in findings], notes


def _of_runs(folders: list[RunFolder], margin: float, notes: list[str]) -> list[Finding]:
    judged = judge_folders(folders, margin, notes)
    return [
        _of_run(judged[f]) if f in judged else Finding(f.path.name, status="damaged")
        for f in folders
    ]


def _of_run(run: Run) -> Finding:
    logs = None if run.verdict else run.logs
    so_far = judge(logs, None) if logs and logs.metrics else None
    return Finding(
        run.name, so_far, run.risk, run.folder, status=run.status, verdict=run.verdict,
        cause=run.cause, evidence=run.evidence,
    )  # fmt: skip


def describe(finding: Finding) -> str:
    """Gives the run's line. One in trouble also gets its signs, its cure and its folder."""
    if finding.verdict:
        said = statement(finding, finding.risk)
    elif finding.status == UNCLEAR and finding.so_far:
        said = f"no verdict, because {finding.so_far.reason}"
    else:
        so_far = f" So far, {finding.so_far.reason}." if finding.so_far else ""
        said = f"{finding.status}, so it has no verdict.{so_far}"
    lines = [f"{finding.label}: {said}"]
    for evidence in finding.evidence:
        lines.append(f"  sign of {cause_words(evidence.cause)}: {evidence}")
        if evidence.cause == finding.cause and not evidence.doubt:
            lines.append(f"  cure: {evidence.cure}")
    if finding.folder and (finding.cause or not finding.verdict):
        lines.append(f"  folder: {short_path(finding.folder.path)}")
    return "\n".join(map(printable, lines))


def _tally(findings: Sequence[Finding]) -> str:
    counts = Counter(
        "at risk" if f.risk else f.verdict.name if f.verdict else f.status for f in findings
    )
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _gather_notes(findings: Sequence[Finding], of_reading: Sequence[str]) -> list[str]:
    """Gives a note that several runs share once, with their names."""
    labels, repeated = defaultdict(list), set()
    for finding in findings:
        verdict = finding.verdict or finding.so_far
        for note in verdict.notes if verdict else ():
            labels[note].append(finding.label)
            repeated.add(f"{finding.name}: {note}.")
    own = [f"{listed(names)}: {note}." for note, names in labels.items()]
    return [*own, *(note for note in of_reading if note not in repeated)]


def _as_json(finding: Finding) -> Record:
    fields = finding.judgement()
    if finding.status == UNCLEAR and finding.so_far:
        fields |= {"reason": finding.so_far.reason, "notes": finding.so_far.notes}
    return {"name": finding.name, **fields, "status": finding.status}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro diagnose", description=__doc__)
    parser.add_argument(
        "sources",
        nargs="+",
        type=Path,
        metavar="SOURCE",
        help="a sweep's out_dir, a run's folder, or a log",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, with an object for each run"
    )
    add_margin(parser)
    logs = parser.add_argument_group("for loss logs")
    logs.add_argument("--loss-column", metavar="NAME", help="the column, key or tag of the loss")
    logs.add_argument("--step-column", metavar="NAME", help="that of the step; '' counts the rows")
    logs.add_argument(
        "--run-column", metavar="NAME", help="that which names the run, if a file holds several"
    )
    logs.add_argument(
        "--pattern",
        metavar="REGEX",
        help="read a console log with this, which has the named groups step and loss",
    )
    beside = logs.add_mutually_exclusive_group()
    beside.add_argument(
        "--compare",
        action="store_true",
        help="compare separate logs as one LR sweep, so that one can be found degraded",
    )
    beside.add_argument(
        "--alone", action="store_true", help="judge each run by itself, even those of one file"
    )
    logs.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)
    args = parser.parse_intermixed_args(arguments)

    options = LogOptions(
        args.step_column, args.loss_column, args.run_column, args.encoding, args.pattern
    )
    findings, notes = explain(args.sources, options, args.margin, args.alone, args.compare)
    if args.json:
        for note in notes:
            log.warning("%s", note)
        print(json.dumps(json_safe([*map(_as_json, findings)]), indent=1))
        return
    # Folders sort an LR of 10 before one of 3, and mix the model sizes.
    findings.sort(key=lambda finding: name_order(finding.label) if finding.folder else [])
    lines, tally = "\n".join(map(describe, findings)), _tally(findings) * (len(findings) > 1)
    print(paragraphs(lines, tally, as_notes(_gather_notes(findings, notes))))
