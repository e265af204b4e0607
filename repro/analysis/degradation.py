"""The one verdict that takes a whole curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from repro.analysis.measures import capped_loss
from repro.analysis.runs import Run, departure_step
from repro.analysis.verdict import Verdict


def beside(
    verdict: Verdict,
    loss: float,
    better_loss: float,
    where: str,
    margin: float,
    departure: Callable[[], int | None],
) -> Verdict:
    """A run's verdict once a comparable run is known to have ended at `better_loss`."""
    if verdict.name in ("diverged", "degraded") or not loss > better_loss + margin:
        return verdict
    reason = f"it ended at {loss:.3f}, against {better_loss:.3f} {where}"
    if verdict.name == "spiked":
        reason += f"; {verdict.reason}"
    return Verdict("degraded", verdict.step or departure(), reason, verdict.notes)


def with_degraded(runs: Sequence[Run], margin: float) -> list[Run]:
    """The runs of one curve, each judged beside the best one of its seed at a lower LR."""
    judged = list(runs)
    best: dict[int | str, tuple[float, Run]] = {}
    for _, group in groupby(sorted(enumerate(runs), key=lambda x: x[1].lr), lambda x: x[1].lr):
        at_lr = [(i, run, run.final_loss) for i, run in group if run.final_loss is not None]
        for index, run, loss in at_lr:
            if run.verdict and run.seed in best:
                lowest, better = best[run.seed]
                departure = partial(departure_step, run, better, margin)
                where = f"at LR {better.lr:g}"
                verdict = beside(run.verdict, loss, lowest, where, margin, departure)
                if verdict is not run.verdict:
                    judged[index] = replace(run)
                    judged[index].set_verdict(verdict)
        for _, run, loss in at_lr:
            capped = math.inf if run.init_loss is None else capped_loss(loss, run.init_loss)
            if capped < best.get(run.seed, (math.inf,))[0]:
                best[run.seed] = capped, run
    return judged


def mark_degraded(runs: Sequence[Run], margin: float) -> None:
    """As `with_degraded`, in place."""
    for run, judged in zip(runs, with_degraded(runs, margin), strict=True):
        run.verdict, run.cause, run.evidence = judged.verdict, judged.cause, judged.evidence
