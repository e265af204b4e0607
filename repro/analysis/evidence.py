"""What a diagnosis reads, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repro.store.run_folder import Record


@dataclass(frozen=True)
class Logs:
    header: Record
    metrics: Sequence[Record]
    probes: Sequence[Record]
    heads: np.ndarray | None = field(default=None, compare=False)
    """Every head's signals on each step's training batch, if they were logged."""

    @property
    def is_outside(self) -> bool:
        """Whether the model is not ours, so that a cure cannot be one of our overrides."""
        settings = self.header["settings"]
        # Older Recorders left no mark, but only our trainer writes a recipe.
        is_unmarked = "norm.name" in settings and "recipe" not in settings
        return bool(self.header["facts"].get("external", is_unmarked))

    def setting(self, key: str, default: float) -> float:
        """The run's setting, or what a Recorder saw of it."""
        facts, name = self.header["facts"], key.removeprefix("optim.")
        seen = (facts.get("optimizer") or {}).get(name, facts.get(name))
        value = self.header["settings"].get(key) if seen is None else seen
        return default if value is None else float(value)


@dataclass(frozen=True)
class Evidence:
    cause: str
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
        return (
            f"{self.signal} was {self.value:.3g} (threshold {self.threshold:.3g}){where}, "
            f"from step {self.step}{lead}{doubt}"
        )
