"""Runs the published sweeps in one folder, so that experiments share their common cells."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from repro.analysis.runs import read_run
from repro.config.compose import expand, make_loader
from repro.config.schema import Config
from repro.curves.study import Study, make_study
from repro.errors import RunsFailed
from repro.sweep.cells import Cell, make_cells
from repro.sweep.local import LocalRunner
from repro.sweep.machine import this_machine

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
RUNS = "outputs/published"

# A sweep is an experiment's name, and then any overrides.
HEADLINE, HEADLINE_LARGEST = "lr_sensitivity", "lr_sensitivity_2.4m"


def cells_for(*overrides: str) -> list[Cell]:
    return make_cells(expand(make_loader(), overrides), this_machine())


def configs_of(*overrides: str) -> list[Config]:
    return expand(make_loader(), [f"out_dir={RUNS}", *overrides])


def train(configs: Sequence[Config]) -> list[Cell]:
    cells = LocalRunner().run(configs)
    if failed := [cell.folder.path for cell in cells if not cell.folder.result().is_finished]:
        raise RunsFailed(f"{len(failed)} run(s) failed, such as {failed[0]}.")
    return cells


def sweep_configs(sweep: str) -> list[Config]:
    return configs_of(*f"experiment={sweep}".split())


@cache
def cells_of(sweep: str) -> list[Cell]:
    return train(sweep_configs(sweep))


def study_of(*sweeps: str) -> Study:
    notes: list[str] = []
    cells = [cell for sweep in sweeps for cell in cells_of(sweep)]
    return make_study([read_run(cell.folder, RUNS, notes) for cell in cells], notes)
