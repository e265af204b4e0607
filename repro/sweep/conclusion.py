"""Ends a sweep: settles its verdicts, writes its report, tells wandb, and lists its failures."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from repro.analysis.names import names_in_sweep
from repro.analysis.series import number
from repro.analysis.statements import statement
from repro.config.schema import WandbConfig
from repro.curves.study import Study, load_study
from repro.errors import RunsFailed, UserError
from repro.report.build import publish
from repro.store.run_folder import RunFolder
from repro.sweep.planned import PlannedRun
from repro.text import counted, printable, short_path
from repro.tracking.launch import Tracked, enabled, send

log = logging.getLogger(__name__)


def conclude(
    cells: Sequence[PlannedRun],
    out_dirs: Iterable[Path],
    show: Callable[[Study, Path], None] = publish,
    margin: float | None = None,
    noise: float | None = None,
) -> None:
    """Ends the sweep in each folder. `show` prints its results and writes its report."""
    for out_dir in sorted(out_dirs):
        try:
            study = load_study([out_dir])
            changed = settle_verdicts(study)
            # A stored verdict is always that of the default margin.
            study = load_study([out_dir], margin, noise=noise) if margin or noise else study
            log_trouble(study)
            show(study, out_dir / "report")
        except UserError:
            raise_failures(cells)  # a full disk fails both, and the runs matter more
            raise
        _tell_wandb(out_dir, [cell for cell in cells if cell.out_dir == out_dir], changed)
    raise_failures(cells)


def tracked(cells: Iterable[PlannedRun]) -> list[Tracked]:
    return list({cell.folder: cell.config.wandb for cell in cells}.items())


def _tell_wandb(out_dir: Path, cells: Sequence[PlannedRun], changed: Sequence[RunFolder]) -> None:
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
    send(out_dir, finished, config, answers_agent=True, final_loss=final_loss)


def objective(cell: PlannedRun) -> float:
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
        notes_aside = stored.verdict and replace(stored.verdict, notes=run.verdict.notes)
        if (run.verdict, run.cause) != (notes_aside, stored.cause):
            folder.write_result(replace(stored.judged_as(run), origin=run.origin))
            changed.append(folder)
    return changed


def log_trouble(study: Study) -> None:
    """Lists the runs that are unstable or at risk, each with its folder."""
    names = names_in_sweep(study.by_folder)
    lines = [
        f"{names[folder]}: {statement(run, run.risk)}\n  {printable(short_path(folder.path))}"
        for folder, run in study.by_folder.items()
        if run.at_risk or run.is_unstable
    ]
    if lines:
        heading = "Unstable or at risk (`repro diagnose` and `repro cure` take a run's folder):"
        log.info("\n%s", "\n".join([heading, *lines]))


def raise_failures(cells: Sequence[PlannedRun]) -> None:
    """Raises RunsFailed, with each run that did not finish, and where to look."""
    results = {cell.folder: cell.folder.result() for cell in cells}
    if not (failed := {f: result for f, result in results.items() if not result.is_finished}):
        return
    lines = [f"{counted(len(failed), 'run')} failed. The same command tries again."]
    names = names_in_sweep(failed)
    for folder, result in failed.items():
        if result.status == "failed":
            lines += [f"{names[folder]}: {result.error}", f"  {folder.traceback_path}"]
        else:
            lines += [f"{names[folder]}: did not finish", f"  {folder.path}"]
    raise RunsFailed("\n".join(lines))
