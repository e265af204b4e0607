"""Places a curve by its size, tokens and batch, and groups the curves that differ only in those."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from repro.curves.curve import Curve
from repro.curves.keys import SIZE_KEYS, settings_key
from repro.curves.study import describe, joined_name
from repro.iterables import group
from repro.text import parse_size, size_label

Place = Mapping[str, float]
"""A value for each axis that is known."""

AXES = ("size", "tokens", "batch")
# These can stand in for the size, since the LR follows the width far more than the depth.
SHAPE = ("width", "depth")
TITLES = {
    "size": "parameters", "width": "width", "depth": "depth", "tokens": "training tokens",
    "batch": "batch size",
}  # fmt: skip
# The settings that a place stands for. Accumulation only splits a batch, and tends to grow with it.
KEYS = {
    "size": (*SIZE_KEYS, *SHAPE),
    "tokens": ("tokens", "train.tokens", "train.steps", "args.tokens"),
    "batch": ("batch", "train.batch_size", "train.accumulation", "args.batch"),
}
# Values this close are one, as when a budget is rounded to whole steps.
SAME = 1.05


def place(curve: Curve) -> dict[str, int]:
    """A run's batch counts only beside its tokens, or a change of budget would pass for its own."""
    run = curve.runs[0]
    found = {axis: getattr(run.facts, axis) for axis in AXES}
    lengths: list[Any] = [
        run.settings.get(f"train.{key}") for key in ("steps", "batch_size", "seq_len")
    ]
    if all(isinstance(length, int) for length in lengths):
        found |= {"tokens": math.prod(lengths), "batch": lengths[1]}
    return {axis: value for axis, value in found.items() if value and value > 0}


def shape(curve: Curve) -> dict[str, int]:
    """Returns those of the width and depth that are known."""
    run = curve.runs[0]
    settings = (
        curve.labels if run.facts.external else run.settings
    )  # a user's model may ignore them
    found = {
        axis: parse_size(str(settings.get(f"model.{axis}") or settings.get(axis) or ""))
        for axis in SHAPE
    }
    return {axis: value for axis, value in found.items() if value}


def shaped_place(curve: Curve) -> dict[str, int]:
    return shape(curve) | {axis: value for axis, value in place(curve).items() if axis != "size"}


def levels(values: Iterable[float]) -> list[float]:
    """Returns the distinct values in rising order. Of those that count as one, the lowest."""
    found: list[float] = []
    for value in sorted(values):
        if not found or value > SAME * found[-1]:
            found.append(value)
    return found


def value_label(axis: str, value: float) -> str:
    return size_label(round(value)) if axis in ("size", "tokens") else f"{value:,.0f}"


def span_label(axis: str, values: Collection[float]) -> str:
    return " to ".join(dict.fromkeys(value_label(axis, end(values)) for end in (min, max)))


def place_label(at: Place) -> str:
    forms = {"size": "{} parameters", "tokens": "{} tokens"}
    return ", ".join(
        forms.get(a, f"{a} {{}}").format(value_label(a, at[a])) for a in TITLES if a in at
    )


def group_settings(curves: Iterable[Curve], free: Collection[str]) -> list[list[Curve]]:
    """Groups the curves that differ in nothing but the `free` axes."""

    def key(curve: Curve) -> tuple[object, ...]:
        at, settings = place(curve), curve.runs[0].settings
        # Two shapes of one size stay apart, unless the size is what varies.
        placed = [axis for axis in at if axis != "size" or axis in free]
        dropped = {"panel", *(key for axis in placed for key in KEYS[axis])}
        if settings.get("optim.warmup_steps"):  # as a share, it would change with the budget
            dropped.add("optim.warmup")
        return *at, settings_key(settings, sorted(settings.keys() - dropped))

    groups = group(curves, key)
    for axis in (axis for axis in AXES if axis not in free):
        groups = [part for same in groups for part in _split(same, axis)]
    return groups


def _split(curves: list[Curve], axis: str) -> list[list[Curve]]:
    values = {curve: place(curve).get(axis, 0) for curve in curves}
    starts = levels(values.values())
    return group(sorted(curves, key=values.__getitem__), lambda c: bisect_right(starts, values[c]))


def setting_labels(curves: Sequence[Curve], free: Collection[str]) -> dict[str, Any]:
    """Returns the labels that tell these curves from other settings."""
    first = curves[0]
    dropped = {key for axis in free if axis in place(first) for key in KEYS[axis]}
    labels = {
        key: value
        for key, value in first.labels.items()
        if key not in dropped and all(curve.labels.get(key) == value for curve in curves)
    }
    own_name = first.runs[0].settings.get("curve")
    return labels | ({"curve": own_name} if own_name else {})


def setting_name(labels: Mapping[str, Any]) -> str:
    others = [describe(k, v) for k, v in labels.items() if k != "norm" and v is not None]
    return joined_name(labels["norm"], others)
