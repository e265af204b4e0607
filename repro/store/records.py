"""What a run's folder says about it, as typed records. docs/formats.md describes the files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from repro.store.outcome import Outcome

Record = dict[str, Any]
Origin = Literal["trainer", "recorder", "command", "table"]
"""Where a run came from: our trainer, a Recorder, a swept command, or a row of a CSV file."""
Ties = dict[str, str]
"""How settings follow the LR, such as {"optim.min_lr": "0.1 x LR"}."""


@dataclass(frozen=True)
class OptimizerFacts:
    """What is known of an optimiser that is not ours. Only an Adam has betas and an eps."""

    names: Sequence[str] = ()
    beta1: float | None = None
    beta2: float | None = None
    eps: float | None = None
    decays_itself: bool | None = None
    takes: Sequence[str] | None = None
    """Which of `betas` and `eps` our settings pass to it."""


@dataclass(frozen=True)
class Facts:
    """What is known of a run's model and data, beside its settings. None is not known."""

    size: int | None = None
    active_size: int | None = None
    """The part of a mixture's `size` that one token uses."""
    head_dim: int | None = None
    seq_len: int | None = None
    vocab_size: int | None = None
    attention_cap: float | None = None
    qk_normed: bool | None = None
    external: bool | None = None
    """Whether the model is not ours."""
    data: str | None = None
    unigram_loss: float | None = None
    bigram_loss: float | None = None
    optimizer: OptimizerFacts | None = None
    clip: float | None = None
    final_loss_is: Literal["validation", "training"] | None = None
    tokens: int | None = None
    batch: int | None = None
    """The budget, for a row of a table, which has no settings that give it."""

    def known(self) -> Record:
        return {key: value for key, value in vars(self).items() if value is not None}

    def as_json(self) -> Record:
        return asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None})


@dataclass
class Header:
    """The contents of run.json: what was known when the run began."""

    origin: Origin
    settings: Record
    """Everything that the run's hash covers, by dotted key."""
    facts: Facts = field(default_factory=Facts)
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
        return self.origin == "trainer" and not self.facts.external

    def number(self, key: str, default: float) -> float:
        """Returns a numeric setting. What a Recorder saw in the optimiser takes precedence."""
        name = key.removeprefix("optim.")
        seen = self.facts.clip if name == "clip" else getattr(self.facts.optimizer, name, None)
        value = self.settings.get(key) if seen is None else seen
        return default if value is None else float(value)


@dataclass(kw_only=True)
class Result(Outcome):
    """The contents of result.json."""

    origin: Origin | None = None
    norm: str | None = None
    lr: float | None = None
    seed: int | None = None
    steps_done: int = 0
    probes_done: int | None = None
    error: str | None = None
    provenance: Record = field(default_factory=dict)

    def as_json(self) -> Record:
        return {f.name: getattr(self, f.name) for f in fields(self)} | self.judgement()

    def judged_as(self, other: Outcome) -> "Result":
        """Takes over the other's verdict, cause and evidence, if it has a verdict."""
        if other.verdict is None:
            return self
        return replace(self, verdict=other.verdict, cause=other.cause, evidence=other.evidence)


@dataclass(frozen=True)
class Logs:
    """A run's header, with a record for each step and for each probe."""

    header: Header
    metrics: Sequence[Record]
    probes: Sequence[Record]
    heads: np.ndarray | None = field(default=None, compare=False)
    """Every head's signals on each step's training batch, if they were logged."""
