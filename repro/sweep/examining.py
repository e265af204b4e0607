"""Wraps a stack, so that each run's jumps are examined as they happen."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.analysis.exams import Exam, Finding
from repro.analysis.series import losses
from repro.data.batches import training_batch
from repro.data.corpus import Corpus
from repro.data.tokenizer import read_backend
from repro.errors import first_line
from repro.model.interface import call_with
from repro.model.loss import Coefficients
from repro.numerics import Tensors
from repro.store.metric_names import EXAM
from repro.sweep.run_log import FolderLog
from repro.tracer.examination import EARLIER_BATCHES, STEPS_BETWEEN, examine
from repro.training.signals import Record
from repro.training.step import Stack

log = logging.getLogger(__name__)

WORST_SEQUENCES, MAX_CHARACTERS = 2, 200


class Examined:
    """Feeds each run's monitor ahead of its log, and adds each examination to its step's record.

    On a CPU it looks at every step. Looking waits for a GPU, so there it looks when the loop reads.
    """

    def __init__(self, stack: Stack, logs: Sequence[FolderLog]) -> None:
        self._stack, self._logs = stack, logs
        self.looks_each_step = stack.device.type == "cpu"
        self._exams: dict[tuple[int, int], Record] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stack, name)

    def train_step(self) -> Tensors:
        signals, step = self._stack.train_step(), self._stack.step
        if self.looks_each_step:
            pairs = zip(signals["loss"].tolist(), signals["grad_norm"].tolist(), strict=True)
            self._follow([[{"step": step, "loss": x, "grad_norm": norm}] for x, norm in pairs])
        return signals

    def read(self, steps: Sequence[Tensors]) -> list[list[Record]]:
        by_run = self._stack.read(steps)
        if not self.looks_each_step:
            self._follow(by_run)
        while self._exams:
            (run, step), exam = self._exams.popitem()
            by_run[run][step - by_run[run][0]["step"]][EXAM] = exam
        return by_run

    def _follow(self, by_run: list[list[Record]]) -> None:
        for run, (own, rows) in enumerate(zip(self._logs, by_run, strict=False)):
            for row in rows:
                if own.has_ended or own.monitor.non_finite_step is not None:
                    break
                if (began := own.monitor.feed(losses([row])).new_trouble) is None:
                    continue
                try:
                    if exam := self._examine(run, row, began):
                        self._exams[run, row["step"]] = exam
                except RuntimeError as error:  # such as too little memory. Not worth the run
                    log.warning("%s: its jump was not examined: %s", own.name, first_line(error))

    def _examine(self, run: int, row: Record, began: int) -> Record | None:
        stack, config = self._stack, self._stack.configs[run]
        train, history = config.train, dict(self._logs[run].monitor.history)
        weights = {name: x[0] for name, x in stack.cast_weights(slice(run, run + 1)).items()}
        head = weights[stack.parts.head][None] if stack.parts.head else None
        by_sequence: list[Tensor] = []

        def batch(step: int) -> np.ndarray:
            place = config.seed, step + train.skip_batches
            return training_batch(stack.corpus.train, *place, train.batch_size, train.seq_len)

        def loss(windows: np.ndarray) -> Tensor:
            parts = stack.upload(windows).split(train.micro_batch)
            by_sequence.append(torch.cat([self._losses(part, head) for part in parts]))
            return by_sequence[-1].mean()

        steps = [step for step in range(began - 1, 0, -STEPS_BETWEEN) if step in history]
        if not (earlier := [(batch(step), history[step]) for step in steps[:EARLIER_BATCHES]]):
            return None
        today = batch(row["step"])
        exam = {"jump": began} | call_with(
            weights, lambda _: examine(loss, today, earlier), stack.model
        )
        if "overflow" in exam:  # named through the wrapper of `call_with`
            exam["overflow"] = exam["overflow"].replace(" in part.", " in ")
        if Exam.of(row | {EXAM: exam}).finding == Finding.DATA:
            worst = by_sequence[-1].argsort(descending=True)[:WORST_SEQUENCES].tolist()
            exam["worst"] = [_text(today[at], stack.corpus)[:MAX_CHARACTERS] for at in worst]
        return exam

    def _losses(self, windows_BT: Tensor, head: Tensor | None) -> Tensor:
        """Runs eagerly and with attention written out, so that every call can be seen."""
        outputs = self._stack.model(windows_BT[:, :-1])[0][None]
        none = Coefficients(*outputs.new_zeros(4, 1, 1, dtype=torch.float32))
        return self._stack.loss.objective(outputs, head, windows_BT[None, :, 1:], {}, none)[1][0]


def _text(tokens: np.ndarray, corpus: Corpus) -> str:
    if (saved := corpus.folder / "tokenizer.json").is_file():
        return str(read_backend(str(saved)).decode(tokens.tolist(), skip_special_tokens=False))
    if corpus.vocab_size == 256:
        return bytes(tokens.tolist()).decode(errors="replace")
    return " ".join(map(str, tokens))
