"""Writes our run folder from anyone's training loop, and warns of trouble as it goes."""

import math
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat

from torch import Tensor, nn

from repro.analysis.alerts import Alarm, Alert
from repro.analysis.runs import make_result
from repro.analysis.verdict import LossMonitor
from repro.config.identity import folder_name
from repro.errors import UserError
from repro.files.writing import ensure_writable, write_text
from repro.integrations.batches import KeptBatches
from repro.integrations.optimizers import Optimizers, Signals, read_optimizers
from repro.integrations.settings import plain, run_settings
from repro.integrations.watch import Seen
from repro.probes.activations import measure_output
from repro.probes.attention import MAX_LOGITS_AT_ONCE
from repro.store.command_files import recorder_out_dir
from repro.store.provenance import provenance
from repro.store.records import Facts, Header, Record, Ties
from repro.store.run_folder import LOGS, METRICS, PROBES, RunFolder
from repro.store.run_writer import RunWriter


class Recorder:
    """Records one run. Use it in a `with` block, so that a crash is recorded as a crash.

    `norm` is any label, and `settings` holds whatever else tells your curves apart. `tied_to_lr`
    says which of those follow the LR, and how, as in {"min_lr": "LR / 10"}.

    `init_loss` is the validation loss before training; without it, the first finite training loss
    stands in. `unigram_loss` and `bigram_loss` let the verdict tell a real recovery from a fall to
    counting tokens. `model` gives its matrices their names. An unfinished run's log is continued,
    and with `reopen` a finished one's. What a run replaces moves to a subfolder at its first step.

    `loss_fn(batch)` gives the loss of a batch that `step` was given, as training computes it. It is
    called only at a jump, to tell whether the data, the number format or the weights are to blame.

    An alert is warned of, returned, passed to `on_alert`, and sent to `wandb_run` or `wandb.run`.
    """

    def __init__(
        self,
        out_dir: str | Path,
        *,
        norm: str,
        lr: float,
        seed: int = 0,
        init_loss: SupportsFloat | None = None,
        unigram_loss: SupportsFloat | None = None,
        size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        bigram_loss: SupportsFloat | None = None,
        model: nn.Module | None = None,
        qk_normed: bool | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        wandb_run: Any = None,
        reopen: bool = False,
        tied_to_lr: Mapping[str, str] | None = None,
        loss_fn: Callable[[Any], SupportsFloat] | None = None,
    ) -> None:
        out_dir = recorder_out_dir(out_dir)
        if not 0 < lr < math.inf:
            raise UserError(f"lr must be a number above 0, but is {lr!r}.")
        values = run_settings(norm, lr, seed, size, settings)
        for key in (tied_to_lr or {}).keys() - values.keys():
            raise UserError(f"tied_to_lr names {key!r}, which is not in `settings`. Add it there.")
        self.folder = RunFolder(Path(out_dir, "runs", folder_name(values)))
        self.alerts: list[Alert] = []
        self.result: Record | None = None
        self._on_alert, self._wandb_run, self._overwrite = on_alert, wandb_run, overwrite
        self._names = {} if model is None else {id(p): n for n, p in model.named_parameters()}
        self._batches = None if loss_fn is None else KeptBatches(loss_fn)
        self._warned: set[str] = set()
        self._given_init_loss = None if init_loss is None else _number(init_loss)
        given = {"unigram_loss": unigram_loss, "bigram_loss": bigram_loss, "qk_normed": qk_normed}
        self._given_facts = plain({key: value for key, value in given.items() if value is not None})

        ensure_writable(self.folder.path, "Choose another out_dir.")
        self._writer = RunWriter(self.folder)
        self._writer.lock()
        is_finished = self.folder.result().is_finished
        if is_finished and not (overwrite or reopen):
            self._writer.unlock()
            raise UserError(
                f"{self.folder.path} holds a finished run with these settings. Tell the two apart "
                "with `seed` or `settings`, or pass overwrite=True, or reopen=True to train it on."
            )
        earlier = None if overwrite else self.folder.header()
        facts = earlier.facts if earlier else Facts(values.get("model.size"), external=True)
        facts = replace(facts, **self._given_facts)
        ties: list[Ties] | None = [{key: str(tie) for key, tie in (tied_to_lr or {}).items()}]
        if earlier and tied_to_lr is None:  # a run that is continued stays on its curve
            ties = earlier.lr_ties
        self._header = Header(
            "recorder", values, facts, earlier.init_loss if earlier else None, ties
        )
        self._step, self._alarm = -1, Alarm(self._header, self.folder.head_maps)
        # Only the first step shows where the loop has resumed, so probes before it wait.
        self._early_probes: list[Record] = []
        if not is_finished and not any(map(self.folder.read, LOGS)):
            self._begin(-math.inf)

    def step(
        self, step: int, loss: SupportsFloat, optimizer: Optimizers | None = None, batch: Any = None
    ) -> Alert | None:
        """Records a step. Call it after `optimizer.step()`, with one optimiser or a list."""
        if step <= self._step:
            raise UserError(
                f"Steps must rise, but {step} came after {self._step}. To go back to a checkpoint, "
                "open a new Recorder with the same arguments."
            )
        if (batch is None) != (self._batches is None) and "batch" not in self._warned:
            self._warned.add("batch")
            self._warn("examines a jump only if it has loss_fn=, and step() is given batch=")
        self._writer.lock()
        row: Record = {"step": int(step), "loss": _number(loss)}
        self._step = int(step)
        if not self._writer.has_begun:
            self._begin(self._step)
        row |= self._signals(optimizer, per_matrix=False).row
        if self._header.init_loss is None and math.isfinite(row["loss"]):
            self._header.init_loss = row["loss"]
            self._writer.set_header(self._header)
        alert = None
        with self._surviving("look for trouble"):
            if self._batches and batch is not None:
                self._batches.add(self._step, batch)
            alert = self._alarm.on_step(row, partial(self._examine, batch))
        self._writer.add(METRICS, [row])
        self._save()
        return self._announce(alert)

    def _examine(self, batch: Any, monitor: LossMonitor) -> Record | None:
        exam = None
        if self._batches and batch is not None:
            with self._surviving("examine a jump"):
                exam = self._batches.examine(batch, monitor)
        return exam

    def probe(
        self,
        step: int,
        seen: Seen | None = None,
        logits: Tensor | None = None,
        optimizer: Optimizers | None = None,
    ) -> Alert | None:
        """Records a probe. Call it now and then: each argument makes one more cause detectable."""
        self._writer.lock()
        record: Record = {"step": int(step)}
        if seen is not None:
            with self._surviving("record the attention"):
                record |= seen.record()
                self.note(**seen.facts.known())
            with self._surviving("record the stream and the routers"):
                record |= seen.beside_attention()
        if logits is not None:
            with self._surviving("measure the logits"):
                vocab_size = logits.shape[-1]
                flat = logits.detach().flatten(0, -2)
                measured = measure_output(flat.split(max(1, MAX_LOGITS_AT_ONCE // vocab_size)))
                record |= {name: value.item() for name, value in measured.items()}
                self.note(vocab_size=vocab_size)
        record |= self._signals(optimizer, per_matrix=True).probe
        alert = None
        if self._writer.has_begun:
            self._writer.add(PROBES, [record])
            self._save()
        else:
            self._early_probes.append(record)
        with self._surviving("look for trouble"):
            alert = self._alarm.on_probe(record)
        return self._announce(alert)

    def note(self, **facts: Any) -> None:
        """Adds to the `facts` of run.json."""
        merged = replace(self._header.facts, **facts | self._given_facts)
        if merged != self._header.facts:
            self._writer.lock()
            self._header.facts = merged
            self._writer.set_header(self._header)
            self._save()

    def relabel(self, settings: Mapping[str, Any]) -> None:
        """Corrects settings that turned out otherwise than planned. The folder keeps its name."""
        self._writer.lock()
        self._header.settings |= plain(settings)
        self._writer.set_header(self._header)
        self._save()

    def branch_from(self, source: RunFolder, step: int) -> None:
        """Starts the log as a copy of another run's, up to the checkpoint that this run loaded."""
        logs = source.logs()
        self._given_init_loss = logs.header.init_loss
        self._begin(-math.inf)
        rows, probes = (
            [r for r in log if r["step"] <= step] for log in (logs.metrics, logs.probes)
        )
        self._writer.add(METRICS, rows)
        self._writer.add(PROBES, probes)
        self._alarm.after(rows, probes)
        self._save()

    def finish(self, final_loss: SupportsFloat) -> Record:
        """Takes the final validation loss, and returns the contents of result.json."""
        if self._step < 0 and (self._overwrite or not self.folder.read(METRICS)):
            raise UserError("No loss was recorded. Call step() at every training step.")
        return self._end("finished", _number(final_loss))

    def close(self, error: BaseException | None = None) -> None:
        """Frees the folder, as the end of a `with` block does. `error` is what ended the run."""
        if self._writer.is_replaced or (self.result is not None and self._writer.is_saved):
            self._writer.unlock()
            return
        # Nothing of ours may take the place of the user's exception, not even a warning.
        with nullcontext() if error is None else suppress(Exception):
            try:
                self._writer.lock()
                if self.result is not None:
                    self._save()
                elif self._writer.has_begun or not self.folder.result().is_finished:
                    self._end("failed" if isinstance(error, Exception) else "interrupted")
                    if isinstance(error, Exception):
                        report = "".join(traceback.format_exception(error))
                        write_text(self.folder.traceback_path, report)
            finally:
                self._writer.unlock()

    def _begin(self, first_step: float) -> None:
        """Keeps the earlier records before the first step, and has the rest set aside."""
        rows = [] if self._overwrite else self.folder.read(METRICS)
        rows = [row for row in rows if row["step"] < first_step]
        self._writer.begin(first_step if rows else -math.inf)
        if not rows or self._header.init_loss is None:
            self._header.init_loss = self._given_init_loss
        self._writer.set_header(self._header)
        probes = self._writer.logs(self._header).probes
        early = [p for p in self._early_probes if not probes or p["step"] > probes[-1]["step"]]
        self._writer.add(PROBES, early)
        self._alarm = Alarm(self._header, self.folder.head_maps).after(rows, [*probes, *early])
        self._save()
        if self._writer.superseded and not self._overwrite:
            how = f"goes on after step {rows[-1]['step']}" if rows else "starts again"
            self._warn(f"the run {how}. The log's later lines are now in {self._writer.superseded}")

    def _save(self, task: str = "write its folder for now") -> None:
        with self._surviving(task):
            self._writer.save()

    def _signals(self, optimizer: Optimizers | None, per_matrix: bool) -> Signals:
        signals = Signals()
        if optimizer is not None:
            with self._surviving("read the optimiser"):
                signals = read_optimizers(optimizer, self._names, per_matrix)
                # Once, since a schedule may change the betas at every step.
                if signals.facts and not self._header.facts.optimizer:
                    self.note(optimizer=signals.facts)
        if signals.lacks and "optimizer" not in self._warned:
            self._warned.add("optimizer")
            self._warn(f"no cause can be found in the optimiser: {signals.lacks}")
        return signals

    def _announce(self, alert: Alert | None) -> Alert | None:
        if alert is not None:
            self.alerts.append(alert)
            warnings.warn(f"{self.folder.path.name}, {alert}", stacklevel=3)
            with self._surviving("send an alert to wandb"):
                if run := self._wandb_run or getattr(sys.modules.get("wandb"), "run", None):
                    run.alert(alert.title, str(alert), "WARN")
            if self._on_alert is not None:
                self._on_alert(alert)
        return alert

    @contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        """Turns a failure of ours into one warning, since it must not end the user's training."""
        try:
            yield
        except Exception as error:
            if task not in self._warned:
                self._warned.add(task)
                self._warn(f"could not {task}, and goes on: {type(error).__name__}: {error}")

    def _warn(self, message: str) -> None:
        warnings.warn(f"repro.Recorder: {message}", stacklevel=2)

    def _end(self, status: str, final_loss: float | None = None) -> Record:
        self._writer.lock()
        if not self._writer.has_begun:
            self._begin(math.inf)
        result = make_result(self._writer.logs(self._header), status, final_loss)
        if status == "finished" and result.steps_done < self._step:
            self._warn(
                "gives no verdict, since its log was cut or damaged after step "
                f"{result.steps_done} by something else"
            )
            result = make_result(self._writer.logs(self._header), "interrupted", final_loss)
        result = replace(result, provenance=provenance())
        self.result = result.as_json()
        self._writer.set_result(result)
        self._save("store its result, which is still in `recorder.result`")
        if self._writer.is_saved:
            self._writer.unlock()
        return self.result

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
