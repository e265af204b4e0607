"""Reads the examination of a jump, which finds it in the data, the format or the weights."""

import math
from dataclasses import dataclass
from enum import StrEnum

from repro.analysis.series import number
from repro.analysis.verdict import SHORT_WINDOW, least_rise
from repro.store.metric_names import EXAM
from repro.store.records import Logs, Record

# Broken weights show most of a jump on any batch, and sound ones next to none of it.
SOUND_SHARE = 0.25


class Finding(StrEnum):
    """The values say why no other sign is to blame."""

    DATA = "the weights were sound at the jump"
    FORMAT = "fp32 removes the jump"
    WEIGHTS = "the weights broke"
    NOTHING = "the jump had passed"


@dataclass(frozen=True)
class Exam:
    """The losses that were measured at a jump. One that is not finite counts as infinite."""

    jump: int
    """The step at which it began."""
    loss: float
    """That of the step at which it was examined."""
    level: float
    """That of some earlier batches, when they were trained on."""
    earlier: float
    """Theirs on today's weights."""
    batch: float
    """That of today's batch, on today's weights."""
    fp32: float
    """The same, computed in fp32."""
    overflow: str
    worst: list[str]

    @classmethod
    def of(cls, row: Record) -> "Exam":
        exam = row[EXAM]
        values = [number(row["loss"])]
        values += [number(exam.get(key)) for key in ("level", "earlier", "batch", "fp32")]
        loss, level, earlier, batch, fp32 = (x if math.isfinite(x) else math.inf for x in values)
        named = exam.get("overflow", ""), exam.get("worst", [])
        return cls(exam["jump"], loss, level, earlier, batch, fp32, *named)

    @property
    def finding(self) -> Finding:
        rise = self.batch - self.level
        # The step's update has fitted the weights to its batch, which takes some of the jump away.
        if not (rise > least_rise(self.level) and rise >= SOUND_SHARE * (self.loss - self.level)):
            return Finding.NOTHING
        if self.fp32 - self.level < rise / 2:
            return Finding.FORMAT
        # Sound weights give any data a finite loss. Huge ones overflow on only some.
        is_sound = self.earlier - self.level < SOUND_SHARE * rise < math.inf
        return Finding.DATA if is_sound else Finding.WEIGHTS


def exams(logs: Logs) -> list[Exam]:
    return [Exam.of(row) for row in logs.metrics if EXAM in row]


def exam_at(logs: Logs, loss_step: int | None, finding: Finding) -> Exam | None:
    """Returns the examination of the jump that began at that step, if it had that finding."""
    if loss_step is None:
        return None
    near = [exam for exam in exams(logs) if abs(exam.jump - loss_step) < SHORT_WINDOW]
    exam = min(near, key=lambda exam: abs(exam.jump - loss_step), default=None)
    return exam if exam and exam.finding == finding else None
