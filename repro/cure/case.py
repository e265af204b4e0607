"""Reads the failed run, and what its sweep says about it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repro.analysis.margin import default_margin
from repro.analysis.names import run_names
from repro.analysis.next_step import next_step
from repro.analysis.runs import Run
from repro.analysis.series import number
from repro.config.identity import (
    ALL_MATRICES,
    SOURCE_KEYS,
    model_targets,
    optimizer_targets,
    panel_keys,
    settings,
)
from repro.config.overrides import with_overrides
from repro.config.schema import Config, WandbConfig
from repro.config.user_code import file_digests
from repro.curves.grouping import CurveIndex
from repro.custom.fingerprint import changed_file
from repro.custom.summary import summarise
from repro.errors import UserError
from repro.files.writing import refuse_links_out
from repro.store.cure_results import TRIALS
from repro.store.fingerprints import read_fingerprint
from repro.store.outcome import STABLE
from repro.store.records import Header, Logs, Record
from repro.store.run_folder import CONFIG, RunFolder, find_runs
from repro.store.stored_config import allow_code, read_config
from repro.store.sweep_record import read_headers
from repro.store.upgrades.runs import missed_matrices
from repro.sweep.cells import Cell, make_cells
from repro.sweep.machine import this_machine
from repro.sweep.near_matches import UNSEEN_CHANGES
from repro.sweep.revisions import model_change

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """The run to cure, with the runs that it can be compared with."""

    run: Run
    """Judged beside its curve, as the report judges it."""
    logs: Logs
    cell: Cell
    """The run itself, with its folder for trials as `out_dir`."""
    peers: list[RunFolder]
    """The sweep's other finished runs of that seed whose losses compete with its own."""
    on_curve: list[RunFolder]
    """The peers that lie on its curve."""
    margin: float

    @property
    def config(self) -> Config:
        return self.cell.config

    @property
    def folder(self) -> RunFolder:
        return self.cell.folder

    def name_of(self, run: RunFolder) -> str:
        """Names a run of the sweep, or a trial, by what tells it from the sweep's runs."""
        return run_names(read_headers([*self.folder.siblings(), run]))[run]

    @property
    def is_healthy(self) -> bool:
        """Tells whether there is nothing to cure.

        That takes other LRs, since a calm run may be degraded.
        """
        is_calm = self.run.has_verdict(STABLE) and not self.run.cause
        loss = number(self.run.final_loss)
        is_undertrained = any(final_loss(other) < loss for other in self.on_curve)
        return bool(is_calm and (self.has_lower_lr or is_undertrained))

    @property
    def has_lower_lr(self) -> bool:
        return any(
            stored_settings(other)["optim.lr"] < self.config.optim.lr for other in self.on_curve
        )


def final_loss(folder: RunFolder) -> float:
    return number(folder.result().final_loss)


def best_of(folders: Sequence[RunFolder]) -> RunFolder | None:
    return min((f for f in folders if math.isfinite(final_loss(f))), key=final_loss, default=None)


def stored_settings(folder: RunFolder) -> Record:
    return header.settings if (header := folder.header()) else {}


def read_case(
    path: Path, margin: float | None, overrides: Sequence[str] = (), config_dir: Path | None = None
) -> Case:
    """Reads a finished run of our trainer.

    `overrides` say how the trials execute, or where the data has moved. A run with code of the
    user's needs `config_dir`.
    """
    folder = _finished_run(path)
    own, siblings, logs = stored_settings(folder), folder.siblings(), folder.logs()
    peers = [
        other
        for other in siblings
        if other != folder and _competes(stored_settings(other), own) and other.result().is_finished
    ]
    index = CurveIndex(siblings)
    run = index.judge(folder, margin, [])
    if logs.header.origin != "trainer":
        step = next_step(run, run.origin, folder.path)
        advice = f"In your loop, try this: {step.change}." if step else "It shows no sign to cure."
        raise UserError(
            f"{path} was recorded from another training loop, so repro cannot train it again. "
            f"{advice} To test remedies here, train the model with arch=custom."
        )
    on_curve = [other for other in index.neighbours(folder) if other in peers]
    config = read_config(folder, logs.header)
    allow_code(config, config_dir, "--config-dir")
    best = best_of([folder, *on_curve])
    margin = margin or default_margin(run.init_loss, final_loss(best) if best else 0.0)
    return Case(run, logs, _cell(folder, logs.header, config, overrides), peers, on_curve, margin)


