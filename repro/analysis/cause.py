"""What a cause of instability is made of: its sign, its words and its cure."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from repro.store.outcome import CauseName, Evidence
from repro.store.records import Header, Logs


class Cure(NamedTuple):
    """What to change against a cause, leaving out whatever the run has already."""

    words: str
    overrides: str
    """For `repro train`. Empty if the run has everything that would help."""
    otherwise: str = ""
    """Overrides for a model that cannot take the first ones."""


class Cause(ABC):
    """One reason why training fails."""

    name: ClassVar[CauseName]
    words: ClassVar[str]
    letter: ClassVar[str]
    """Marks the cause in the page's grid of runs."""
    shows_in_one_probe: ClassVar[bool] = False
    """If so, the trainer looks for the sign as it goes, and keeps a snapshot when it shows."""
    is_event: ClassVar[bool] = False
    """An event is sought only just before the loss turned, and only in a model that was sound."""
    allows_recovery: ClassVar[bool] = False
    """Whether the loss can come back while the sign lasts."""
    lr_groups: ClassVar[tuple[str, ...]] = ()
    """The weights whose LR `repro cure` lowers, if the model cannot take the cure."""

    @abstractmethod
    def sign(self, logs: Logs, loss_step: int | None = None) -> Evidence | None:
        """Finds the first sign of this cause. `loss_step` is where the loss turned, if it did."""

    @abstractmethod
    def cure(self, logs: Logs) -> Cure: ...

    def doubt(self, logs: Logs, has_failed: bool) -> str:
        """Says why the sign is harmless in this run. Empty if it is not."""
        return ""

    def risk(self, logs: Logs, evidence: Evidence) -> str:
        """Sums up a sign that lasts."""
        return f"{self.words} by step {evidence.step:,}"

    def _evidence(
        self, logs: Logs, signal: str, step: float, value: float, threshold: float, **more: Any
    ) -> Evidence:
        cure = self.cure(logs)
        fits = logs.header.has_our_model and _reach_the_optimizer(cure.overrides, logs.header)
        advice = cure.overrides if cure.overrides and fits else cure.words
        # JSON has no infinity.
        finite = float(np.nan_to_num(np.float32(value))) if not np.isfinite(value) else float(value)
        return Evidence(self.name, signal, int(step), finite, float(threshold), advice, **more)


def _reach_the_optimizer(overrides: str, header: Header) -> bool:
    """Tells whether they work, since a user's optimiser may have its own betas and eps."""
    takes = header.facts.optimizer.takes if header.facts.optimizer else None
    keys = {"betas": "optim.beta", "eps": "optim.eps"}
    return takes is None or all(name in takes or key not in overrides for name, key in keys.items())


def last_of(steps: np.ndarray) -> int | None:
    return int(steps[-1]) if len(steps) else None
