"""Finds the settings that a config derives from the LR, so that a run can record them."""

import math
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from repro.config.identity import flatten, inverse_tie, keys_with, proportional_tie
from repro.config.schema import Role

# The factors by which the LR is changed to see what follows it.
TRIAL_FACTORS = (1, 0.5, 0.3)


def times_lr(factor: float, *, _root_: DictConfig) -> float:
    """Resolves `${times_lr:0.1}`. Rounding gives 3e-4 for 0.1 x 3e-3, as one would type it."""
    return float(f"{factor * _root_.optim.lr:.12g}")


def over_lr(numerator: float, *, _root_: DictConfig) -> float:
    """Resolves `${over_lr:1e-4}`."""
    return float(f"{numerator / _root_.optim.lr:.12g}")


def find_ties(composed: DictConfig) -> dict[str, str] | None:
    """Says how each interpolated setting follows the LR, by resolving it again at other LRs.

    Returns None if the LR is interpolated itself, since what it follows cannot be varied here.
    """
    raw: Any = OmegaConf.to_container(composed, resolve=False)
    raw.pop("hydra", None)
    expressions = {k: v for k, v in flatten(raw).items() if isinstance(v, str) and "${" in v}
    if "optim.lr" in expressions:
        return None
    keys = expressions.keys() - {*keys_with(Role.UNHASHED)}
    if not keys:
        return {}
    trial, lr, ties = OmegaConf.create(raw), raw["optim"]["lr"], {}
    for key in sorted(keys):
        points = []
        with suppress(OmegaConfBaseException):
            for factor in TRIAL_FACTORS:
                trial.optim.lr = factor * lr
                points.append((OmegaConf.select(trial, key), factor * lr))
        if any(value != points[0][0] for value, _ in points):
            ties[key] = _describe(points) or expressions[key]
    return ties


def _describe(points: list[tuple[Any, float]]) -> str | None:
    """Names a constant times or over the LR alike, however it was written."""
    if all(isinstance(value, int | float) for value, _ in points):
        first, first_lr = points[0]
        if all(math.isclose(value / lr, first / first_lr) for value, lr in points):
            return proportional_tie(first, first_lr)
        if all(math.isclose(value * lr, first * first_lr) for value, lr in points):
            return inverse_tie(first, first_lr)
    return None
