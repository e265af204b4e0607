"""Finds the runs that only a comparison shows to have failed: those worse than a lower LR."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from repro.analysis.margin import default_margin
from repro.analysis.runs import Run
from repro.analysis.series import series, stays_above
from repro.iterables import group
from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, Verdict


def with_degraded(curves: Sequence[Sequence[Run]], margin: float | None) -> list[list[Run]]:
    """Marks each run that ends `margin` above the best run of its curve and seed at a lower LR."""
    # A run on two curves has one verdict, from the better of its two rivals.
    rivals: dict[Hashable, list[Run]] = defaultdict(list)
    for curve in curves:
        for run, rival in _best_at_lower_lrs(curve):
            rivals[run.folder or id(run)].append(rival)

    def judged(run: Run) -> Run:
        found = rivals[run.folder or id(run)]
        if not found or run.verdict is None or run.final_loss is None:
            return run
        best = min(found, key=_rank)
        best_loss = _rank(best)[0]
        gap = margin or default_margin(best.init_loss, best_loss)
        departure, where = partial(_departure_step, run, best, gap), f"at LR {best.lr:g}"
        verdict = degraded_if_worse(run.verdict, run.final_loss, best_loss, where, gap, departure)
        if verdict is not run.verdict:
            run = replace(run)
            run.set_verdict(verdict)
        return run

    return [[judged(run) for run in curve] for curve in curves]


def _best_at_lower_lrs(curve: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Pairs each run with the best one of its seed at a lower LR, if there is one."""
    best: dict[int | str, Run] = {}
    for at_lr in group(sorted(curve, key=lambda run: run.lr), lambda run: run.lr):
        yield from ((run, best[run.seed]) for run in at_lr if run.seed in best)
        for run in at_lr:
            if not run.is_duplicate:
                best[run.seed] = min(run, best.get(run.seed, run), key=_rank)


def _rank(run: Run) -> tuple[float, float]:
    """Orders runs by their capped loss, and then by LR. One without a result comes last."""
    if run.final_loss is None:
        return math.inf, run.lr
    return capped_loss(run.final_loss, run.init_loss), run.lr


def degraded_if_worse(
    verdict: Verdict,
    loss: float,
    better_loss: float,
    where: str,
    margin: float,
    departure: Callable[[], int | None],
) -> Verdict:
    """Returns `degraded` if the run ended `margin` above a comparable one, or else `verdict`."""
    if verdict.name in (DIVERGED, DEGRADED) or not loss > better_loss + margin:
        return verdict
    reason = f"it ended at {loss:.3f}, against {better_loss:.3f} {where}"
    if verdict.name == SPIKED:
        reason += f"; {verdict.reason}"
    return Verdict(DEGRADED, verdict.step or departure(), reason, verdict.notes)


def capped_loss(final_loss: float, init_loss: float | None) -> float:
    """Caps a loss at the initial one. Where that is unknown, a NaN counts as infinite."""
    cap = math.inf if init_loss is None else init_loss
    return min(final_loss, cap) if math.isfinite(final_loss) else cap


def _departure_step(run: Run, better: Run, gap: float) -> int | None:
    """Returns the step from which the training loss stays `gap` above another run's."""
    own, other = run.logs, better.logs
    if own is None or other is None:
        return None
    return stays_above(series(own.metrics, "loss"), series(other.metrics, "loss"), gap)
