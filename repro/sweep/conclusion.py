"""How a sweep ends: its final verdicts, its report, wandb, and the list of its failures."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from repro.analysis.runs import judgement
from repro.curves.study import Study, load_study
from repro.errors import RunsFailed, UserError
from repro.files.writing import strict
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
    for run in study.runs:
        stored = run.folder and run.folder.result()
        if not (run.folder and run.verdict and stored) or stored["status"] != "finished":
            continue
        final = strict(judgement(run.verdict, run.cause, run.evidence))
        is_new = any(stored.get(key) != final[key] for key in ("verdict", "verdict_step", "cause"))
        if is_new or stored.get("reason") != final["reason"]:
            run.folder.write_result({**stored, **final})
            changed.append(run.folder)
        if is_new or run.verdict.name != "stable":
            said = ", ".join(filter(None, [run.verdict.name, run.cause]))
            log.info("%s: %s: %s.", run.name, said, run.verdict.reason)
    return changed


def raise_failures(cells: Sequence[Cell]) -> None:
    lines = []
    for folder in dict.fromkeys(cell.folder for cell in cells):
        result = folder.result() or {}
        if result.get("status") == "failed":
            lines.append(f"  {folder.traceback_path}\n    {result['error']}")
        elif result.get("status") != "finished":
            lines.append(f"  {folder.path}\n    did not finish")
    if lines:
        raise RunsFailed(
            "\n".join([f"{len(lines)} run(s) failed. The same command retries them.", *lines])
        )
