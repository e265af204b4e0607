"""Ends a sweep: settles its verdicts, writes its report, tells wandb, and lists its failures."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from statistics import fmean

from repro.analysis.runs import verdict_fields
from repro.analysis.series import number
from repro.config.schema import WandbConfig
from repro.curves.study import Study, load_study
from repro.errors import RunsFailed, UserError
from repro.report.build import publish
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from repro.tracking.launch import Tracked, enabled, send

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
        _tell_wandb(out_dir, [cell for cell in cells if cell.out_dir == out_dir], changed)
    raise_failures(cells)


def tracked(cells: Iterable[Cell]) -> list[Tracked]:
    return list({cell.folder: cell.config.wandb for cell in cells}.items())


def _tell_wandb(out_dir: Path, cells: Sequence[Cell], changed: Sequence[RunFolder]) -> None:
    """Sends the report, the verdicts that changed, and any finished run that has not arrived."""
    if not (ours := enabled(tracked(cells))):
        return
    config = ours[0][1]
    # The runs of earlier commands stay where they were sent.
    as_before = WandbConfig(config.mode, timeout_seconds=config.timeout_seconds)
    runs = enabled(list((dict.fromkeys(changed, as_before) | dict(tracked(cells))).items()))
    finished = [(folder, own) for folder, own in runs if folder.result().is_finished]
    is_whole = all(cell.folder.result().is_finished for cell in cells)
    final_loss = fmean(map(objective, cells)) if is_whole else None
    send(out_dir, finished, config, is_trial=True, final_loss=final_loss)


def objective(cell: Cell) -> float:
    """Returns the final loss, or the initial one in place of a NaN, which would end a search."""
    result = cell.folder.result()
    loss = number(result.final_loss)
    return loss if math.isfinite(loss) else number(result.init_loss)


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
        if is_new or (final.reason, final.at_risk) != (stored.reason, stored.at_risk):
            folder.write_result(replace(final, origin=run.origin))
            changed.append(folder)
        if is_new or run.verdict.name != "stable":
            cause = f"at risk ({run.risk})" if run.at_risk else run.cause
            said = ", ".join(filter(None, [run.verdict.name, cause]))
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
