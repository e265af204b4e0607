"""Records a training run in its folder, and watches it as it goes."""

import dataclasses
import logging
import time
from collections import ChainMap, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from repro.analysis.causes import CAUSES, AttentionLogitGrowth
from repro.analysis.runs import make_result
from repro.analysis.series import losses
from repro.analysis.symptoms import IDLE_PROBES, idle_experts
from repro.analysis.verdict import LossMonitor
from repro.config.schema import Config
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
from repro.store.head_maps import SIGNALS, head_maps
from repro.store.outcome import DIVERGED, STABLE
from repro.store.provenance import provenance
from repro.store.records import Logs, Record
from repro.store.run_folder import METRICS, PROBES
from repro.sweep.cells import Cell

log = logging.getLogger(__name__)

COLLAPSE = AttentionLogitGrowth()

OnProgress = Callable[[str, int], None]
"""Takes a run's name and the step that it has reached."""


class Throughput:
    """Keeps a stack's `tokens_per_second` up to date, without the first steps, which compile."""

    def __init__(self, config: Config, execution: Record) -> None:
        self._tokens_per_step = config.train.batch_size * config.train.seq_len
        self._execution, self._created = execution, time.perf_counter()
        self._first: tuple[int, float] | None = None
        self._early_steps = self._later_steps = 0

    def add(self, rows: list[Record]) -> None:
        now = time.perf_counter()
        first_step, began = self._first = self._first or (rows[0]["step"], now)
        if rows[0]["step"] == first_step:  # all that a very short run has
            self._early_steps += len(rows)
            rate = self._early_steps / (now - self._created)
        else:
            self._later_steps += len(rows)
            rate = self._later_steps / (now - began)
        self._execution["tokens_per_second"] = rate * self._tokens_per_step


class FolderLog:
    """Writes what the training loop reports into a run's folder.

    The caller holds the run's lock.
    """

    def __init__(
        self,
        cell: Cell,
        resumed: Checkpoint | None,
        execution: Record,
        throughput: Throughput,
        on_progress: OnProgress,
    ) -> None:
        self.cell, self.folder, self.on_progress = cell, cell.folder, on_progress
        self.throughput = throughput
        self.name = cell.name or cell.folder.path.name
        # Not a copy: the stack keeps `execution` up to date.
        self.execution = ChainMap({"resumed_at": resumed and resumed.step}, execution)
        self.folder.rewind(resumed.log_sizes if resumed else {}, resumed.step if resumed else 0)
        self.folder.write_config(cell.config.sections)
        logs = self.folder.logs()
        self.header = logs.header
        self.monitor = LossMonitor(self.header.init_loss).feed(losses(logs.metrics))
        self.has_ended = False
        # A sweep lists its runs' trouble once, at its end.
        self._warned = self._warned_of_experts = not cell.name
        # Each sign is judged against the run's start.
        self._first_probe = [*logs.probes[:1]]
        self._probes = deque(logs.probes, maxlen=IDLE_PROBES)
        self._awaits_trouble = cell.config.run.keep_snapshot and not (
            self.monitor.jumps or saved_steps(self.folder, SNAPSHOT) or _shows_a_sign(logs)
        )

    def start(self, init_loss: float) -> None:
        self.header = dataclasses.replace(self.header, init_loss=init_loss)
        self.folder.write_header(self.header)
        self.monitor = LossMonitor(init_loss)

    def log_steps(self, rows: list[Record]) -> None:
        self.throughput.add(rows)
        if "head_entropy" in rows[0]:
            heads = {name: np.array([row.pop(f"head_{name}") for row in rows]) for name in SIGNALS}
            self.folder.append_head_maps(head_maps([row["step"] for row in rows], heads))
            _add_extreme_heads(rows, heads)
        self.folder.append(METRICS, rows)
        self.monitor.feed(losses([row for row in rows if row["step"] > self.monitor.step]))
        if self.monitor.jumps:
            self._keep_snapshot(before=self.monitor.jumps[0].start)
        self.on_progress(self.folder.path.name, self.monitor.step)

    def log_probe(self, record: dict[str, Any]) -> None:
        self.folder.append(PROBES, [record])
        logs = Logs(self.header, [], [*self._first_probe, record])
        self._first_probe = self._first_probe or [record]
        self._probes.append(record)
        idle = idle_experts(Logs(self.header, [], [*self._probes]))
        if idle and not self._warned_of_experts:
            self._warned_of_experts = True
            log.warning("%s: %s", self.name, idle)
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

    def should_stop(self) -> bool:
        train = self.cell.config.train
        return train.early_stop and self.monitor.is_hopeless(train.steps)

    def checkpoint(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        save_checkpoint(self.folder, step, arrays)
        if step in self.cell.config.run.snapshot_steps:
            keep_snapshot(self.folder, step)

    def finish(self, final_loss: float, arrays: Callable[[], dict[str, np.ndarray]]) -> None:
        self.has_ended = True
        if self.cell.config.run.keep_weights:
            save_weights(self.folder, self.monitor.step, arrays())
        keep = self.cell.config.run.keep_checkpoints
        if keep:
            self.checkpoint(self.monitor.step, arrays())
        self.folder.sync_logs()
        logs = self.folder.logs()
        result = make_result(logs, "finished", final_loss)
        if result.verdict and result.verdict.name == DIVERGED:  # it may have shown no sign
            self._keep_snapshot(before=result.verdict.step or self.monitor.step)
        elif result.has_verdict(STABLE) and not result.cause:
            for step in saved_steps(self.folder, SNAPSHOT):
                if step not in self.cell.config.run.snapshot_steps:
                    remove_snapshot(self.folder, step)
        result.provenance = {**provenance(), **self.execution}
        self.folder.write_result(result)
        remove_checkpoints(self.folder, keep=int(keep))
        self.on_progress(self.folder.path.name, self.cell.config.train.steps)

    def refuse(self, reason: str) -> None:
        """Fails a run whose losses are false, and moves them to where nothing judges them."""
        self.has_ended = True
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


def _add_extreme_heads(rows: list[Record], heads_SLH: dict[str, np.ndarray]) -> None:
    """Gives each row its largest logit and lowest entropy, and their heads. A NaN wins both."""
    for name, values, find in (
        ("max_logit", heads_SLH["max_logit"], np.argmax),
        ("min_entropy", heads_SLH["entropy"], np.argmin),
    ):
        for row, of_step in zip(rows, values, strict=True):
            layer, head = divmod(int(find(of_step)), of_step.shape[1])
            row |= {name: float(of_step[layer, head]), f"{name}_layer": layer, f"{name}_head": head}


def _shows_a_sign(logs: Logs) -> bool:
    return any(cause.sign(logs) for cause in CAUSES.values() if cause.shows_in_one_probe)
