"""Ends a sweep: settles its verdicts, writes its report, tells wandb, and lists its failures."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from repro.analysis.runs import verdict_fields
from repro.curves.study import Study, load_study
from repro.errors import RunsFailed, UserError
from repro.report.build import publish
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from repro.tracking.launch import send

log = logging.getLogger(__name__)


def conclude(cells: Sequence[Cell], out_dirs: Iterable[Path]) -> None:
    for out_dir in sorted(out_dirs):
        try:
            study = load_study([out_dir])
            changed = settle_verdicts(study)
            publish(study, out_dir / "report")
        except UserError:
            raise_failures(cells)  # a full disk fails both, and the runs matter more
            raise
        tracking = next((c.config.wandb for c in cells if c.out_dir == out_dir), None)
        if tracking and tracking.mode != "disabled":
            send(out_dir, changed, tracking, tracking.timeout_seconds)
    raise_failures(cells)


def settle_verdicts(study: Study) -> list[RunFolder]:
    """Gives each result.json the report's verdict and cause. Returns the runs that changed."""
    changed = []
    for folder, run in study.by_folder.items():
        stored = folder.result()
        if not (run.verdict and stored.is_finished):
            continue
        final = replace(stored, **verdict_fields(run.verdict, run.cause, run.evidence))
        gist = attrgetter("verdict", "verdict_step", "cause")
        is_new = gist(final) != gist(stored)
        if is_new or final.reason != stored.reason:
            folder.write_result(replace(final, origin=run.origin))
            changed.append(folder)
        if is_new or run.verdict.name != "stable":
            said = ", ".join(filter(None, [run.verdict.name, run.cause]))
            log.info("%s: %s: %s.", run.name, said, run.verdict.reason)
    return changed


def raise_failures(cells: Sequence[Cell]) -> None:
    """Raises RunsFailed, with a line for each run that did not finish."""
    lines = []
    for folder in dict.fromkeys(cell.folder for cell in cells):
        result = folder.result()
        if result.status == "failed":
            lines.append(f"  {folder.traceback_path}\n    {result.error}")
        elif not result.is_finished:
            lines.append(f"  {folder.path}\n    did not finish")
    if lines:
        raise RunsFailed(
            "\n".join([f"{len(lines)} run(s) failed. The same command retries them.", *lines])
        )
