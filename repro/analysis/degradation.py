"""The one verdict that takes a whole curve."""

import math
from collections.abc import Sequence

from repro.analysis.measures import capped_loss
from repro.analysis.runs import Run, departure_step
from repro.analysis.verdict import Verdict


def mark_degraded(runs: Sequence[Run], margin: float) -> None:
    """`runs` are those of one curve."""
    for run in runs:
        if run.verdict is None or run.verdict.name == "diverged" or run.final_loss is None:
            continue
        lower = [
            (capped_loss(other.final_loss, other.init_loss), other.lr)
            for other in runs
            if other.seed == run.seed and other.lr < run.lr
            if other.final_loss is not None and other.init_loss is not None
        ]
        loss, lr = min(lower, default=(math.inf, 0.0))
        if run.final_loss > loss + margin:
            reason = f"it ended at {run.final_loss:.3f}, against {loss:.3f} at LR {lr:g}"
            if run.verdict.name == "spiked":
                reason += f"; {run.verdict.reason}"
            better = next(r for r in runs if (r.seed, r.lr) == (run.seed, lr))
            step = run.verdict.step or departure_step(run, better, margin)
            run.set_verdict(Verdict("degraded", step, reason))
