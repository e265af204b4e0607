"""How a run ended: its verdict, its cause and the evidence. `analysis` decides them."""

import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from repro.text import readable


class _Name(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class VerdictName(_Name):
    STABLE = "stable"
    SPIKED = "spiked"
    DEGRADED = "degraded"
    DIVERGED = "diverged"
    UNCLEAR = "unclear"
    """Only for someone's log that does not show which of the others holds."""


STABLE, SPIKED, DEGRADED, DIVERGED, UNCLEAR = VerdictName


class CauseName(_Name):
    NONE = ""
    UNKNOWN = "unknown"
    ATTENTION_LOGIT_GROWTH = "attention_logit_growth"
    OPTIMIZER_SPIKE = "optimizer_spike"
    OUTPUT_LOGIT_DRIFT = "output_logit_drift"
    ADAM_EPSILON = "adam_epsilon"
    RESIDUAL_GROWTH = "residual_growth"
    BAD_BATCH = "bad_batch"
    NUMERICS = "numerics"
    LR_JUMP = "lr_jump"

    @classmethod
    def _missing_(cls, value: object) -> "CauseName":
        """A file may name a cause that this release lacks, and is still a finished run's."""
        return cls.UNKNOWN


@dataclass(frozen=True)
class Verdict:
    """What happened to the loss, with the step where it began and the reason."""

    name: VerdictName
    step: int | None
    reason: str
    notes: tuple[str, ...] = ()


SIGNAL_WORDS = {
    "max_logit": "the max logit",
    "max_grad_over_v": "the stalest matrix's squared gradient over Adam's second moment",
    "grad_over_v": "the squared gradient over Adam's second moment",
    "activation_rms": "the residual stream's RMS",
    "log_z_rms": "the RMS of log Z",
    "grad_over_eps": "the gradient over Adam's epsilon",
}


@dataclass(frozen=True)
class Evidence:
    """The first sign of a cause in a run's logs: which signal passed its threshold, and where."""

    cause: CauseName
    signal: str
    step: int
    value: float
    threshold: float
    cure: str
    """Overrides for a run of our trainer, and words for any other."""
    layer: int | None = None
    head: int | None = None
    lead: int | None = None
    """Steps from the sign's onset to the verdict's step, if it has one."""
    lasts: bool = True
    """Whether the sign still shows at the end."""
    tensor: str | None = None
    calm_step: int | None = None
    """The last step before the onset at which the signal was seen to be ordinary."""
    doubt: str = ""
    """Why this sign is not blamed, if it is not."""
    detail: str = ""
    """What was found, where a signal and its threshold do not tell it."""

    def __str__(self) -> str:
        where = "".join(
            f", {name} {place}"
            for name, place in (("layer", self.layer), ("head", self.head), ("in", self.tensor))
            if place is not None
        )
        lead = ""
        if self.lead is not None:
            order = "before" if self.lead >= 0 else "after"
            lead = f", {abs(self.lead)} steps {order} the loss showed it"
        doubt = self.doubt and f" (not blamed: {self.doubt})"
        if self.detail:
            return f"from step {self.step}, {self.detail}{doubt}"
        return (
            f"{SIGNAL_WORDS.get(self.signal, self.signal)} was {readable(self.value)} "
            f"(threshold {readable(self.threshold)}){where}, from step {self.step}{lead}{doubt}"
        )


@dataclass(kw_only=True)
class Outcome:
    """What became of a run, whether it is stored, read from a table or judged from a log."""

    status: str = "unfinished"
    """What became of the process. `unfinished` covers waiting, running and killed runs."""
    verdict: Verdict | None = None
    """Only a finished run has one."""
    cause: CauseName = CauseName.NONE
    evidence: list[Evidence] = field(default_factory=list)
    init_loss: float | None = None
    final_loss: float | None = None
    """NaN if training went non-finite, and None if it did not finish."""
    max_attn_logit: float | None = None
    min_attn_entropy: float | None = None

    def __post_init__(self) -> None:
        if self.is_finished and self.final_loss is None:  # JSON stores NaN as null
            self.final_loss = math.nan

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    def has_verdict(self, *names: VerdictName) -> bool:
        return self.verdict is not None and self.verdict.name in names

    @property
    def is_unstable(self) -> bool:
        return self.has_verdict(SPIKED, DEGRADED, DIVERGED)

    @property
    def at_risk(self) -> bool:
        """Tells whether a sign lasts in a run whose loss is not known to have suffered."""
        return self.has_verdict(STABLE) and bool(self.cause)

    def judgement(self) -> dict[str, Any]:
        """Returns the verdict, the cause and the evidence as JSON's keys and values."""
        verdict = self.verdict
        return {
            "verdict": verdict and verdict.name.value,
            "at_risk": self.at_risk,
            "verdict_step": verdict and verdict.step,
            "reason": verdict and verdict.reason,
            "notes": list(verdict.notes) if verdict else [],
            "cause": self.cause.value,
            "evidence": [asdict(item) | {"cause": item.cause.value} for item in self.evidence],
        }

    def summary(self) -> dict[str, Any]:
        """Returns the single values that sum the run up, as a dashboard shows them."""
        values = {k: v for k, v in self.judgement().items() if not isinstance(v, list)}
        keys = "status", "max_attn_logit", "min_attn_entropy", "init_loss"
        values |= {key: getattr(self, key) for key in keys}
        return values | {"final_loss": self.final_loss} if self.is_finished else values
