"""Warnings about a run that is still training, at a constant cost for each record."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.diagnosis import evidence_at
from repro.analysis.series import losses, number
from repro.analysis.symptoms import idle_experts
from repro.analysis.verdict import LossMonitor
from repro.store.metric_names import EXAM
from repro.store.outcome import DIVERGED, SPIKED, STABLE, Evidence, Verdict
from repro.store.records import Header, Logs, Record
from repro.text import readable

RECENT_STEPS = 250
RECENT_PROBES = 8
STEPS_BETWEEN_JUMP_ALERTS = 100
# Fewer can be batches in which every target is masked.
NON_FINITE_IN_A_ROW = 3
IDLE = "idle_experts"


@dataclass(frozen=True)
class Alert:
    """A warning about a run, with the evidence for its cause if there is any."""

    step: int
    kind: str
    """`sign` for a probe's, `loss_jump`, `non_finite` or `idle_experts`."""
    message: str
    evidence: Evidence | None = None

    @property
    def cause(self) -> str:
        return self.evidence.cause.value if self.evidence else ""

    @property
    def title(self) -> str:
        return f"repro: {self.cause if self.kind == 'sign' else self.kind}"

    def __str__(self) -> str:
        advice = f" Try: {self.evidence.cure}" if self.evidence else ""
        return f"step {self.step}: {self.message}.{advice}"


class Alarm:
    """Takes a run's records in order. Each sign raises one alert."""

    def __init__(
        self, header: Header, read_heads: Callable[[], np.ndarray | None] = lambda: None
    ) -> None:
        self.header, self._read_heads = header, read_heads
        self._monitor = LossMonitor(header.init_loss)
        self._metrics: deque[Record] = deque(maxlen=RECENT_STEPS)
        self._probes: deque[Record] = deque(maxlen=RECENT_PROBES)
        self._first_probe: list[Record] = []
        self._causes: set[str] = set()
        self._last_jump = -math.inf
        self._non_finite = 0

    def after(self, metrics: Sequence[Record], probes: Sequence[Record]) -> "Alarm":
        """Takes in a resumed run's past. Its jumps are old news, but a lasting sign is not."""
        self._metrics.extend(metrics)
        self._probes.extend(probes)
        self._first_probe = self._first_probe or [*probes[:1]]
        for jump in self._monitor.feed(losses(metrics)).jumps[-1:]:
            self._last_jump = jump.start
        return self

    def on_step(
        self, row: Record, examine: Callable[[LossMonitor], Record | None] = lambda _: None
    ) -> Alert | None:
        """Takes a step's record, and returns an alert if the loss jumped or is not finite.

        At each such trouble, what `examine` finds is added to the record.
        """
        self._metrics.append(row)
        ((step, loss),) = losses([row])
        self._monitor.feed([(step, loss)])
        if self._monitor.new_trouble is not None and (exam := examine(self._monitor)):
            row[EXAM] = exam
        if math.isfinite(loss):
            self._non_finite = 0
        elif self._non_finite < NON_FINITE_IN_A_ROW:
            self._non_finite += 1
            if not math.isfinite(number(row.get("grad_norm", 0.0))):
                self._non_finite = NON_FINITE_IN_A_ROW
            if self._non_finite == NON_FINITE_IN_A_ROW:
                began = self._monitor.non_finite_step
                verdict = Verdict(DIVERGED, began, "the loss or its gradient is not finite")
                return self._explained(step, "non_finite", verdict)
        for jump in self._monitor.jumps[-1:]:
            if jump.start >= self._last_jump + STEPS_BETWEEN_JUMP_ALERTS:
                self._last_jump = jump.start
                reason = f"the loss jumped from {readable(jump.level)} to {readable(jump.peak)}"
                return self._explained(step, "loss_jump", Verdict(SPIKED, jump.start, reason))
        return None

    def on_probe(self, record: Record) -> Alert | None:
        self._probes.append(record)
        self._first_probe = self._first_probe or [record]
        calm = Verdict(STABLE, None, "")
        if not (new := {item.cause for item in self._evidence(calm)} - self._causes):
            return self._of_experts(record)
        # Only now, because the maps grow with the run.
        evidence = next(e for e in self._evidence(calm, self._read_heads()) if e.cause in new)
        self._causes.add(evidence.cause)
        return Alert(record["step"], "sign", f"{evidence.cause}: {evidence}", evidence)

    def _of_experts(self, record: Record) -> Alert | None:
        if IDLE in self._causes or not (
            idle := idle_experts(Logs(self.header, [], [*self._probes]))
        ):
            return None
        self._causes.add(IDLE)
        return Alert(record["step"], IDLE, idle)

    def _evidence(self, verdict: Verdict, heads: np.ndarray | None = None) -> list[Evidence]:
        probes = [*(p for p in self._first_probe if p not in self._probes), *self._probes]
        found = evidence_at(Logs(self.header, [*self._metrics], probes, heads), verdict)
        return [item for item in found if not item.doubt]

    def _explained(self, step: int, kind: str, verdict: Verdict) -> Alert:
        evidence = next(iter(self._evidence(verdict, self._read_heads())), None)
        cause = f", with the signs of {evidence.cause}" if evidence else ""
        cause += f": {evidence}" if evidence and evidence.detail else ""
        return Alert(step, kind, verdict.reason + cause, evidence)
