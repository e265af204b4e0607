"""Opens a wandb run, copies one run folder to it, and closes it."""

import os
from collections.abc import Callable
from typing import Any

from repro.analysis.alerts import Alarm
from repro.analysis.series import number
from repro.files.writing import json_safe
from repro.store.metric_names import EXAM, flatten_probe
from repro.store.outcome import Outcome
from repro.store.records import Record
from repro.store.run_folder import LOGS, METRICS, PROBES, RunFolder
from repro.store.wandb_files import (
    Destination,
    arrived_summary,
    mark_rejected,
    was_rejected,
    write_receipt,
)
from repro.tracking.client import Client, finish_run

EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255, "unfinished": 255}

FinalVerdict = Callable[[RunFolder], Outcome | None]
"""Judges a finished run beside its curve. Gives None while that must wait."""


class Follower:
    """Keeps one wandb run up to date with a folder, a row for each step.

    A `live` one sends alerts too. `old_log` is the state of the metrics log before training began.
    """

    def __init__(
        self,
        folder: RunFolder,
        to: Destination,
        client: Client,
        live: bool = False,
        old_log: tuple[int, int] | None = None,
    ) -> None:
        self.folder, self.to, self.client, self.live = folder, to, client, live
        self.offsets = dict.fromkeys(LOGS, 0)
        self.run: Any = None
        is_anew = client.force or client.agent_run
        self.arrived = None if is_anew else arrived_summary(folder.path, to)
        """The summary that wandb has, if the run is there."""
        self.done = live and self._has_arrived(folder.result().summary())
        self._untouched = old_log
        self._waiting: dict[int, dict[str, Record]] = {}
        self.sent_step = self._arrived_step = -1

    def _has_arrived(self, summary: Record) -> bool:
        return self.arrived is not None and self.arrived.items() <= json_safe(summary).items()

    def poll(self, last_call: bool, final_verdict: FinalVerdict = RunFolder.result) -> None:
        """Sends what is new. Closes the wandb run on its final verdict, or on the `last_call`."""
        # The result comes first: once it says finished, the logs are whole.
        result = self.folder.result()
        ending = last_call
        if result.is_finished and (final := final_verdict(self.folder)) is not None:
            result, ending = result.judged_as(final), True
        summary = result.summary()
        if self._has_arrived(summary):
            self.done = ending
            return
        # An earlier attempt's logs are about to be rewound, so they wait until they change.
        if self.run is None and not ending and self.folder.log_state(METRICS) == self._untouched:
            return
        if (
            self.run is None
            and result.status == "unfinished"
            and self.folder.log_state(METRICS) is None
        ):
            self.done = last_call
            return
        self.run = self.run or self._start()
        self._send_new_records(ending)
        if ending:
            self._finish(summary)

    def _finish(self, summary: Record) -> None:
        self.run.summary.update(summary)
        run_id = self.run.id
        try:
            finish_run(self.run, EXIT_CODES[summary["status"]])
        except ConnectionError:
            # With a receipt the rows had arrived, and only the verdict was to change.
            mark_rejected(self.folder.path, run_id, self.arrived is None or self._arrived_step < 0)
            raise
        if summary["status"] == "finished":
            write_receipt(self.folder.path, self.to, summary)
        self.done = True

    def _start(self) -> Any:
        path, header = self.folder.path, self.folder.header()
        if header is None:
            raise FileNotFoundError(f"{path} has lost its run.json")
        # Flat copies, for grouping in the workspace.
        values = self.folder.config() | {"variant": header.norm, "peak_lr": header.lr}
        job_type = os.environ.get("WANDB_JOB_TYPE") or "train"
        run = self.client.open(path, self.to, path.name, job_type, values)
        run.define_metric("*", step_metric="step")
        # A summary can arrive ahead of rows that are then rejected.
        if was_rejected(path, run.id):
            mark_rejected(path, run.id, False)
        elif run.resumed:
            self._arrived_step = run.summary.get("step", -1)
        self._alarm = Alarm(header, self.folder.head_maps)
        return run

    def _send_new_records(self, ending: bool) -> None:
        for log in LOGS:
            records, offset = self.folder.read_from(log, self.offsets[log])
            # If nothing follows, the log may have been rewound: look again from its start.
            size, _ = self.folder.log_state(log) or (0, 0)
            self.offsets[log] = offset if records or size == offset else 0
            for record in records:
                if record["step"] > self.sent_step:
                    self._waiting.setdefault(record["step"], {})[log] = record
        # The newest step may yet get a probe.
        newest = max((step for step, row in self._waiting.items() if METRICS in row), default=-1)
        for step in sorted(step for step in self._waiting if ending or step < newest):
            self._send(step, self._waiting.pop(step))

    def _send(self, step: int, records: dict[str, Record]) -> None:
        self.sent_step = step
        row: dict[str, float] = {}
        alerts = []
        if METRICS in records:
            numbers = {k: v for k, v in records[METRICS].items() if not isinstance(v, str | dict)}
            row |= {key: number(value) for key, value in numbers.items()}
            alerts.append(self.live and self._alarm.on_step(_without_text(records[METRICS])))
        if PROBES in records:
            row |= flatten_probe(records[PROBES])
            alerts.append(self.live and self._alarm.on_probe(records[PROBES]))
        if step > self._arrived_step:
            self.run.log({**row, "step": step})
            for alert in alerts:
                if alert:
                    self.run.alert(alert.title, str(alert), "WARN")


def _without_text(row: Record) -> Record:
    """An alert goes to wandb and on to Slack or email, so it must quote no training text."""
    return row | {EXAM: row[EXAM] | {"worst": []}} if EXAM in row else row
