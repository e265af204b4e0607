"""Gives a sweep's runs their folders before any of them trains, and records the command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repro.config.identity import DERIVED_KEYS
from repro.config.lengths import WARMUP_STEPS
from repro.files.writing import children, ensure_writable, refuse_links_out
from repro.hashing import digest
from repro.iterables import group
from repro.store.command_files import OUT, REFUSED
from repro.store.sweep_record import SWEEP, SWEEP_LOCK, Command, Request, add_command, read_headers
from repro.sweep.planned import PlannedRun

OUT_DIR_FIX = "Choose another folder with out_dir=..."


def register(cells: Sequence[PlannedRun], command: Command | None = None) -> None:
    """Writes every header first, so that a report can tell which runs are missing."""
    for together in group(cells, lambda cell: cell.out_dir):
        out_dir = together[0].out_dir
        check_links(out_dir)
        ensure_writable(out_dir / "runs", OUT_DIR_FIX)
        for cell in together:
            cell.open_folder()
        if command:
            add_command(out_dir, replace(command, axes=_axes(together), runs=_requests(together)))


def check_links(out_dir: Path) -> None:
    """Refuses a sweep folder in which training or tracking would write through a link out of it."""
    whole = [out_dir / name for name in ("report", "hydra", "wandb.log", SWEEP, SWEEP_LOCK)]
    # wandb and a user's command make links of their own, so only their top levels are checked.
    tops = [out_dir / "wandb", *children(out_dir / "wandb"), out_dir / "runs", out_dir / REFUSED]
    for run in children(out_dir / "runs"):
        tops += [run, run / OUT]
        whole += [path for path in _readable_children(run) if path.name != OUT]
    leaving = [path for path in tops if not path.resolve().is_relative_to(out_dir.resolve())]
    refuse_links_out(out_dir, *whole, *leaving)


def _readable_children(folder: Path) -> list[Path]:
    return children(folder) if os.access(folder, os.R_OK | os.X_OK) else []


def _axes(cells: Sequence[PlannedRun]) -> dict[str, list[object]]:
    settings = [cell.settings for cell in cells]
    tied = {key for cell in cells for key in cell.config.lr_ties or ()}
    keys = {key for own in settings for key in own} - {*DERIVED_KEYS, "norm._target_", *tied}
    values = {key: group((own.get(key) for own in settings), digest) for key in sorted(keys)}
    return {key: [same[0] for same in each] for key, each in values.items() if len(each) > 1}


def _requests(cells: Sequence[PlannedRun]) -> dict[str, Request]:
    """Counts a warm-up in steps for all runs that have it, if any of them counts it so.

    Otherwise a sweep that reuses runs written the other way would fall into two curves.
    """
    headers, requests = read_headers(cell.folder for cell in cells), dict[str, Request]()
    for same in group(cells, lambda cell: (cell.config.train.steps, cell.config.optim.warmup)):
        stored = [header.settings.get(WARMUP_STEPS) for c in same if (header := headers[c.folder])]
        given = [cell.config.optim.warmup_steps for cell in same]
        steps = next((count for count in (*given, *stored) if count is not None), None)
        requests |= {cell.folder.path.name: Request(cell.config.lr_ties, steps) for cell in same}
    return requests
