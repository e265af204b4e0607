"""A run's logs, thinned to what a plot can show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.runs import Run
from repro.analysis.series import series
from repro.store.metric_names import EXPERT_LOAD, ROUTER_SIGNALS, is_extra

MAX_LOSS_POINTS = 200
MAX_PROBES = 50


@dataclass(frozen=True)
class Trace:
    """One run's loss and attention signals, thinned for a plot."""

    loss_steps: np.ndarray
    loss_mean: np.ndarray
    loss_max: np.ndarray
    """Kept beside the mean, so that thinning hides no spike."""
    probe_steps: np.ndarray
    max_logit: np.ndarray
    """As [probe, layer, head], like `entropy`."""
    entropy: np.ndarray
    batch_steps: np.ndarray
    batch_max_logit: np.ndarray
    """The extreme over all heads and the training batches since the previous point."""
    batch_min_entropy: np.ndarray
    map_steps: np.ndarray
    map_max_logit: np.ndarray
    """The same for each head, as [point, layer, head]."""
    map_entropy: np.ndarray


def read_trace(run: Run) -> Trace | None:
    if (logs := run.logs) is None:
        return None
    steps, loss = series(logs.metrics, "loss")
    probe_steps, max_logit, entropy = series(logs.probes, "max_logit", "entropy")
    if not (len(steps) or len(probe_steps) or logs.heads is not None):
        return None
    starts, ends = _stretches(len(steps), MAX_LOSS_POINTS)
    kept = _spread(len(probe_steps))
    maps = [np.empty(0)] * 3
    if logs.heads is not None:
        maps = [logs.heads[name] for name in ("step", "max_logit", "entropy")]
    return Trace(
        steps[ends - 1], np.add.reduceat(loss, starts) / (ends - starts),
        np.maximum.reduceat(loss, starts), probe_steps[kept], max_logit[kept], entropy[kept],
        *_extremes(series(logs.metrics, "max_logit", "min_entropy"), MAX_LOSS_POINTS),
        *_extremes(maps, MAX_PROBES),
    )  # fmt: skip


def read_scalars(run: Run) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the steps and values of what a user's model logged, and of its routers by layer."""
    if (logs := run.logs) is None:
        return {}
    found = {}
    for name in filter(is_extra, logs.metrics[0] if logs.metrics else ()):
        steps, values = series(logs.metrics, name)
        starts, ends = _stretches(len(steps), MAX_LOSS_POINTS)
        found[name] = steps[ends - 1], np.add.reduceat(values, starts) / (ends - starts)
    for name in (name for name in ROUTER_SIGNALS if name != EXPERT_LOAD):
        steps, values = series(logs.probes, name)
        kept = _spread(len(steps))
        for layer, column in enumerate(values.T):
            found[f"{name}/L{layer}"] = steps[kept], column[kept]
    return found


def read_expert_load(run: Run) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the probes' steps, and the load as [probe, layer, expert]."""
    steps, load = series(run.logs.probes if run.logs else [], EXPERT_LOAD)
    kept = _spread(len(steps))
    return (steps[kept], load[kept]) if len(steps) else None


def _spread(count: int) -> np.ndarray:
    """Picks at most MAX_PROBES places, with the first and the last."""
    return np.linspace(0, count - 1, min(count, MAX_PROBES)).round().astype(int)


def _stretches(count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and ends of at most `most` equal stretches."""
    starts = np.arange(0, count, -(-count // most) or 1)
    return starts, np.append(starts, count)[1:]


def _extremes(columns: Sequence[np.ndarray], most: int) -> tuple[np.ndarray, ...]:
    """Thins steps, logits and entropies so that no extreme is lost."""
    steps, logit, entropy = columns
    if not len(steps):
        return steps, logit, entropy
    starts, ends = _stretches(len(steps), most)
    return (
        steps[ends - 1].astype(int),
        np.fmax.reduceat(logit, starts),
        np.fmin.reduceat(entropy, starts),
    )
