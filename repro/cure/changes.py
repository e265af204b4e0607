"""Applies overrides to a run's stored config, as Hydra would have to its command."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from repro.config.compose import clear_errors, compose, make_loader, to_config
from repro.config.parse import parse_config
from repro.config.schema import Config

PATH_KEYS = ("data.path", "run.cache_dir")


def changed(config: Config, overrides: Sequence[str]) -> Config:
    values = dataclasses.asdict(config)
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        if key == "norm":
            values["norm"] = dict(_variant(text))
            continue
        section, _, name = key.partition(".")
        with clear_errors():
            value = text if key in PATH_KEYS else OmegaConf.from_dotlist([f"x={text}"]).x
        values[section][name] = list(value) if OmegaConf.is_list(value) else value
    return parse_config(values)


@cache
def _variant(name: str) -> dict[str, Any]:
    return to_config(compose(make_loader(), [f"norm={name}"])).norm
