"""Settings that follow the LR: how they are recorded, and that every command reads them alike."""

import io
import json
import math
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache

import pytest
from helpers import TINY
from hypothesis import given, settings
from hypothesis import strategies as st

from repro import Recorder
from repro.analysis.runs import make_result
from repro.cli.main import run
from repro.config.compose import expand, make_loader
from repro.cure.case import read_case
from repro.curves.study import DEFAULT_MARGIN, load_study
from repro.errors import UserError
from repro.store.run_folder import METRICS, find_runs
from repro.store.sweep_record import Command
from repro.sweep.cells import make_cells
from repro.sweep.conclusion import settle_verdicts
from repro.sweep.machine import this_machine
from repro.sweep.registration import register
from repro.tracking.mirror import LiveVerdicts

LRS = (1e-4, 1e-3, 1e-2, 1e-1)
# Each with its value at an LR. The first two meet at 1e-4, and the next two at 1e-3.
FLOORS = {
    "1e-5": lambda lr: 1e-5,
    "${times_lr:0.1}": lambda lr: lr / 10,
    "1e-3": lambda lr: 1e-3,
    "${optim.lr}": lambda lr: lr,
    "${over_lr:1e-8}": lambda lr: 1e-8 / lr,
}


@cache
def configs_for(*overrides):
    return expand(make_loader(), [*TINY, *overrides])


def sweep(out_dir, *overrides, loss=lambda config: 3.0):
    """Registers the real cells, and gives the new ones made-up logs."""
    configs = [replace(config, out_dir=str(out_dir)) for config in configs_for(*overrides)]
    cells = make_cells(configs, this_machine())
    register(cells, Command(list(overrides)))
    for cell in cells:
        if not cell.folder.result().is_finished:
            cell.folder.write_header(replace(cell.folder.header(), init_loss=6.0))
            rows = [{"step": step, "loss": 6 - step / 5} for step in range(1, 13)]
            cell.folder.append(METRICS, rows)
            cell.folder.write_result(make_result(cell.folder.logs(), "finished", loss(cell.config)))
    return cells


def curves(out_dir):
    return {curve.name: curve.lrs for curve in load_study([out_dir]).curves}


def diagnosed(path):
    with redirect_stdout(io.StringIO()) as printed:
        assert run(["diagnose", "--json", str(path)]) == 0
    return {found["name"]: found for found in json.loads(printed.getvalue())}


@pytest.mark.parametrize(
    ("overrides", "ties"),
    [
        ("optim.min_lr=3e-3", {}),
        ("optim.min_lr=${optim.eps} out_dir=${optim.lr}", {}),
        ("optim.min_lr=${optim.lr}", {"optim.min_lr": "1 x LR"}),
        ("optim.weight_decay=${over_lr:1e-4}", {"optim.weight_decay": "0.0001 / LR"}),
        (
            "optim.min_lr=${times_lr:0.1} loss.z_loss=${optim.min_lr}",
            {"optim.min_lr": "0.1 x LR", "loss.z_loss": "0.1 x LR"},
        ),
        ("optim.lr=${optim.min_lr}", None),
    ],
)
def test_a_config_knows_its_ties(overrides, ties):
    assert configs_for(*overrides.split())[0].lr_ties == ties


def test_values_that_only_look_tied_stay_apart_until_they_are_tied(tmp_path):
    for lr, floor in (("3e-3", "3e-4"), ("3e-2", "3e-3")):
        sweep(tmp_path, f"optim.lr={lr}", f"optim.min_lr={floor}")
    assert list(curves(tmp_path).values()) == [[3e-3], [3e-2]]
    assert any("${times_lr:0.1}" in note for note in load_study([tmp_path]).notes)
    sweep(tmp_path, "optim.lr=3e-3,3e-2", "optim.min_lr=${times_lr:0.1}", loss=pytest.fail)
    assert curves(tmp_path) == {"none": [3e-3, 3e-2]}


