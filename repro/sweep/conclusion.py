"""Ends a sweep: settles its verdicts, writes its report, tells wandb, and lists its failures."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from repro.analysis.names import names_in_sweep
from repro.analysis.series import number
from repro.config.schema import WandbConfig
from repro.curves.study import Study, load_study
from repro.errors import RunsFailed, UserError
from repro.iterables import group
from repro.store.run_folder import RunFolder
from repro.sweep.planned import PlannedRun
from repro.text import counted, listed
from repro.tracking.launch import Tracked, enabled, send


def conclude(
    cells: Sequence[PlannedRun],
    out_dirs: Iterable[Path],
    show: Callable[[Study, Path], None],
    margin: float | None = None,
    noise: float | None = None,
) -> list[Study]:
    """Ends the sweep in each folder, and returns their studies. `show` writes each report."""
    studies = []
    for out_dir in sorted(out_dirs):
        try:
            study = load_study([out_dir])
            changed = settle_verdicts(study)
            # A stored verdict is always that of the default margin.
            study = load_study([out_dir], margin, noise=noise) if margin or noise else study
            show(study, out_dir / "report")
            studies.append(study)
        except UserError:
            raise_failures(cells)  # a full disk fails both, and the runs matter more
            raise
        _tell_wandb(out_dir, [cell for cell in cells if cell.out_dir == out_dir], changed)
    raise_failures(cells)
    return studies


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


def raise_failures(cells: Sequence[PlannedRun]) -> None:
    """Raises RunsFailed, with each run that did not finish, and where to look."""
    results = {cell.folder: cell.folder.result() for cell in cells}
    if not (failed := {f: result for f, result in results.items() if not result.is_finished}):
        return
    lines = [f"{counted(len(failed), 'run')} failed. The same command tries again."]
    names = names_in_sweep(failed)
    for same in group(failed, lambda folder: failed[folder].error):
        error = failed[same[0]].error
        lines.append(f"{listed([names[folder] for folder in same])}: {error or 'did not finish'}")
        lines.append(f"  {same[0].traceback_path if error else same[0].path}")
    raise RunsFailed("\n".join(lines))
