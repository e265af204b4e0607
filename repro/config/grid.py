"""Counts a sweep's jobs, and composes the config of each."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from repro.errors import UserError

MAX_CELLS = 100_000


def typed_overrides(hydra: DictConfig) -> list[str]:
    """Returns the overrides as they were typed, with no interpolation resolved."""
    typed = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    assert isinstance(typed, list)
    return typed


def is_grid(master: DictConfig) -> bool:
    """Tells a fixed grid from a sweeper that picks its jobs as it goes, such as Optuna's."""
    return "BasicSweeper" in master.hydra.sweeper._target_


def is_search(master: DictConfig) -> bool:
    return "SearchSweeper" in master.hydra.sweeper._target_


def is_stacking(master: DictConfig) -> bool:
    """Tells our launcher from those that run one job at a time."""
    return "StackLauncher" in master.hydra.launcher._target_


def count_cells(loader: ConfigLoader, master: DictConfig, without: str = "") -> int:
    """Counts the grid's cells without listing them. Refuses an empty or oversized grid."""
    lengths = {axis.get_key_element(): _length(axis) for axis in _axes(loader, master, without)}
    count = math.prod(lengths.values())
    if not 0 < count <= MAX_CELLS:
        swept = " x ".join(f"{n:,} of {key}" for key, n in lengths.items() if n != 1)
        raise UserError(
            f"This sweep has {count:,} cells ({swept}), but must have from 1 to {MAX_CELLS:,}. "
            "Change the grid, or split it into several sweeps."
        )
    return count


def grid_jobs(loader: ConfigLoader, master: DictConfig, without: str = "") -> list[list[str]]:
    """Lists each job's overrides. `without` names a key whose overrides are dropped."""
    count_cells(loader, master, without)
    return BasicSweeper.split_arguments(_axes(loader, master, without), None)[0]


def compose_jobs(
    loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]], first_number: int = 0
) -> Iterator[DictConfig]:
    """Yields each job's config, which is valid only until the next one is asked for.

    Composing takes a tenth of a second, so jobs that differ only in values share one config.
    """
    parse = cache(OverridesParser.create().parse_override)
    shared: dict[tuple[str, ...], DictConfig] = {}
    previous: dict[tuple[str, ...], Sequence[str]] = {}
    for number, job in enumerate(jobs, first_number):
        overrides = [parse(text) for text in job]
        values = _plain_values(overrides)
        shape = tuple(o.get_key_element() if o in values else str(o.input_line) for o in overrides)
        if shape not in shared:
            shared[shape] = loader.load_sweep_config(master, list(job))
        composed = shared[shape]
        for override in values:
            if override.input_line not in previous.get(shape, job):
                OmegaConf.update(composed, override.key_or_group, override.value())
        previous[shape] = job
        hydra_job, style = composed.hydra.job, composed.hydra.job.config.override_dirname
        hydra_job.num = hydra_job.id = number
        hydra_job.override_dirname = get_overrides_dirname(
            overrides, style.exclude_keys, style.item_sep, style.kv_sep
        )
        composed.hydra.overrides.task = list(job)
        yield composed


def make_current(composed: DictConfig) -> None:
    """Lets `${hydra:...}` resolve against this job. Hydra's `set_config` would copy the config."""
    HydraConfig.instance().cfg = composed  # type: ignore[assignment]


def _plain_values(overrides: list[Override]) -> list[Override]:
    """Returns the overrides that set a value and choose no file, unless their order matters."""
    keys = {override.key_or_group for override in overrides}
    if len(keys) < len(overrides) or any(
        o.is_delete() or type(o.value()) is dict for o in overrides
    ):
        return []
    return [
        override
        for override in overrides
        if ("." in override.key_or_group or override.key_or_group in ("seed", "out_dir"))
        and override.package is None
    ]


def _axes(loader: ConfigLoader, master: DictConfig, without: str) -> list[Override]:
    params = master.hydra.sweeper.get("params") or {}
    lines = [*(f"{key}={values}" for key, values in params.items()), *typed_overrides(master.hydra)]
    axes = OverridesParser.create(loader).parse_overrides(lines)
    return [axis for axis in axes if axis.key_or_group != without]


def _length(axis: Override) -> int:
    if isinstance(sweep := axis.value(), RangeSweep):
        assert sweep.start is not None and sweep.stop is not None
        steps = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        if not math.isfinite(steps):
            raise UserError(f"{axis.input_line} never ends. Give it a finite end and a step.")
        if steps > MAX_CELLS:
            return math.ceil(steps)
    return sum(1 for _ in axis.sweep_iterator()) if axis.is_discrete_sweep() else 1
