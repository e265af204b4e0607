"""One setting's search over its seeds, and its answer."""

import math
from dataclasses import dataclass, field
from typing import Any

from repro.analysis.degraded import capped_loss
from repro.analysis.runs import Run
from repro.curves.curve import Estimate
from repro.curves.study import baseline_pairs, make_study
from repro.search.bracket import LADDER, Losses, confirm, explore
from repro.store.outcome import DIVERGED

# Two seeds' interval is too wide to show that a third is not needed.
FIRST_SEEDS = 3
# The default budget: for a setting's first seed, and for each further one.
RUNS_FOR_FIRST_SEED, RUNS_FOR_FURTHER_SEED = 24, 8


@dataclass(eq=False)
class Setting:
    """Everything but the LR and the seed. `seeds` are those that the search may use, in order."""

    name: str
    labels: dict[str, Any]
    overrides: list[str]
    seeds: list[int]
    tolerance: float
    margin: float
    known: dict[int, Losses] = field(init=False)
    reused: int = 0
    """How many of its runs a sweep had trained already."""

    def __post_init__(self) -> None:
        self.known = {seed: Losses(self.margin) for seed in self.seeds}

    @property
    def lead(self) -> Losses:
        return self.known[self.seeds[0]]

    @property
    def most_runs(self) -> int:
        return RUNS_FOR_FIRST_SEED + RUNS_FOR_FURTHER_SEED * (len(self.seeds) - 1)

    def add(self, run: Run) -> None:
        assert run.final_loss is not None and isinstance(run.seed, int)
        known = self.known[run.seed]
        known.by_lr[run.lr] = capped_loss(run.final_loss, run.init_loss)
        known.init_loss = run.init_loss or known.init_loss
        if run.has_verdict(DIVERGED):
            known.diverged.add(run.lr)

    def wanted(self) -> list[tuple[int, float]]:
        """Returns the seed and LR of each run of the next round. Empty at the end."""
        if lrs := explore(self.lead, self.tolerance):
            return [(self.seeds[0], lr) for lr in lrs]
        if self.lead.bracket is None:
            return []
        for count in range(min(FIRST_SEEDS, len(self.seeds)), len(self.seeds) + 1):
            seeds = self.seeds[1:count]
            if runs := [(seed, lr) for seed in seeds for lr in self._to_confirm(seed)]:
                return runs
            edge = log_estimate([self.edges[s] for s in self.seeds[:count] if s in self.edges])
            if edge.high and edge.high - edge.mean <= math.log(self.tolerance):
                break
        return []

    def _to_confirm(self, seed: int) -> list[float]:
        return confirm(self.known[seed], self.lead, self.tolerance)

    @property
    def edges(self) -> dict[int, float]:
        """Returns the first seed's edge, and those of the further seeds that have finished."""
        if self.lead.bracket is None:
            return {}
        done = (s for s in self.seeds if s == self.seeds[0] or not self._to_confirm(s))
        return {seed: edge.lr for seed in done if (edge := self.known[seed].edge)}


def log_estimate(values: list[float]) -> Estimate:
    return Estimate.of([math.log(value) for value in values])


@dataclass(frozen=True)
class Answer:
    """One object of `repro search --json`. docs/search.md explains the keys."""

    name: str
    labels: dict[str, Any]
    outcome: str
    runs: int
    reused: int
    best_lr: float | None = None
    best_loss: float | None = None
    max_usable_lr: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: list[int] = field(default_factory=list)
    ratio: dict[str, Any] | None = None


def answer(setting: Setting, baseline: Setting | None) -> Answer:
    lead, runs = setting.lead, sum(len(known.by_lr) for known in setting.known.values())
    best, edge, edges = lead.best_lr, lead.edge, setting.edges
    outcome = "found" if lead.bracket else "never_fails" if best else "never_learns"
    if setting.wanted():
        outcome = "out_of_runs"
    elif any(k.best_lr is None and k.by_lr for k in setting.known.values()) and best:
        outcome = "some_seeds_never_learn"
    head = setting.name, setting.labels, outcome, runs, setting.reused
    if best is None or edge is None:
        return Answer(*head)
    if (bracket := lead.bracket) is None:
        return Answer(*head, best, lead.by_lr[best], edge.lr, edge.lr, None, setting.seeds[:1])
    found, (low, high) = log_estimate([*edges.values()]), bracket
    usable = math.exp(found.mean)
    if found.interval:
        # Seeds that agree by luck must not claim more than the brackets resolved.
        half = max(found.interval[1] - found.mean, math.log(high / low) / 2)
        low, high = usable * math.exp(-half), min(usable * math.exp(half), LADDER[-1])
    ratio = _ratio(setting, baseline) if baseline else None
    return Answer(*head, best, lead.by_lr[best], usable, low, high, [*edges], ratio)


def _ratio(setting: Setting, baseline: Setting) -> dict[str, Any] | None:
    """Divides one edge by another, seed by seed."""
    ours, theirs = setting.edges, baseline.edges
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return None
    found = log_estimate([ours[seed] / theirs[seed] for seed in seeds])
    low, high = map(math.exp, found.interval) if found.interval else (None, None)
    value = math.exp(found.mean)
    return {"to": baseline.name, "value": value, "low": low, "high": high, "seeds": len(seeds)}


def answers(settings: list[Setting]) -> list[Answer]:
    """Compares each setting with its baseline, which is chosen as in the report."""
    stand_ins = []
    for at, setting in enumerate(settings):
        labels = {"norm.name" if k == "norm" else k: v for k, v in setting.labels.items()}
        stand_ins.append(Run(str(at), "", labels, 1.0, 0, lr_ties=[{}]))
    keys = [key for key in settings[0].labels if key != "norm"]
    baselines = {
        int(curve.runs[0].name): settings[int(baseline.runs[0].name)]
        for curve, baseline in baseline_pairs(make_study(stand_ins).curves, keys)
    }
    return [answer(setting, baselines.get(at)) for at, setting in enumerate(settings)]