def _competes(other: Record, own: Record) -> bool:
    return all(other.get(key) == own.get(key) for key in (*panel_keys(), "seed"))


def _finished_run(path: Path) -> RunFolder:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    folders = find_runs(path.absolute())
    if not folders:
        raise UserError(f"{path} is no run. Name a folder in OUT_DIR/runs.")
    if len(folders) > 1:
        failed = [folder for folder in folders if folder.result().cause]
        raise UserError(
            f"{path} holds {len(folders)} runs. Name one, such as {(failed or folders)[-1].path}."
        )
    if folders[0].header() is None or not folders[0].result().is_finished:
        raise UserError(
            f"{path} has not finished, or has lost its run.json, so there is no result to improve "
            "on. The command that began it resumes it."
        )
    run = folders[0].path
    if run.parent.name == "runs":
        refuse_links_out(run.parents[1], *filter(Path.is_symlink, (run.parent, run)))
    refuse_links_out(run.resolve(), run.resolve())
    return RunFolder(run.resolve())


def _cell(folder: RunFolder, header: Header, config: Config, overrides: Sequence[str]) -> Cell:
    for override in overrides:
        if "=" not in override or not override.startswith(("run.", "data.path=", "data.val_path=")):
            raise UserError(
                f"{override} cannot be set here, since trials must compare with the run. Only "
                "run.KEY=VALUE, data.path=PATH and data.val_path=PATH can."
            )
    # A stored path may be anywhere, and a cache holds compiled code, which would be run.
    if (cache := config.run.cache_dir) and not any("run.cache_dir=" in o for o in overrides):
        log.info("Trials use your default cache. To use the run's, add run.cache_dir=%s", cache)
    run = replace(
        config.run, stack_size=None, stack_file=None, keep_checkpoints=False, keep_snapshot=False,
        snapshot_steps=(), keep_weights=False, cache_dir=None,
    )  # fmt: skip
    config = replace(config, run=run, wandb=WandbConfig(), out_dir=str(folder.path / TRIALS))
    (cell,) = make_cells([with_overrides(config, overrides)], this_machine())
    if reason := _why_incomparable(folder, header, cell):
        raise UserError(
            f"Trials would not compare with {folder.path.name}, because {reason}. Restore that, or "
            "train the run again and cure the new one."
        )
    return replace(cell, folder=folder)


def _why_incomparable(folder: RunFolder, header: Header, cell: Cell) -> str | None:
    config, corpus = cell.config, cell.corpus
    then, now = header.settings, settings(config, corpus.fingerprint)
    for key in (*SOURCE_KEYS, "corpus", "recipe"):
        if then.get(key) != now.get(key):
            edit = f", or the data's settings in {CONFIG} were edited" if key == "corpus" else ""
            return UNSEEN_CHANGES[key].format(old=then.get(key), new=now.get(key)) + edit
    known = read_fingerprint(folder) or {}
    if name := changed_file(
        known.get("optimizer_files", {}), file_digests(optimizer_targets(config))
    ):
        return f"the file {name} has changed"
    if not model_targets(config):
        return None
    if missed_matrices(then, summarise(config, corpus.vocab_size).added_size, bool(known)):
        return UNSEEN_CHANGES[ALL_MATRICES]
    change = model_change(folder, header, config, corpus)
    return change and f"the model has changed, in {change}"
