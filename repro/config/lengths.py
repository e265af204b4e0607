"""Resolves the two lengths that can be given in another unit: the run's and its warm-up's."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from repro.config.schema import Config
from repro.errors import UserError

TOKENS, WARMUP_STEPS = "train.tokens", "optim.warmup_steps"
IN_PLACE_OF = {"train.steps": TOKENS, "optim.warmup": WARMUP_STEPS}


def prefer_overrides(values: dict[str, Any], overridden: Container[str]) -> None:
    """Lets a length on the command line replace one that a YAML file gives in the other unit."""
    for usual, other in IN_PLACE_OF.items():
        section, name = other.split(".")
        if usual in overridden and isinstance(values.get(section), dict):
            if other in overridden and values[section].get(name) is not None:
                raise UserError(f"{other} takes the place of {usual}, but both are set. Drop one.")
            values[section][name] = None


def with_lengths(config: Config, tokens: int | None) -> Config:
    """Sets `train.steps` from `tokens`, and `optim.warmup` from `optim.warmup_steps`."""
    train, optim = config.train, config.optim
    if tokens is not None:
        per_step = train.batch_size * train.seq_len
        if tokens < per_step:
            raise UserError(f"{TOKENS}={tokens} is less than one step of {per_step}. Raise it.")
        train = replace(train, steps=round(tokens / per_step))
    if (warmup := optim.warmup_steps) is not None:
        if warmup >= train.steps:
            raise UserError(
                f"{WARMUP_STEPS}={warmup} is not below the run's {train.steps} steps. Shorten the "
                "warm-up, or train for longer."
            )
        # Many shares round to these steps. The one that a person would write names the same run.
        exact = warmup / train.steps
        shortest = [round(exact, digits) for digits in range(1, 18)]
        shares = [optim.warmup, *[exact] * (exact == round(exact, 3)), *shortest]
        optim = replace(optim, warmup=next(s for s in shares if round(s * train.steps) == warmup))
    return replace(config, train=train, optim=optim)
