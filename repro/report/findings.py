"""`repro.diagnose`: says of each run or log whether it was stable, and if not, why."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro.analysis.diagnosis import diagnose_log
from repro.analysis.margin import DEFAULT_MARGIN
from repro.analysis.names import names_in_sweep
from repro.analysis.next_step import NextStep, next_step
from repro.analysis.runs import Run, judge
from repro.curves.grouping import judge_folders
from repro.errors import UserError
from repro.importers.log_columns import LogOptions
from repro.importers.log_verdicts import judge_log, judge_together
from repro.importers.loss_logs import LossLog, read_log_source
from repro.store.outcome import UNCLEAR, Outcome, Verdict
from repro.store.run_folder import RunFolder, find_runs


@dataclass
class Finding(Outcome):
    """What is known of one run, or of one stage of a log."""

    name: str
    so_far: Verdict | None = None
    """What the log of a run with no verdict shows, or why it is `unclear`."""
    risk: str = ""
    folder: RunFolder | None = None
    label: str = ""
    """A run's name in the terminal. `name` is that of its folder."""
    log: LossLog | None = field(default=None, repr=False, compare=False)
    """The steps and losses that were read from someone's log."""
    next_step: NextStep | None = None
    """What to try on a run in trouble, and the command that tests it."""


def diagnose(
    *sources: str | os.PathLike[str],
    margin: float | None = None,
    compare: bool = False,
    alone: bool = False,
    lrs: Sequence[float] = (),
    **options: str | None,
) -> list[Finding]:
    """Judges every run folder and loss log in the sources, in their order.

    The arguments are the options of `repro diagnose`, such as `loss_column` and `pattern`. Bad
    input raises a UserError.
    """
    named = LogOptions(**options, lrs=tuple(lrs))
    return explain([*map(Path, sources)], named, margin, alone, compare)[0]


def explain(
    sources: Sequence[Path], options: LogOptions, margin: float | None, alone: bool, compare: bool
) -> tuple[list[Finding], list[str]]:
    """Also returns notes on the run folders."""
    compare, lrs = compare or bool(options.lrs), options.lrs
    if alone and compare:
        raise UserError("--alone compares nothing. Leave it out, or --compare and --lrs.")
    notes: list[str] = []
    found: list[Finding | LossLog] = []
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        folders = find_runs(source.resolve()) if source.is_dir() else []
        found += _of_runs(folders, margin, notes) if folders else read_log_source(source, options)
    logs = [item for item in found if isinstance(item, LossLog)]
    verdicts = iter(
        map(judge_log, logs)
        if alone
        else judge_together(logs, margin or DEFAULT_MARGIN, compare, lrs)
    )
    findings = [i if isinstance(i, Finding) else _of_log(i, next(verdicts)) for i in found]
    names = names_in_sweep(finding.folder for finding in findings if finding.folder)
    return [replace(f, label=names[f.folder] if f.folder else f.name) for f in findings], notes


def _of_log(log: LossLog, verdict: Verdict) -> Finding:
    if verdict.name == UNCLEAR:
        return Finding(log.name, verdict, log=log, status=UNCLEAR.value)
    found = Finding(log.name, log=log, status="finished", verdict=verdict, final_loss=log.ending)
    found.cause, found.evidence = diagnose_log(log.steps, log.losses, log.lrs, verdict)
    return replace(found, next_step=next_step(found, "log", log.path))


def _of_runs(folders: list[RunFolder], margin: float | None, notes: list[str]) -> list[Finding]:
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
        cause=run.cause, evidence=run.evidence, final_loss=run.final_loss,
        next_step=next_step(run, run.origin, run.folder.path if run.folder else None),
    )  # fmt: skip
