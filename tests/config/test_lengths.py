"""`train.tokens` and `optim.warmup_steps`."""

import pytest
from helpers import TINY

from repro.config.compose import expand, make_loader
from repro.config.identity import curve_settings, folder_name, settings
from repro.config.overrides import with_overrides
from repro.errors import UserError
from repro.store.stored_config import read_config
from repro.store.sweep_record import Command, read_headers
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine
from repro.sweep.registration import register
from repro.training.schedule import learning_rate

BASE = [override for override in TINY if not override.startswith("train.steps")]


def configs(overrides):
    return expand(make_loader(), [*BASE, *overrides.split()])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("train.steps=100", "train.tokens=6.4e3"),
        ("train.steps=16", "train.tokens=1000"),
        ("train.steps=410", "train.steps=410 optim.warmup_steps=20"),
        ("train.steps=40 optim.warmup=0.125", "train.tokens=2560 optim.warmup_steps=5"),
        ("train.steps=33 optim.warmup=0.3", "train.steps=33 optim.warmup_steps=10"),
    ],
)
def test_either_form_names_the_same_run(one, other):
    assert len({folder_name(settings(configs(text)[0], "")) for text in (one, other)}) == 1


def test_a_warmup_in_steps_is_one_setting_at_every_budget_even_with_reused_runs(tmp_path):
    def registered(overrides):
        cells = make_cells(configs(f"{overrides} out_dir={tmp_path}"), this_machine())
        register(cells, Command([overrides]))
        return cells

    (earlier,) = registered("train.steps=100 optim.warmup=0.07")
    cells = registered("train.tokens=6400,20000,1e6 optim.warmup_steps=7")
    assert cells[0].folder == earlier.folder
    cells += registered("train.steps=100 optim.warmup=0.07 optim.lr=3e-3,1e-2")
    found = []
    for cell in cells:
        header = read_headers([cell.folder])[cell.folder]
        config = read_config(cell.folder, header)
        assert learning_rate(config, 6) == pytest.approx(config.optim.lr * 6 / 7)
        found.append(curve_settings(header.settings))
    assert [each.pop("train.steps") for each in found] == [100, 312, 15625, 100, 100]
    assert found == found[:1] * 5 and found[0]["optim.warmup_steps"] == 7


def test_an_override_replaces_the_other_form_and_bad_lengths_are_refused():
    assert configs("experiment=smoke train.tokens=640")[0].train.steps == 10
    (config,) = configs("optim.warmup_steps=7")
    assert with_overrides(config, ["optim.warmup=0.5"]).optim.warmup == 0.5
    for overrides, message in {
        "train.tokens=640 train.steps=5": "both are set",
        "optim.warmup_steps=5 optim.warmup=0.1": "both are set",
        "train.tokens=63": "less than one step of 64",
        "train.tokens=many": "train.tokens must be a whole number",
        "train.tokens=640 optim.warmup_steps=10": "not below the run's 10 steps",
        "train.token=640": "Did you mean train.tokens",
    }.items():
        with pytest.raises(UserError, match=message):
            configs(overrides)
