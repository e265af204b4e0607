"""Turns log records into arrays. JSON's null stands for a number that was not finite."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from repro.analysis.verdict import LONG_WINDOW
from repro.store.records import Record


def number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def series(records: Sequence[Record], *keys: str) -> tuple[np.ndarray, ...]:
    """Returns the steps of the records that hold every key, then one array per key."""
    having = [record for record in records if all(key in record for key in keys)]
    columns = (np.array([record[key] for record in having], dtype=float) for key in keys)
    return np.array([record["step"] for record in having], dtype=int), *columns


def stays_above(own: Sequence[np.ndarray], other: Sequence[np.ndarray], gap: float) -> int | None:
    """Returns the step from which one smoothed loss stays `gap` above another.

    Each is (steps, losses).
    """
    steps = own[0]
    if len(steps) < LONG_WINDOW or not np.array_equal(steps, other[0]):
        return None
    # A masked batch has no loss, and is no sign that the runs have met again.
    difference = np.nan_to_num(own[1] - other[1], nan=gap)
    smoothed = np.convolve(difference, np.ones(LONG_WINDOW) / LONG_WINDOW, "valid")
    start = np.flatnonzero(~(smoothed > gap)).max(initial=-1) + 1
    return int(steps[start + LONG_WINDOW - 1]) if start < len(smoothed) else None


def losses(metrics: Sequence[Record]) -> Iterator[tuple[int, float]]:
    """Yields each step and its loss, which counts as NaN if the gradient was not finite."""
    for row in metrics:
        usable = math.isfinite(number(row.get("grad_norm", 0.0)))
        yield row["step"], number(row["loss"]) if usable else math.nan
