"""Says which heads collapsed and which experts fell idle, whether or not the loss shows it."""

import numpy as np

from repro.analysis.causes import AttentionLogitGrowth
from repro.analysis.series import series
from repro.store.records import Logs
from repro.text import listed

# A router often leaves an expert out for a moment, most of all at the start.
IDLE_PROBES = 3


def collapsed_heads(logs: Logs) -> str:
    """Says which heads had collapsed where most had, and when the first did. Empty if none did."""
    steps, _, collapsed, _ = AttentionLogitGrowth.collapses(logs)
    if not collapsed.any():
        return ""
    counts = collapsed.sum(axis=(1, 2))
    at, first = int(counts.argmax()), int((counts > 0).argmax())
    earlier = f" The collapse had begun by step {steps[first]}." if first < at else ""
    heads = [f"L{layer} H{head}" for layer, head in np.argwhere(collapsed[at])]
    count = collapsed[at].size
    which = f"All {count}" if len(heads) == count else f"{len(heads)} of {count}"
    names = "" if len(heads) == count else f": {listed(heads)}"
    return f"{which} heads had collapsed at step {steps[at]}{names}.{earlier}"


def idle_experts(logs: Logs) -> str:
    """Counts the experts that were idle in each of the last few probes. Empty if none was."""
    steps, idle, load = series(logs.probes, "idle_experts", "expert_load")
    if len(steps) < IDLE_PROBES or not (count := np.nansum(idle[-IDLE_PROBES:].min(axis=0))):
        return ""
    return f"{count:.0f} of {np.isfinite(load[-1]).sum()} experts were idle by step {steps[-1]:,}"
