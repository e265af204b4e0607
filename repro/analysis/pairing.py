"""Finds the curve that each one differs from in one thing only."""

from collections.abc import Iterator, Sequence

from repro.analysis.curves import Curve
from repro.analysis.grouping import identity

BASELINE_NORM = "none"
BASELINE_LABELS = (BASELINE_NORM, "baseline")


def baseline_rank(curve: Curve) -> int:
    """Sorts the curves without a norm first."""
    label = str(curve.labels["norm"]).casefold()
    return BASELINE_LABELS.index(label) if label in BASELINE_LABELS else len(BASELINE_LABELS)


def twins(curves: Sequence[Curve], keys: Sequence[str]) -> Iterator[tuple[Curve, Curve]]:
    """Each curve of a panel that has a twin, and that twin. `keys` vary within the panel.

    The twin is the first curve that differs in the variant alone or, failing that, the first of
    the same variant that differs in one other setting.
    """
    plain = [c.runs[0].settings for c in curves if c.labels["norm"] == curves[0].labels["norm"]]
    # A table's column that the baseline leaves blank is an argument of the other variants.
    others = [
        key
        for key in keys
        if not key.startswith("norm.") and any(settings.get(key) != "" for settings in plain)
    ]
    same_but_one = [["norm.name", *(key for key in keys if key != left)] for left in others]
    firsts: dict[tuple[int, str], Curve] = {}
    for curve in curves:
        found = [
            firsts.setdefault((index, identity(curve.runs[0].settings, same)), curve)
            for index, same in enumerate([others, *same_but_one])
        ]
        if twin := next((other for other in found if other is not curve), None):
            yield curve, twin
