"""Finds what should fail a CI job: a failed run, or a sweep that is worse than its baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from repro.analysis.causes import cause_words
from repro.curves.choice import HIGH, options_of
from repro.curves.curve import Curve, pool_noise
from repro.curves.study import Study
from repro.errors import UserError
from repro.store.run_folder import find_runs
from repro.store.sweep_record import read_commands
from repro.text import listed

# The chance that each test finds a gap, in either direction, in a sweep that has not changed.
RISK = 0.04
MAX_GAPS = 100


def failures(study: Study) -> list[str]:
    """Returns a line for each run that was unstable, crashed or has no result."""
    lines = []
    for name, curve in _named(study).items():
        trouble = dict.fromkeys(islice(curve.gaps(), MAX_GAPS), "has no result")
        for run in curve.runs:
            if run.verdict and run.is_unstable:
                trouble[run.lr, run.seed] = f"{run.verdict.name} ({cause_words(run.cause)})"
            elif not run.is_finished:
                trouble[run.lr, run.seed] = "crashed" if run.status == "failed" else "has no result"
        for (lr, seed), what in trouble.items():
            lines.append(f"{name}, LR {lr:g}{f', seed {seed}' * (seed != '')}: {what}")
    return lines


def lost_runs(source: Path, study: Study) -> list[str]:
    """Returns a line for each run that a sweep asked for, but whose folder is gone or damaged."""
    if not source.is_dir():
        return []
    asked = [name for command in read_commands(source) for name in command.runs]
    asked += [folder.path.name for folder in find_runs(source)]
    read = {folder.path.name for folder in study.by_folder}
    return [f"{name}: is lost or damaged" for name in dict.fromkeys(asked) if name not in read]


def regressions(study: Study, baseline: Study, noise: float | None = None) -> list[str]:
    """Returns a line for each of the baseline's curves that is clearly worse now, or missing."""
    ours, theirs = _named(study), _named(baseline)
    if len(ours) == len(theirs) == 1:  # the change under test may well be in its name
        theirs = dict(zip(ours, theirs.values(), strict=True))
    if not (usable := {name: c for name, c in theirs.items() if c.is_ranked and c.has_learned}):
        raise UserError("The baseline has no finished curve that learned. Name another.")
    if not ours.keys() & theirs.keys():
        raise UserError(
            f"The sweep has {listed([*ours])}, and the baseline {listed([*theirs])}. Compare "
            "sweeps that have the same curves, or one curve each."
        )
    lines = []
    for name, old in usable.items():
        if not ((new := ours.get(name)) and new.is_ranked):
            lines.append(f"{name}: no seed has a result at every LR")
        elif not new.has_learned:
            lines.append(f"{name}: no LR trains on every seed any more")
        else:
            lines += [f"{name}: {gap}" for gap in _gaps([new, old], RISK / len(usable), noise)]
    return lines


def _gaps(pair: Sequence[Curve], risk: float, noise: float | None) -> Iterator[str]:
    copies = [replace(curve) for curve in pair]  # without what they measured in their own panels
    clear_gap = pool_noise(copies, noise).clear_gap(2, risk)
    new, old = options_of(copies)
    # On the baseline's own LRs, a loss that is higher is worse, whatever other LRs might give.
    gain = 0.0 if old.best_lr in new.curve.points else new.possible_gain(old)
    if new.trails(old, clear_gap, gain):
        yield f"the best loss rose from {old.loss:.3f} to {new.loss:.3f}"
    if new.falls_short(old, clear_gap, [HIGH]):
        yield f"the largest usable LR fell from {old.curve.edge} to {new.curve.edge}"


def _named(study: Study) -> dict[str, Curve]:
    return {
        f"{panel.title}: {curve.name}" if len(study.panels) > 1 else curve.name: curve
        for panel in study.panels
        for curve in panel.curves
    }
