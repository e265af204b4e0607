"""Writes our run folder from anyone's training loop, and warns of trouble as it goes."""

import math
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat

from torch import Tensor, nn

from repro.analysis.alerts import Alarm, Alert
from repro.analysis.runs import make_result
from repro.config.identity import folder_name
from repro.errors import UserError
from repro.files.writing import ensure_writable, write_text
from repro.integrations.optimizers import Optimizers, Signals, read_optimizers
from repro.integrations.watch import Seen
from repro.probes.activations import measure_output
from repro.probes.attention import MAX_LOGITS_AT_ONCE
from repro.store.provenance import provenance
from repro.store.records import Header, Record, Ties
from repro.store.run_folder import METRICS, PROBES, RunFolder
from repro.store.wandb_files import forget_wandb


class Recorder:
    """Records one run. Use it in a `with` block, so that a crash is recorded as a crash.

    `norm` is any label, and `settings` holds whatever else tells your curves apart. `tied_to_lr`
    says which of those follow the LR, and how, as in {"min_lr": "LR / 10"}.

    `init_loss` is the validation loss before training; without it, the first finite training loss
    stands in. `unigram_loss` and `bigram_loss` let the verdict tell a real recovery from a fall to
    counting tokens. `model` gives its matrices their names. An unfinished run's log is continued,
    and with `reopen` a finished one's.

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
        unigram_loss: float | None = None,
        size: int | None = None,
        settings: dict[str, Any] | None = None,
        overwrite: bool = False,
        bigram_loss: float | None = None,
        model: nn.Module | None = None,
        qk_normed: bool | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        wandb_run: Any = None,
        reopen: bool = False,
        tied_to_lr: Mapping[str, str] | None = None,
    ) -> None:
        if not 0 < lr < math.inf:
            raise UserError(f"lr must be a number above 0, but is {lr!r}.")
        for key in (tied_to_lr or {}).keys() - (settings or {}).keys():
            raise UserError(f"tied_to_lr names {key!r}, which is not in `settings`. Add it there.")
        values = {
            **(settings or {}),
            "norm.name": str(norm),
            "optim.lr": float(lr),
            "seed": int(seed),
        }
        if size is not None:
            values["model.size"] = int(size)
        self.folder = RunFolder(Path(out_dir, "runs", folder_name(values)))
        if self.folder.result().is_finished and not (overwrite or reopen):
            raise UserError(
                f"{self.folder.path} holds a finished run with these settings. Tell the two apart "
                "with `seed` or `settings`, or pass overwrite=True, or reopen=True to train it on."
            )
        ensure_writable(self.folder.path, "Choose another out_dir.")
        if overwrite:
            self.folder.rewind({})
            forget_wandb(self.folder.path)
        self.alerts: list[Alert] = []
        self.result: Record | None = None
        self._on_alert, self._wandb_run = on_alert, wandb_run
        self._names = {} if model is None else {id(p): n for n, p in model.named_parameters()}
        self._warned: set[str] = set()
        self._given_init_loss = None if init_loss is None else _number(init_loss)
        given = {"unigram_loss": unigram_loss, "bigram_loss": bigram_loss, "qk_normed": qk_normed}
        self._given_facts = {key: value for key, value in given.items() if value is not None}

        earlier = None if overwrite else self.folder.header()
        facts = {"size": values.get("model.size"), "unigram_loss": None, "external": True}
        facts |= (earlier.facts if earlier else {}) | self._given_facts
        ties: list[Ties] | None = [{key: str(tie) for key, tie in (tied_to_lr or {}).items()}]
        if earlier and tied_to_lr is None:  # a run that is continued stays on its curve
            ties = earlier.lr_ties
        self._header = Header(
            "recorder", values, facts, earlier.init_loss if earlier else None, ties
        )
        self._step, self._alarm = -1, Alarm(self._header)
        # Only the first step shows where the loop has resumed, so probes before it wait.
        self._early_probes: list[Record] | None = []
        if target := self.folder.set_aside():
            self._warn(f"the log has a damaged line. What followed it is now in {target}")
        if not self.folder.read(METRICS) and not self.folder.read(PROBES):
            self._early_probes, self._header.init_loss = None, self._given_init_loss
            self._alarm = Alarm(self._header)
        self.folder.write_config(values)
        self.folder.write_header(self._header)

    def step(
        self, step: int, loss: SupportsFloat, optimizer: Optimizers | None = None
    ) -> Alert | None:
        """Records a step. Call it after `optimizer.step()`, with one optimiser or a list."""
        if step <= self._step:
            raise UserError(
                f"Steps must rise, but {step} came after {self._step}. To go back to a checkpoint, "
                "open a new Recorder with the same arguments."
            )
        self._step = int(step)
        row: Record = {"step": self._step, "loss": _number(loss)}
        self._resume(self._step)
        row |= self._signals(optimizer, per_matrix=False).row
        alert = None
        with self._surviving("write the log"):
            if self._header.init_loss is None and math.isfinite(row["loss"]):
                self._header.init_loss = row["loss"]
                self.folder.write_header(self._header)
            self.folder.append(METRICS, [row])
        with self._surviving("look for trouble"):
            alert = self._alarm.on_step(row)
        return self._announce(alert)

    def probe(
        self,
        step: int,
        seen: Seen | None = None,
        logits: Tensor | None = None,
        optimizer: Optimizers | None = None,
    ) -> Alert | None:
        """Records a probe. Call it now and then: each argument makes one more cause detectable."""
        record: Record = {"step": int(step)}
        if seen is not None:
            with self._surviving("record the attention"):
                record |= seen.record()
                self.note(head_dim=seen.head_dim, seq_len=seen.seq_len, **seen.facts)
        if logits is not None:
            with self._surviving("measure the logits"):
                vocab_size = logits.shape[-1]
                flat = logits.detach().flatten(0, -2)
                measured = measure_output(flat.split(max(1, MAX_LOGITS_AT_ONCE // vocab_size)))
                record |= {name: value.item() for name, value in measured.items()}
                self.note(vocab_size=vocab_size)
        record |= self._signals(optimizer, per_matrix=True).probe
        alert = None
        if self._early_probes is not None:
            self._early_probes.append(record)
        else:
            with self._surviving("write the log"):
                self.folder.append(PROBES, [record])
        with self._surviving("look for trouble"):
            alert = self._alarm.on_probe(record)
        return self._announce(alert)

    def note(self, **facts: Any) -> None:
        """Adds to the `facts` of run.json."""
        merged = self._header.facts | facts | self._given_facts
        if merged != self._header.facts:
            self._header.facts = merged
            self.folder.write_header(self._header)

    def finish(self, final_loss: SupportsFloat) -> Record:
        """Takes the final validation loss, and returns the contents of result.json."""
        if self._step < 0 and not self.folder.read(METRICS):
            raise UserError("No loss was recorded. Call step() at every training step.")
        return self._end("finished", _number(final_loss))

    def _resume(self, first_step: float) -> None:
        early, self._early_probes = self._early_probes, None
        if early is None:
            return
        rows = [row for row in self.folder.read(METRICS) if row["step"] < first_step]
        if target := self.folder.set_aside(first_step if rows else -math.inf):
            how = f"resumes at step {first_step}" if rows else "starts again"
            self._warn(f"the run {how}. The records that this replaces are now in {target}")
        if not rows or self._header.init_loss is None:
            self._header.init_loss = self._given_init_loss
            self.folder.write_header(self._header)
        probes = self.folder.read(PROBES)
        early = [probe for probe in early if not probes or probe["step"] > probes[-1]["step"]]
        self.folder.append(PROBES, early)
        self._alarm = Alarm(self._header).after(rows, probes + early)

    def _signals(self, optimizer: Optimizers | None, per_matrix: bool) -> Signals:
        signals = Signals()
        if optimizer is not None:
            with self._surviving("read the optimiser"):
                signals = read_optimizers(optimizer, self._names, per_matrix)
                # Once, since a schedule may change the betas at every step.
                if "optimizer" not in self._header.facts:
                    self.note(**signals.facts)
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
        self._resume(math.inf)
        self.folder.sync_logs()
        result = replace(
            make_result(self.folder.logs(), status, final_loss), provenance=provenance()
        )
        self.result = vars(result)
        if result.steps_done < self._step:
            self._warn(f"the log ends at step {result.steps_done}, and so does the verdict")
        self.folder.write_result(result)
        return self.result

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.result is not None:
            return
        if isinstance(error, Exception):
            write_text(self.folder.traceback_path, "".join(traceback.format_exception(error)))
        self._end("failed" if isinstance(error, Exception) else "interrupted")


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
