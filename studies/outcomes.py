"""How figures become a claim's outcome. A difference counts if its 95% t interval excludes zero."""

import math
from collections.abc import Iterable

from repro.curves.curve import Estimate

REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE = (
    "reproduced",
    "not reproduced",
    "inconclusive at this scale",
)
FEWEST_SEEDS = 3


def paired(first: Iterable[float], second: Iterable[float]) -> Estimate:
    return Estimate.of([a - b for a, b in zip(first, second, strict=True)])


def within(estimate: Estimate, low: float = -math.inf, high: float = math.inf) -> str:
    if estimate.interval is None:
        return INCONCLUSIVE
    if low < estimate.interval[0] and estimate.interval[1] < high:
        return REPRODUCED
    outside = estimate.interval[1] < low or estimate.interval[0] > high
    return NOT_REPRODUCED if outside else INCONCLUSIVE


def holds(condition: bool) -> str:
    return REPRODUCED if condition else NOT_REPRODUCED


def all_of(*outcomes: str) -> str:
    return next((o for o in (NOT_REPRODUCED, INCONCLUSIVE) if o in outcomes), REPRODUCED)


def with_seeds(outcome: str, seeds: int) -> str:
    return INCONCLUSIVE if outcome == REPRODUCED and seeds < FEWEST_SEEDS else outcome
