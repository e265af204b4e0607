"""Explains run folders, and judges anyone's loss logs: CSV, JSON Lines, wandb exports,
trainer_state.json and TensorBoard events.
"""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repro.analysis.evidence import Evidence
from repro.analysis.runs import Run, judge, judgement, read_runs
from repro.analysis.verdict import Verdict
from repro.cli.options import add_margin
from repro.config.identity import curve_settings
from repro.curves.study import make_study
from repro.errors import UserError
from repro.files.writing import strict
from repro.importers.log_columns import LogOptions
from repro.importers.log_files import find_logs
from repro.importers.log_verdicts import judge_log, judge_together
from repro.importers.loss_logs import LossLog, NoLossError, read_loss_logs
from repro.store.run_folder import RunFolder, find_runs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Verdict | None
    cause: str = ""
    evidence: Sequence[Evidence] = ()
    status: str = "finished"
    so_far: Verdict | None = None
    """What the log of a run with no verdict shows."""


def explain(
    sources: Sequence[Path], options: LogOptions, margin: float, alone: bool = False
) -> list[Finding]:
    found: list[Finding | LossLog] = []
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        folders = find_runs(source.resolve()) if source.is_dir() else []
        found += _explain_runs(source, folders, margin) if folders else _read_logs(source, options)
    logs = [item for item in found if isinstance(item, LossLog)]
    verdicts = iter(map(judge_log, logs) if alone else judge_together(logs, margin))

    def of_log(name: str, verdict: Verdict) -> Finding:
        return Finding(name, verdict, "" if verdict.name == "stable" else "unknown")

    return [i if isinstance(i, Finding) else of_log(i.name, next(verdicts)) for i in found]


def _read_logs(source: Path, options: LogOptions) -> list[LossLog]:
    logs: list[LossLog] = []
    refusal = UserError(f"{source} holds no runs, trainer_state.json or TensorBoard events.")
    for path in find_logs(source):
        try:
            logs += read_loss_logs(path, options)
        except NoLossError as error:  # such as the folder of events that holds only hparams
            refusal = error
    if not logs:
        raise refusal
    return logs


def _explain_runs(source: Path, folders: list[RunFolder], margin: float) -> list[Finding]:
    runs, notes = read_runs([*folders, *_rest_of_curve(folders)], str(source))
    for note in notes:
        log.warning("%s", note)
    judged = {
        run.folder: run for run in (*runs, *(make_study(runs, (), margin).runs if runs else ()))
    }
    return [
        _of_run(judged[f]) if f in judged else Finding(f.path.name, None, status="damaged")
        for f in folders
    ]


def _rest_of_curve(folders: list[RunFolder]) -> Iterator[RunFolder]:
    """One run of a sweep is judged beside its neighbours, as the report judges it."""

    def curve(folder: RunFolder) -> object:
        header = folder.header()
        return header and (curve_settings(header["settings"]), header["settings"]["seed"])

    first, *others = folders
    if not others and first.path.parent.name == "runs" and (own := curve(first)):
        yield from (f for f in find_runs(first.path.parent) if f != first and curve(f) == own)


def _of_run(run: Run) -> Finding:
    if run.verdict:
        return Finding(run.name, run.verdict, run.cause, run.evidence)
    logs = run.logs
    so_far = judge(logs, None) if logs and logs.metrics else None
    return Finding(run.name, None, status=run.status, so_far=so_far)


def describe(finding: Finding) -> str:
    verdict = finding.verdict
    if verdict is None:
        so_far = f" So far, {finding.so_far.reason}." if finding.so_far else ""
        return f"{finding.name}: {finding.status}, so it has no verdict.{so_far}"
    since = "" if verdict.step is None else f" from step {verdict.step}"
    lines = [f"{finding.name}: {verdict.name}{since}", f"  {verdict.reason}"]
    if finding.cause:
        lines.append(f"  cause: {finding.cause}")
    for evidence in finding.evidence:
        lines.append(f"  sign of {evidence.cause}: {evidence}")
        if evidence.cause == finding.cause and not evidence.doubt:
            lines.append(f"  cure: {evidence.cure}")
    lines += [f"  note: {note}" for note in verdict.notes]
    # A name from a file must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro diagnose", description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument("--json", action="store_true", help="print one list, an object a run")
    add_margin(parser)
    logs = parser.add_argument_group("for logs")
    logs.add_argument("--loss-column", metavar="NAME", help="the column, key or tag to judge")
    logs.add_argument("--step-column", metavar="NAME", help="'' numbers the rows")
    logs.add_argument("--run-column", metavar="NAME", help="tells the runs in one file apart")
    logs.add_argument("--alone", action="store_true", help="never compare one log with another")
    logs.add_argument("--encoding", help="if it is neither UTF-8 nor UTF-16")
    args = parser.parse_intermixed_args(arguments)

    options = LogOptions(args.step_column, args.loss_column, args.run_column, args.encoding)
    findings = explain(args.sources, options, args.margin, args.alone)
    if args.json:
        objects = [
            {"name": f.name, **judgement(f.verdict, f.cause, f.evidence), "status": f.status}
            for f in findings
        ]
        print(json.dumps(strict(objects), indent=1))
        return
    print("\n\n".join(map(describe, findings)))
    if len(findings) > 1:
        counts = Counter(f.verdict.name if f.verdict else f.status for f in findings)
        print("\n" + ", ".join(f"{count} {name}" for name, count in counts.most_common()))
