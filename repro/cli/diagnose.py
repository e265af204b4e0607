"""Says whether a run was stable, spiked, degraded or diverged, and why.

It reads run folders, and loss logs from any trainer: CSV, JSON Lines, wandb exports,
trainer_state.json, TensorBoard events and console logs. A loss log shows few causes.
"""

import argparse
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.analysis.names import name_order
from repro.analysis.statements import statement
from repro.cli.options import ENCODING_HELP, add_margin, positive
from repro.files.writing import json_safe
from repro.importers.log_columns import LogOptions
from repro.report.findings import Finding, explain
from repro.store.outcome import UNCLEAR
from repro.store.records import Record
from repro.text import as_notes, listed, paragraphs, printable, short_path

log = logging.getLogger(__name__)


def describe(finding: Finding) -> str:
    """Gives the run's line. One in trouble also gets its signs, what to try and its folder."""
    if finding.verdict:
        said = statement(finding, finding.risk)
    elif finding.status == UNCLEAR and finding.so_far:
        said = f"no verdict, because {finding.so_far.reason}"
    else:
        so_far = f" So far, {finding.so_far.reason}." if finding.so_far else ""
        said = f"{finding.status}, so it has no verdict.{so_far}"
    lines = [f"{finding.label}: {said}"]
    lines += [f"  sign of {cause_words(sign.cause)}: {sign}" for sign in finding.evidence]
    lines += [f"  {line}" for line in finding.next_step.lines()] if finding.next_step else []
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
    step = finding.next_step and finding.next_step._asdict()
    return {"name": finding.name, **fields, "status": finding.status, "next_step": step}


def add_log_options(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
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
    logs.add_argument(
        "--lrs",
        type=lambda text: tuple(map(positive, text.split(","))),
        default=(),
        metavar="LR,LR,...",
        help="the peak LR of each log, in their order, if the logs do not give it",
    )
    return logs


def log_options(args: argparse.Namespace) -> LogOptions:
    return LogOptions(
        args.step_column, args.loss_column, args.run_column, args.encoding, args.pattern, args.lrs
    )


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
    logs = add_log_options(parser)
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

    findings, notes = explain(
        args.sources, log_options(args), args.margin, args.alone, args.compare
    )
    if args.json:
        for note in notes:
            log.warning("%s", note)
        print(json.dumps(json_safe([*map(_as_json, findings)]), indent=1))
        return
    # Folders sort an LR of 10 before one of 3, and mix the model sizes.
    findings.sort(key=lambda finding: name_order(finding.label) if finding.folder else [])
    lines, tally = "\n".join(map(describe, findings)), _tally(findings) * (len(findings) > 1)
    print(paragraphs(lines, tally, as_notes(_gather_notes(findings, notes))))