def test_a_run_that_two_sweeps_share_lies_on_both_curves(tmp_path):
    sweep(tmp_path, "optim.lr=1e-4,1e-3,1e-2", "optim.min_lr=1e-5,${times_lr:0.1}")
    assert len(find_runs(tmp_path)) == 5
    assert curves(tmp_path) == {
        "optim.min_lr=0.1 x LR": [1e-4, 1e-3, 1e-2],
        "optim.min_lr=1e-05": [1e-4, 1e-3, 1e-2],
    }


def test_a_recorder_can_say_what_follows_the_lr(tmp_path):
    for lr in (0.01, 0.1):
        given = {"settings": {"floor": lr**0.5}, "tied_to_lr": {"floor": "root"}}
        with Recorder(tmp_path, norm="mine", lr=lr, **given) as recorder:
            recorder.step(1, 5.0)
            assert recorder.finish(3.0)["origin"] == "recorder"
    assert curves(tmp_path) == {"mine": [0.01, 0.1]}
    with pytest.raises(UserError, match="not in `settings`"):
        Recorder(tmp_path, norm="mine", lr=1, tied_to_lr={"floor": "root"})


def test_a_recorders_settings_are_not_tied_by_chance(tmp_path):
    for lr, warmup in ((1e-3, 0.01), (1e-2, 0.1)):
        with Recorder(tmp_path, norm="mine", lr=lr, settings={"warmup": warmup}) as recorder:
            recorder.step(1, 5.0)
            recorder.finish(3.0)
    assert curves(tmp_path) == {"mine, warmup=0.01": [1e-3], "mine, warmup=0.1": [1e-2]}


@pytest.mark.slow
@settings(max_examples=15)
@given(
    floors=st.lists(st.sampled_from(list(FLOORS)), min_size=1, max_size=3, unique=True),
    swept=st.sampled_from(["seed=0", "seed=0,1", "probe.every=2,3"]),
    is_recorded=st.booleans(),
    draw=st.randoms(use_true_random=False),
)
def test_every_command_gives_a_run_the_same_verdict(
    tmp_path_factory, floors, swept, is_recorded, draw
):
    out_dir, losses = tmp_path_factory.mktemp("sweep"), {}

    def place(lr, floor, seed):
        return lr, f"{floor:.6g}", seed

    def loss(config):
        key = place(config.optim.lr, config.optim.min_lr, config.seed)
        return losses.setdefault(key, draw.choice([3.0, 3.1, 3.35, 3.7, math.nan]))

    grid = f"optim.lr={','.join(map(str, LRS))}"
    asked = [
        (floor, cell)
        for floor in floors
        for cell in sweep(out_dir, grid, f"optim.min_lr={floor}", swept, loss=loss)
    ]
    folders = find_runs(out_dir)
    if not is_recorded:  # as before 0.3.0
        for folder in folders:
            folder.write_header(replace(folder.header(), lr_ties=None))

    study, of_sweep = load_study([out_dir]), diagnosed(out_dir)
    for_wandb = LiveVerdicts(out_dir, folders)
    live = {folder: for_wandb(folder) for folder in folders}
    settle_verdicts(study)
    for folder in folders:
        name, judged = folder.path.name, study.by_folder[folder].verdict
        records = (
            of_sweep[name],
            diagnosed(folder.path)[name],
            live[folder].judgement(),
            folder.result().as_json(),
        )
        assert {(r["verdict"], r["reason"]) for r in records} == {(judged.name, judged.reason)}
        assert read_case(folder.path, DEFAULT_MARGIN).run.verdict == judged

    if is_recorded or len(floors) == 1:  # values alone cannot say that two curves share a run
        expected = dict.fromkeys(folders, "stable")
        for floor, cell in asked:
            own, seed = loss(cell.config), cell.config.seed
            lower = [lr for lr in LRS if lr < cell.config.optim.lr]
            if math.isnan(own):
                expected[cell.folder] = "diverged"
            elif any(own > losses[place(lr, FLOORS[floor](lr), seed)] + 0.2 for lr in lower):
                expected[cell.folder] = "degraded"
        assert {folder: folder.result().verdict.name for folder in folders} == expected
