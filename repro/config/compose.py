"""Registers the defaults with Hydra, and turns its composed configs into Config."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from repro.config.grid import compose_jobs, grid_jobs, make_current, typed_overrides
from repro.config.lengths import prefer_overrides
from repro.config.parse import parse_config, unknown_setting
from repro.config.schema import DESIGNS, Config, HydraJob
from repro.config.ties import find_ties, over_lr, times_lr
from repro.errors import UserError

CONFIG_NAME = "config"
# In a wheel the folder is the package repro.configs; in a checkout it lies beside the code.
_CHECKOUT_CONFIGS = Path(__file__).parents[2] / "configs"
_PACKAGED = (Path(__file__).parents[1] / "configs").is_dir()
CONFIG_PATH = "pkg://repro.configs" if _PACKAGED else str(_CHECKOUT_CONFIGS)

# Untyped, because OmegaConf would refuse train.steps=1e4. `parse_config` checks the types.
_SCHEMA = OmegaConf.create({**Config().sections, "norm": {}, "arch": {}})
_SCHEMA.train.tokens = None
_SCHEMA.wandb.mode = "${wandb_mode:}"
# A factory's and a command's arguments need no `+`.
OmegaConf.set_struct(_SCHEMA.arch, False)
OmegaConf.set_struct(_SCHEMA.args, False)
ConfigStore.instance().store("schema", _SCHEMA)
OmegaConf.register_new_resolver("times_lr", times_lr, replace=True)
OmegaConf.register_new_resolver("over_lr", over_lr, replace=True)


def _default_wandb_mode() -> str:
    """Sends nothing, unless `wandb agent` started the command: its sweep needs the result."""
    if not (os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")):
        return "disabled"
    return "offline" if os.environ.get("WANDB_MODE") == "offline" else "online"


OmegaConf.register_new_resolver("wandb_mode", _default_wandb_mode, replace=True)


@contextmanager
def clear_errors(*others: type[Exception]) -> Iterator[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into one message each."""
    caught: tuple[type[Exception], ...] = (HydraException, OmegaConfBaseException, YAMLError)
    try:
        yield
    except caught + others as error:
        message = str(error).split("Config search path:")[0].strip()
        # Hydra advises a `+`, which only a variant's argument or Hydra's own keys can take.
        if found := re.match(r"Could not override '(?!hydra)(.*)'.\nTo append", message):
            key = found[1]
            if not key.startswith("norm."):
                raise unknown_setting(key) from error
            listed = [f"norm.{name}" for name in getattr(error.__cause__, "parent_node", ())]
            hint = "".join(
                f" Did you mean {near}?" for near in get_close_matches(key, listed, 1, 0.8)
            )
            message = (
                f"{key} is not in the variant's YAML file.{hint} If its class takes it, or norm "
                f"is swept, write ++{key}=..."
            )
        raise UserError(message) from error


def to_config(composed: DictConfig, hydra: DictConfig | None = None) -> Config:
    """Resolves and checks a composed config.

    `hydra` is the job's Hydra node, if `composed` no longer holds it.
    """
    if hydra is None:
        hydra = composed.hydra
        HydraConfig.instance().set_config(composed)
    for source in hydra.runtime.config_sources:
        # A user's variant lives beside its YAML file.
        if source.provider == "command-line" and source.path not in sys.path:
            sys.path.append(source.path)
    with clear_errors():
        values = {str(key): _plain(composed[key]) for key in composed if key != "hydra"}
    values["norm"] = {"name": hydra.runtime.choices["norm"], **values["norm"]}
    values["arch"] = _arch_values(hydra.runtime.choices.get("arch", DESIGNS[0]), values["arch"])
    prefer_overrides(values, {text.lstrip("+").partition("=")[0] for text in hydra.overrides.task})
    job = HydraJob(tuple(typed_overrides(hydra)), OmegaConf.select(hydra, "job.num", default=0))
    return dataclasses.replace(parse_config(values), lr_ties=find_ties(composed), job=job)


def _plain(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def make_loader(config_dir: str | None = None) -> ConfigLoader:
    """Returns a Hydra loader that finds our configs, and those in `config_dir`."""
    from hydra.core.plugins import Plugins

    setup_globals()
    Plugins.instance()
    search_path = create_config_search_path(CONFIG_PATH)
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
        before_schema = SearchPathQuery(provider="schema")
        search_path.prepend("command-line", f"file://{Path(config_dir).absolute()}", before_schema)
    return ConfigLoaderImpl(search_path)


def compose(loader: ConfigLoader, overrides: Sequence[str], multirun: bool = False) -> DictConfig:
    with clear_errors(ValueError):  # as for norm=null, or a file that is not UTF-8
        mode = RunMode.MULTIRUN if multirun else RunMode.RUN
        return loader.load_configuration(CONFIG_NAME, list(overrides), mode)


def expand(loader: ConfigLoader, overrides: Sequence[str]) -> list[Config]:
    """Returns the configs that `repro train -m` would train with these overrides."""
    master = compose(loader, overrides, multirun=True)
    with clear_errors():
        jobs = grid_jobs(loader, master)
    return job_configs(loader, master, jobs)


def job_configs(
    loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]], first_number: int = 0
) -> list[Config]:
    configs = []
    with clear_errors(UnicodeDecodeError):
        for composed in compose_jobs(loader, master, jobs, first_number):
            make_current(composed)
            configs.append(to_config(composed, composed.hydra))
    return configs


def _arch_values(choice: str, node: Mapping[str, Any]) -> dict[str, Any]:
    """Returns ArchConfig's fields. With a factory, every other key is one of its arguments."""
    if "factory" not in node:
        return {"name": choice, **node}
    if choice in DESIGNS:
        raise UserError(f"arch.factory is set, but arch={choice} ignores it. Use arch=custom.")
    if not node["factory"]:
        raise UserError(f"arch={choice} needs arch.factory=module.function to build the model.")
    arguments = {key: value for key, value in node.items() if key != "factory"}
    return {"name": choice, "factory": node["factory"], "arguments": arguments}
