"""Records a training run in its folder, and watches it as it goes."""

import dataclasses
import logging
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import numpy as np

from repro.analysis.causes import CAUSES, AttentionLogitGrowth
from repro.analysis.runs import make_result
from repro.analysis.series import losses
from repro.analysis.statements import ending, trouble
from repro.analysis.verdict import LossMonitor
from repro.files.writing import write_text
from repro.store.checkpoint import (
    CHECKPOINT,
    SNAPSHOT,
    Checkpoint,
    keep_snapshot,
    remove_checkpoints,
    remove_snapshot,
    save_checkpoint,
    save_weights,
    saved_steps,
)
from repro.store.head_maps import head_maps
from repro.store.provenance import provenance
from repro.store.records import Logs, Record
from repro.store.run_folder import METRICS, PROBES
from repro.sweep.cells import Cell

log = logging.getLogger(__name__)

COLLAPSE = AttentionLogitGrowth()

OnProgress = Callable[[str, int], None]
"""Takes a run's name and the step that it has reached."""


class FolderLog:
    """Writes what the training loop reports into a run's folder.

    The caller holds the run's lock.
    """

    def __init__(
        self, cell: Cell, resumed: Checkpoint | None, execution: Record, on_progress: OnProgress
    ) -> None:
        self.cell, self.folder, self.on_progress = cell, cell.folder, on_progress
        self.name = cell.name or cell.folder.path.name
        # Not a copy: the stack keeps `execution` up to date.
        self.execution = ChainMap({"resumed_at": resumed and resumed.step}, execution)
        self.folder.rewind(resumed.log_sizes if resumed else {}, resumed.step if resumed else 0)
        self.folder.write_config(cell.config.sections)
        logs = self.folder.logs()
        self.header = logs.header
        self.monitor = LossMonitor(self.header.init_loss).feed(losses(logs.metrics))
        self._warned = False
        self._awaits_trouble = cell.config.run.keep_snapshot and not (
            self.monitor.jumps or saved_steps(self.folder, SNAPSHOT) or _shows_a_sign(logs)
        )

    def start(self, init_loss: float) -> None:
        # Another command may have added a tie since the header was read.
        self.header = dataclasses.replace(self.folder.header() or self.header, init_loss=init_loss)
        self.folder.write_header(self.header)
        self.monitor = LossMonitor(init_loss)

    def log_steps(self, rows: list[dict[str, float]]) -> None:
        self.folder.append(METRICS, rows)
        self.monitor.feed(losses(rows))
        if self.monitor.jumps:
            self._keep_snapshot(before=self.monitor.jumps[0].start)
        self.on_progress(self.folder.path.name, self.monitor.step)

    def log_heads(self, first_step: int, heads_SLH3: np.ndarray) -> None:
        self.folder.append_head_maps(head_maps(first_step, heads_SLH3))

    def log_probe(self, record: dict[str, Any]) -> None:
        self.folder.append(PROBES, [record])
        logs = Logs(self.header, [], [record])
        if not self._warned and (sign := COLLAPSE.sign(logs)) and not COLLAPSE.doubt(logs, False):
            self._warned = True
            log.warning("%s: %s", self.name, COLLAPSE.risk(logs, sign))
        if self._awaits_trouble and _shows_a_sign(logs):
            self._keep_snapshot(before=record["step"])

    def _keep_snapshot(self, before: int) -> None:
        """Keeps the older checkpoint at the first trouble, since trouble starts before it shows."""
        if not self._awaits_trouble:
            return
        self._awaits_trouble = False
        try:
            if (step := min(saved_steps(self.folder, CHECKPOINT), default=before)) < before:
                keep_snapshot(self.folder, step)
        except OSError as error:  # not worth the run
            log.warning("%s keeps no snapshot: %s.", self.name, error.strerror)

    def loss_jumped_after(self, step: int) -> bool:
        return any(jump.seen > step for jump in self.monitor.jumps[-1:])

    def is_hopeless(self) -> bool:
        return self.monitor.is_hopeless(self.cell.config.train.steps)

    def checkpoint(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        save_checkpoint(self.folder, step, arrays)
        if step in self.cell.config.run.snapshot_steps:
            keep_snapshot(self.folder, step)

    def finish(self, final_loss: float, arrays: Callable[[], dict[str, np.ndarray]]) -> None:
        if self.cell.config.run.keep_weights:
            save_weights(self.folder, self.monitor.step, arrays())
        keep = self.cell.config.run.keep_checkpoints
        if keep:
            self.checkpoint(self.monitor.step, arrays())
        self.folder.sync_logs()
        logs = self.folder.logs()
        result = make_result(logs, "finished", final_loss)
        if result.verdict == "diverged":  # it may go non-finite with no sign
            self._keep_snapshot(before=result.verdict_step or self.monitor.step)
        elif result.verdict == "stable" and not result.cause:
            for step in saved_steps(self.folder, SNAPSHOT):
                if step not in self.cell.config.run.snapshot_steps:
                    remove_snapshot(self.folder, step)
        result.provenance = {**provenance(), **self.execution}
        self.folder.write_result(result)
        remove_checkpoints(self.folder, keep=int(keep))
        self.on_progress(self.folder.path.name, self.cell.config.train.steps)
        log.info("%s: %s", self.name, ending(final_loss, trouble(result, logs)))

    def refuse(self, reason: str) -> None:
        """Fails a run whose losses are false, and moves them to where nothing judges them."""
        remove_checkpoints(self.folder)
        self.folder.set_aside(from_step=0)
        record_early_end(self.cell, "failed", f"{reason}\n")
        self.on_progress(self.folder.path.name, self.cell.config.train.steps)


def record_early_end(cell: Cell, status: str, traceback: str | None = None) -> None:
    """Marks a run as failed or interrupted, unless it had finished."""
    folder = cell.folder
    if folder.result().is_finished:
        return
    error = traceback and traceback.strip().splitlines()[-1]
    try:
        if traceback:
            write_text(folder.traceback_path, traceback)
        result = make_result(folder.logs(), status)
        folder.write_result(dataclasses.replace(result, error=error, provenance=provenance()))
    except OSError:
        # Most likely a full disk. The run stays unfinished, so the next command takes it up.
        log.error("%s: %s, and that could not be recorded: %s", folder.path.name, status, error)


def _shows_a_sign(logs: Logs) -> bool:
    return any(cause.sign(logs) for cause in CAUSES.values() if cause.shows_in_one_probe)
