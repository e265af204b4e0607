"""What a run's folder says about it, as typed records. docs/formats.md describes the files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Record = dict[str, Any]
Origin = Literal["trainer", "recorder", "table"]
"""Where a run came from: `repro train`, a Recorder in someone's loop, or a row of a CSV file."""
Ties = dict[str, str]
"""How settings follow the LR, such as {"optim.min_lr": "0.1 x LR"}."""


@dataclass
class Header:
    """The contents of run.json: what was known when the run began."""

    origin: Origin
    settings: Record
    """Everything that the run's hash covers, by dotted key."""
    facts: Record = field(default_factory=dict)
    """What is known of the model and the data, such as `size`, `head_dim` and `bigram_loss`."""
    init_loss: float | None = None
    lr_ties: list[Ties] | None = None
    """One entry for each way in which a sweep asked for the run. None if that was not recorded."""
    in_search: bool = False
    """Whether only `repro search` has asked for it, so that it lies on no grid."""

    @property
    def norm(self) -> str:
        return str(self.settings["norm.name"])

    @property
    def lr(self) -> float:
        return float(self.settings["optim.lr"])

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @property
    def has_our_model(self) -> bool:
        return self.origin == "trainer" and not self.facts.get("external")

    def number(self, key: str, default: float) -> float:
        """Returns a numeric setting. What a Recorder saw in the optimiser takes precedence."""
        name = key.removeprefix("optim.")
        seen = (self.facts.get("optimizer") or {}).get(name, self.facts.get(name))
        value = self.settings.get(key) if seen is None else seen
        return default if value is None else float(value)


@dataclass
class Result:
    """The contents of result.json: how the run ended."""

    status: str = "unfinished"
    """What became of the process. `unfinished` covers waiting, running and killed runs."""
    verdict: str | None = None
    at_risk: bool = False
    verdict_step: int | None = None
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    cause: str = ""
    evidence: list[Record] = field(default_factory=list)
    origin: Origin | None = None
    norm: str | None = None
    lr: float | None = None
    seed: int | None = None
    steps_done: int = 0
    probes_done: int | None = None
    init_loss: float | None = None
    final_loss: float | None = None
    """NaN if training went non-finite, and None if it did not finish."""
    max_attn_logit: float | None = None
    min_attn_entropy: float | None = None
    error: str | None = None
    provenance: Record = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.is_finished and self.final_loss is None:  # JSON stores NaN as null
            self.final_loss = math.nan

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"


@dataclass(frozen=True)
class Logs:
    """A run's header, with a record for each step and for each probe."""

    header: Header
    metrics: Sequence[Record]
    probes: Sequence[Record]
    heads: np.ndarray | None = field(default=None, compare=False)
    """Every head's signals on each step's training batch, if they were logged."""
