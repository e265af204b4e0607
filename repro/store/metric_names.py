"""The names under which a run's records appear in a flat logger such as wandb."""

import math
from typing import Any

import numpy as np

PER_HEAD = ("max_logit", "entropy")
EXAM = "exam"
"""In the row of the step at which a jump was examined. It can hold training text."""
EXPERT_LOAD = "expert_load"
ROUTER_SIGNALS = (EXPERT_LOAD, "idle_experts", "router_entropy", "max_router_logit")


def is_extra(name: str) -> bool:
    """Tells whether a step's signal comes from a user's model or Block."""
    return name in ("aux_loss", "router_z") or name.startswith("scalars/")


def flatten_probe(record: dict[str, Any]) -> dict[str, float]:
    """Flattens a probe to scalars, since wandb turns arrays into histograms, which raise on NaN.

    The two main signals go out for every head, and the load for every expert. Other per-head ones
    go out as each layer's mean.
    """
    flat: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, str):
            continue
        if isinstance(value, dict):
            flat |= {f"{name}/{key}": math.nan if x is None else x for key, x in value.items()}
            continue
        array = np.array(value, dtype=float)
        if array.ndim == 0:
            flat[name if name == "step" else f"probe/{name}"] = math.nan if value is None else value
        elif name in PER_HEAD:
            flat |= {f"{name}/L{i}H{j}": float(x) for (i, j), x in np.ndenumerate(array)}
        elif name == EXPERT_LOAD:
            flat |= {f"{name}/L{i}E{j}": float(x) for (i, j), x in np.ndenumerate(array)}
        else:
            means = array.reshape(len(array), -1).mean(1).tolist()
            flat |= {f"{name}/L{layer}": mean for layer, mean in enumerate(means)}
    if all(name in record for name in PER_HEAD):
        flat["attention/max_logit"] = float(np.array(record["max_logit"], dtype=float).max())
        flat["attention/min_entropy"] = float(np.array(record["entropy"], dtype=float).min())
    return flat
