"""Gives a sweep's runs their folders before any of them trains, and records the command."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repro.config.identity import DERIVED_KEYS
from repro.config.lengths import WARMUP_STEPS
from repro.files.writing import children, ensure_writable, refuse_links_out
from repro.hashing import digest
from repro.iterables import group
from repro.store.checkpoint import has_checkpoint, remove_checkpoints
from repro.store.fingerprints import read_fingerprint, write_fingerprint
from repro.store.records import Header
from repro.store.run_folder import RunFolder
from repro.store.sweep_record import SWEEP, SWEEP_LOCK, Command, Request, add_command, read_headers
from repro.sweep.cells import Cell

log = logging.getLogger(__name__)

OUT_DIR_FIX = "Choose another folder with out_dir=..."


def register(cells: Sequence[Cell], command: Command | None = None) -> None:
    """Writes every header first, so that a report can tell which runs are missing."""
    for together in group(cells, lambda cell: cell.out_dir):
        out_dir = together[0].out_dir
        check_links(out_dir)
        ensure_writable(out_dir / "runs", OUT_DIR_FIX)
        for cell in together:
            _open_folder(cell)
        if command:
            add_command(out_dir, replace(command, axes=_axes(together), runs=_requests(together)))


def check_links(out_dir: Path) -> None:
    """Refuses a sweep folder in which training or tracking would write through a link out of it."""
    names = "runs", "report", "hydra", "wandb.log", SWEEP, SWEEP_LOCK
    # wandb itself links to its cache from deeper folders, so only the top level is checked there.
    of_wandb = [
        path
        for path in (out_dir / "wandb", *children(out_dir / "wandb"))
        if not path.resolve().is_relative_to(out_dir.resolve())
    ]
    refuse_links_out(out_dir, *(out_dir / name for name in names), *of_wandb)


def _open_folder(cell: Cell) -> None:
    folder, fresh = cell.folder, cell.header()
    _repair_header(folder, fresh)
    stored, known = folder.header(), read_fingerprint(folder) or {}
    folder.path.mkdir(parents=True, exist_ok=True)
    if stored is None:
        folder.write_config(cell.config.sections)
        folder.write_header(fresh)
    if missing := {k: v for k, v in cell.revision.fingerprint.items() if k not in known}:
        if stored and stored.facts.size != fresh.facts.size:  # its revision has vouched for it
            stored.facts = replace(stored.facts, size=fresh.facts.size)
            folder.write_header(stored)
        write_fingerprint(folder, known | missing)


def _repair_header(folder: RunFolder, fresh: Header) -> None:
    """Restores a lost run.json. Its initial loss comes from result.json, or from training again."""
    # The header is read last, because another command may be training this run.
    result, resumable = folder.result(), has_checkpoint(folder)
    if not (resumable or result.is_finished):
        return
    stored = folder.header()
    if stored and stored.init_loss is not None:
        return
    if result.init_loss is not None:
        folder.write_header(replace(stored or fresh, init_loss=result.init_loss))
        log.warning("%s had lost its run.json, which is now repaired.", folder.path.name)
    elif not (stored and result.is_finished):  # else even its initial loss was not finite
        remove_checkpoints(folder)
        folder.rewind({})
        log.warning("%s has lost its run.json and initial loss: it trains again.", folder.path.name)


def _axes(cells: Sequence[Cell]) -> dict[str, list[object]]:
    settings = [cell.settings for cell in cells]
    tied = {key for cell in cells for key in cell.config.lr_ties or ()}
    keys = {key for own in settings for key in own} - {*DERIVED_KEYS, "norm._target_", *tied}
    values = {key: group((own.get(key) for own in settings), digest) for key in sorted(keys)}
    return {key: [same[0] for same in each] for key, each in values.items() if len(each) > 1}


def _requests(cells: Sequence[Cell]) -> dict[str, Request]:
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
