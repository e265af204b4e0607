"""The settings of a search, and their answers."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repro.analysis.runs import Run
from repro.curves.curve import Curve, pool_noise
from repro.curves.keys import PANEL_KEYS, settings_key
from repro.curves.study import baseline_pairs, make_study
from repro.iterables import group
from repro.search.next_runs import FIRST_SEEDS, SLACK, error, next_runs

# The default budget: for a setting's first seed, and for each further one.
RUNS_FOR_FIRST_SEED, RUNS_FOR_FURTHER_SEED = 28, 10


@dataclass(eq=False)
class Setting:
    """Everything but the LR and the seed. `seeds` are those that the search may use, in order."""

    name: str
    labels: dict[str, Any]
    overrides: list[str]
    seeds: list[int]
    runs: list[Run] = field(default_factory=list)
    """Those that have finished."""
    reused: int = 0
    """How many of them a sweep had trained already."""

    @property
    def most_runs(self) -> int:
        return RUNS_FOR_FIRST_SEED + RUNS_FOR_FURTHER_SEED * (len(self.seeds) - 1)


@dataclass(frozen=True)
class Answer:
    """One object of `repro search --json`. docs/formats.md explains the keys."""

    name: str
    labels: dict[str, Any]
    outcome: str
    runs: int
    reused: int
    margin: float
    safe_lr: float | None = None
    best_lr: float | None = None
    best_loss: float | None = None
    max_usable_lr: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: list[int] = field(default_factory=list)
    seeds_needed: int | None = None
    assumed_noise: float | None = None
    ratio: dict[str, Any] | None = None


@dataclass(frozen=True)
class Goal:
    """What is searched for, and how closely."""

    tolerance: float
    margin: float | None = None
    noise: float | None = None

    def curves(self, settings: list[Setting]) -> dict[Setting, Curve]:
        """Measures the settings' runs as the report does."""
        curves = {s: Curve(s.name, s.labels, [*s.runs], given_margin=self.margin) for s in settings}
        started = (curve for curve in curves.values() if curve.runs)
        for panel in group(started, lambda c: settings_key(c.runs[0].settings, PANEL_KEYS)):
            pool_noise(panel, self.noise)
        return curves

    def wanted(self, settings: list[Setting]) -> list[list[tuple[Setting, int, float]]]:
        """Returns each setting's runs of the next round, as the setting, a seed and an LR."""
        return [
            [(setting, *run) for run in next_runs(curve, setting.seeds, self.tolerance)]
            for setting, curve in self.curves(settings).items()
        ]

    def answers(self, settings: list[Setting]) -> list[Answer]:
        curves, baselines = self.curves(settings), _baselines(settings)
        return [
            self._answer(
                setting, curve, curves[baselines[setting]] if setting in baselines else None
            )
            for setting, curve in curves.items()
        ]

    def _answer(self, setting: Setting, curve: Curve, baseline: Curve | None) -> Answer:
        edge, outcome = curve.edge, "found"
        if next_runs(curve, setting.seeds, self.tolerance):
            outcome = "out_of_runs"
        elif edge is None or edge.at_least:
            outcome = "never_fails" if edge else "never_learns"
        elif error(edge) > SLACK * self.tolerance:
            outcome = "imprecise"
        head = (
            setting.name,
            setting.labels,
            outcome,
            len(setting.runs),
            setting.reused,
            curve.margin,
        )
        if not (edge and curve.best_lr):
            return Answer(*head)
        seeds = [seed for seed in setting.seeds if any(run.seed == seed for run in curve.runs)]
        needed = (
            _seeds_needed(curve, len(seeds), self.tolerance) if outcome == "imprecise" else None
        )
        return Answer(
            *head, edge.low, curve.best_lr, curve.means[curve.best_lr], edge.lr, edge.low,
            edge.high, seeds, needed, curve.noise.level, _ratio(curve, baseline),
        )  # fmt: skip


def _seeds_needed(curve: Curve, seeds: int, tolerance: float) -> int:
    """Scales the edge's usual error, since more seeds also make the noise better known."""
    assert curve.valley
    spread = np.ptp(np.quantile(curve.valley.edges(curve.draws())[0], [0.16, 0.84]))
    # Half of the tolerance is left for the gaps between LRs.
    needed = math.ceil(seeds * 2 * (spread / math.log(tolerance)) ** 2)
    return max(needed, FIRST_SEEDS, seeds + 1)


def _ratio(curve: Curve, baseline: Curve | None) -> dict[str, Any] | None:
    """Divides one edge by another. Each one's errors below and above add in quadrature."""
    ours, theirs = curve.edge, baseline.edge if baseline else None
    if not (baseline and ours and theirs) or ours.at_least or theirs.at_least:
        return None
    value = ours.lr / theirs.lr
    down = np.hypot(*np.log([ours.lr / ours.low, (theirs.high or math.inf) / theirs.lr]))
    up = np.hypot(*np.log([(ours.high or math.inf) / ours.lr, theirs.lr / theirs.low]))
    low, high = value * math.exp(-down) or None, value * math.exp(up) if ours.high else None
    seeds = min(len({run.seed for run in each.runs}) for each in (curve, baseline))
    return {"to": baseline.name, "value": value, "low": low, "high": high, "seeds": seeds}


def _baselines(settings: list[Setting]) -> dict[Setting, Setting]:
    """Gives each setting the baseline that the report would."""
    stand_ins = []
    for at, setting in enumerate(settings):
        labels = {"norm.name" if k == "norm" else k: v for k, v in setting.labels.items()}
        stand_ins.append(Run(str(at), "", labels, 1.0, 0, lr_ties=[{}]))
    keys = [key for key in settings[0].labels if key != "norm"]
    return {
        settings[int(curve.runs[0].name)]: settings[int(baseline.runs[0].name)]
        for curve, baseline in baseline_pairs(make_study(stand_ins).curves, keys)
    }
