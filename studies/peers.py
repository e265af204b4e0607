"""Two published rules for spikes, and how they compare with our verdicts on a folder of logs.

Both were made to skip or clip a step, where a false alarm costs little, and not to judge a run.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from repro.importers.log_columns import LogOptions
from repro.importers.log_verdicts import judge_log
from repro.importers.loss_logs import LossLog, read_loss_logs
from studies.publishing import markdown_table

SLICE_POINTS = 200
LOG_SUFFIXES = (".csv", ".jsonl", ".json")


def olmo_alarms(
    losses: ArrayLike, grad_norms: ArrayLike | None = None, window: int = 128, sigmas: float = 6.0
) -> list[int]:
    """The indices at which OLMo-core's SkipStepOptimizer (commit fa6c501) would skip the step.

    That is where the loss or the gradient norm is not within `sigmas` standard deviations above
    the mean of the `window` values before it. It starts with half a window.
    """
    alarms: set[int] = set()
    for signal in (losses,) if grad_norms is None else (losses, grad_norms):
        values = np.asarray(signal, dtype=float)
        for at in range(max(2, window // 2) - 1, len(values)):
            before = values[max(0, at - window) : at]
            with np.errstate(invalid="ignore"):
                if not values[at] - before.mean() <= sigmas * before.std(ddof=1):
                    alarms.add(at)
    return sorted(alarms)


def zclip_alarms(
    grad_norms: ArrayLike, alpha: float = 0.97, threshold: float = 2.5, warmup: int = 25
) -> list[int]:
    """The indices at which ZClip (bluorion-com/ZClip, commit 09c8b50) would clip, by default.

    That is where the norm's z-score against moving averages exceeds `threshold`. The averages
    then take in the clipped norm. A norm that is not finite counts as an alarm, and is passed over.
    """
    norms = np.asarray(grad_norms, dtype=float)
    alarms = np.flatnonzero(~np.isfinite(norms)).tolist()
    finite = np.flatnonzero(np.isfinite(norms))
    if len(finite) <= warmup:
        return alarms
    mean, variance = norms[finite[:warmup]].mean(), norms[finite[:warmup]].var()
    for at in finite[warmup:].tolist():
        norm, deviation = norms[at], math.sqrt(variance)
        z = (norm - mean) / (deviation + 1e-6)
        if z > threshold:
            alarms.append(at)
            norm = mean + threshold**2 * deviation / z
        mean += (1 - alpha) * (norm - mean)
        variance += (1 - alpha) * ((norm - mean) ** 2 - variance)
    return sorted(alarms)


RULES: dict[str, Callable[[LossLog], bool | None]] = {
    "ours, each log alone": lambda log: judge_log(log).name != "stable",
    "OLMo-core": lambda log: bool(olmo_alarms(log.losses, log.grad_norms)),
    "ZClip": lambda log: None if log.grad_norms is None else bool(zclip_alarms(log.grad_norms)),
}


def slices(log: LossLog) -> list[LossLog]:
    starts = range(0, len(log.steps) - SLICE_POINTS + 1, SLICE_POINTS)
    norms = log.grad_norms
    return [
        replace(
            log, steps=log.steps[part], losses=log.losses[part], final_loss=None,
            grad_norms=None if norms is None else norms[part],
        )
        for part in (slice(start, start + SLICE_POINTS) for start in starts)
    ]  # fmt: skip


def compare(failed: Sequence[LossLog], healthy: Sequence[LossLog]) -> str:
    def flagged(rule: Callable[[LossLog], bool | None], logs: Sequence[LossLog]) -> str:
        flags = [flag for flag in map(rule, logs) if flag is not None]
        return f"{sum(flags)} of {len(flags)}" if flags else "no data"

    groups = failed, healthy, [part for log in healthy for part in slices(log)]
    header = ["rule", "failures found", "healthy logs flagged", "their 200-point slices flagged"]
    rows = [[name, *(flagged(rule, logs) for logs in groups)] for name, rule in RULES.items()]
    return markdown_table([header, *rows])


def main() -> None:
    parser = argparse.ArgumentParser("python -m studies.peers", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--healthy", nargs="+", required=True, metavar="PATTERN",
        help="the names of the healthy files, or of the healthy runs in them. The rest failed",
    )  # fmt: skip
    args = parser.parse_args()
    failed, healthy = list[LossLog](), list[LossLog]()
    for path in sorted(p for p in args.folder.iterdir() if p.suffix in LOG_SUFFIXES):
        for log in read_loss_logs(path, LogOptions()):
            names = path.name, log.name
            is_healthy = any(fnmatch(name, pattern) for name in names for pattern in args.healthy)
            (healthy if is_healthy else failed).append(log)
    print(compare(failed, healthy))


if __name__ == "__main__":
    main()
