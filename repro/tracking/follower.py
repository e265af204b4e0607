"""Opens a wandb run, copies one run folder to it, and closes it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from repro.analysis.alerts import Alarm
from repro.analysis.series import number
from repro.config.schema import WandbConfig
from repro.files.writing import json_safe
from repro.store.metric_names import flatten_probe
from repro.store.records import Record, Result
from repro.store.run_folder import LOGS, METRICS, PROBES, RunFolder
from repro.store.wandb_files import (
    known_id,
    mark_rejected,
    new_id,
    read_receipt,
    remember_id,
    was_rejected,
    write_receipt,
)

EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255, "unfinished": 255}
RESULT_KEYS = (
    "status",
    "verdict",
    "verdict_step",
    "reason",
    "cause",
    "max_attn_logit",
    "min_attn_entropy",
)

FinalVerdict = Callable[[RunFolder], Record | None]
"""The fields of a finished run's result that its curve settles. None while that must wait."""

# A line of the client's own log, which is the only place where it tells of a rejected upload.
REFUSAL = re.compile(r'"level":"ERROR.*(fatal error|failed to upload|"status":40[13]\b).*')


class Follower:
    """Keeps one wandb run up to date with a folder, a row for each step.

    A `live` one sends alerts too.
    """

    def __init__(
        self, folder: RunFolder, config: WandbConfig, force: bool = False, live: bool = False
    ) -> None:
        self.folder, self.config, self.force, self.live = folder, config, force, live
        self.offsets = dict.fromkeys(LOGS, 0)
        self.run: Any = None
        self.receipt = None if force else read_receipt(folder.path, config)
        self.done = False
        if self.receipt and "summary" not in self.receipt:
            # Format 1 does not say which verdict was sent, but it was never `degraded`.
            self.done = folder.result().verdict != "degraded"
        elif self.receipt and live:
            self.done = self._has_arrived(_summary(folder.result()))
        self._untouched = self.folder.log_state(METRICS)
        self._waiting: dict[int, dict[str, Record]] = {}
        self._sent_step = self._arrived_step = -1

    def _has_arrived(self, summary: Record) -> bool:
        return self.receipt is not None and self.receipt.get("summary") == json_safe(summary)

    def poll(self, last_call: bool, final_verdict: FinalVerdict = lambda _: {}) -> None:
        """Sends what is new. Closes the wandb run on its final verdict, or on the `last_call`."""
        # The result comes first: once it says finished, the logs are whole.
        result = self.folder.result()
        ending = last_call
        if result.is_finished and (final := final_verdict(self.folder)) is not None:
            result, ending = replace(result, **final), True
        summary = _summary(result)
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
            return
        self.run = self.run or self._start()
        self._send_new_records(ending)
        if ending:
            self._finish(summary)

    def _finish(self, summary: Record) -> None:
        self.run.summary.update(summary)
        self.done, run_id = True, self.run.id
        try:
            finish_run(self.run, EXIT_CODES[summary["status"]])
        except ConnectionError:
            # With a receipt the rows had arrived, and only the verdict was to change.
            mark_rejected(self.folder.path, run_id, not (self.receipt and self._arrived_step >= 0))
            raise
        if summary["status"] == "finished":
            write_receipt(self.folder.path, self.config, summary)

    def _start(self) -> Any:
        path, header = self.folder.path, self.folder.header()
        if header is None:
            raise FileNotFoundError(f"{path} has lost its run.json")
        # Flat copies, for grouping in the workspace.
        values = self.folder.config() | {"variant": header.norm, "peak_lr": header.lr}
        run = start_run(path.parents[1], self.config, path.name, "train", self.force, config=values)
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
                if record["step"] > self._sent_step:
                    self._waiting.setdefault(record["step"], {})[log] = record
        # The newest step may yet get a probe.
        newest = max((step for step, row in self._waiting.items() if METRICS in row), default=-1)
        for step in sorted(step for step in self._waiting if ending or step < newest):
            self._send(step, self._waiting.pop(step))

    def _send(self, step: int, records: dict[str, Record]) -> None:
        self._sent_step = step
        row: dict[str, float] = {}
        alerts = []
        if METRICS in records:
            numbers = {k: v for k, v in records[METRICS].items() if not isinstance(v, str)}
            row |= {key: number(value) for key, value in numbers.items()}
            alerts.append(self.live and self._alarm.on_step(records[METRICS]))
        if PROBES in records:
            row |= flatten_probe(records[PROBES])
            alerts.append(self.live and self._alarm.on_probe(records[PROBES]))
        if step > self._arrived_step:
            self.run.log({**row, "step": step})
            for alert in alerts:
                if alert:
                    self.run.alert(alert.title, str(alert), "WARN")


def _summary(result: Result) -> Record:
    keys = (*RESULT_KEYS, "init_loss", *["final_loss"] * result.is_finished)
    return {key: getattr(result, key) for key in keys}


def start_run(
    out_dir: Path,
    config: WandbConfig,
    name: str,
    job_type: str,
    /,
    force: bool = False,
    **options: Any,
) -> Any:
    """Continues the run that this folder began, or starts one if wandb does not have it."""
    import wandb

    group = config.group or out_dir.name
    home = out_dir if job_type == "summary" else out_dir / "runs" / name

    def init(run_id: str, resume: Literal["must"] | None) -> Any:
        run = wandb.init(
            project=config.project, entity=config.entity, group=group, mode=config.mode,
            dir=out_dir, name=name, job_type=job_type, id=run_id, reinit="create_new",
            resume=resume,
            settings=wandb.Settings(
                console="off", silent=True, x_disable_stats=True, x_disable_meta=True,
                disable_git=True, finish_timeout=config.timeout_seconds, finish_timeout_raises=True,
            ),
            **options,
        )  # fmt: skip
        remember_id(home, config, group, run_id)
        return run

    run_id = known_id(home, config, group)
    if run_id and config.mode == "online":
        # "must" fails at once for a deleted run, where "allow" retries its id for 90 seconds.
        with suppress(wandb.errors.UsageError):
            return init(run_id, "must")
    elif run_id and not force:
        return init(run_id, None)
    return init(new_id(), None)


def finish_run(run: Any, exit_code: int = 0) -> None:
    """Raises unless everything arrived."""
    log = Path(run.settings.log_internal)
    run.finish(exit_code=exit_code)
    if refusal := REFUSAL.search(log.read_text(errors="replace")):
        raise ConnectionError(f"wandb rejected an upload: {refusal[0]}")
