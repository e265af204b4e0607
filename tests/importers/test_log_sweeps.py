"""Logs make the same sweep as a table of their final losses."""

import math

import numpy as np
import pytest

from repro.cli import main as cli
from repro.curves.from_logs import read_log_sweep
from repro.errors import UserError
from repro.importers.log_columns import LogOptions
from repro.importers.results_table import TableOptions

FINALS = {0.001: 2.9, 0.01: 2.5, 0.1: math.nan}


def write(path, lr, final, steps=200, has_lr=True):
    losses = 2.5 + 3 * np.exp(-np.arange(steps + 1) / 20)
    losses[150:] += 0 * final
    rate = f" lr {lr:g}" * has_lr
    lines = [f"iter {step}: loss {loss:.4f}{rate}\n" for step, loss in enumerate(losses)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines) + f"step {steps}: val loss {final}\n")
    return path


def sweep(paths, table=None, **options):
    runs, notes, others = read_log_sweep(paths, table or TableOptions(), LogOptions(**options))
    assert not others
    return runs, notes


def test_names_give_the_curves_and_seeds_and_the_logs_their_lrs_and_losses(tmp_path):
    cells = [(norm, lr, seed) for norm in ("base", "qk") for lr in FINALS for seed in (0, 1)]
    paths = [write(tmp_path / f"{n}/lr{lr}_seed{s}/out.log", lr, FINALS[lr]) for n, lr, s in cells]
    runs, _ = sweep(paths)
    assert [(run.settings["norm.name"], run.lr, run.seed) for run in runs] == cells
    np.testing.assert_equal([run.final_loss for run in runs], [FINALS[lr] for _, lr, _ in cells])
    assert [run.verdict.name for run in runs[:6:2]] == ["stable", "stable", "diverged"]
    assert {run.init_loss for run in runs} == {5.5}


def test_logs_without_lrs_are_refused_until_they_are_given(tmp_path):
    paths = [write(tmp_path / f"slurm-{n}.out", 0, 2.5, has_lr=False) for n in (71, 72)]
    with pytest.raises(UserError, match=r"--lrs .*slurm-71\.out, .*slurm-72\.out"):
        sweep(paths)
    runs, _ = sweep(paths, lrs=(0.1, 0.3))
    assert [(run.settings["norm.name"], run.lr) for run in runs] == [("logs", 0.1), ("logs", 0.3)]
    with pytest.raises(UserError, match="--repeats"):
        sweep(paths, lrs=(0.1, 0.1))
    assert len({run.seed for run in sweep(paths, TableOptions(repeats=True), lrs=(1, 1))[0]}) == 2


def test_a_log_that_was_cut_short_is_missing_and_other_budgets_get_other_panels(tmp_path):
    steps = {"a_lr1": 200, "a_lr2": 100, "b_lr1": 400, "b_lr2": 400}
    runs, notes = sweep([write(tmp_path / k, int(k[-1]), 2.5, n) for k, n in steps.items()])
    assert [run.final_loss for run in runs] == [2.5, None, 2.5, 2.5]
    assert [run.settings["panel"] for run in runs[::2]] == ["200 steps", "400 steps"]
    assert "a_lr2 counts as missing" in notes[0]


def test_a_curve_whose_runs_all_died_early_stays_in_the_panel(tmp_path):
    cells = [(name, lr) for name in "ab" for lr in (1, 2)]
    ends = {"a": (2.5, 400), "b": (math.nan, 200)}
    runs, _ = sweep([write(tmp_path / f"{name}_lr{lr}", lr, *ends[name]) for name, lr in cells])
    assert [run.settings for run in runs] == [{"norm.name": name} for name, _ in cells]


def test_tables_of_results_are_left_to_their_own_reader(tmp_path):
    tables = {"a.csv": "lr,steps,final_loss\n0.1,100,2\n", "b.csv": "rate,score\n0.1,2\n"}
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    paths = [tmp_path / name for name in tables]
    assert read_log_sweep(paths, TableOptions(), LogOptions()) == ([], [], paths)


def test_the_report_of_logs_is_that_of_their_table(tmp_path):
    paths = [write(tmp_path / f"{lr}.log", lr, final) for lr, final in FINALS.items()]
    rows = "".join(f"{lr},{final},5.5\n" for lr, final in FINALS.items())
    (tmp_path / "logs.csv").write_text("lr,final_loss,init_loss\n" + rows)

    def figures(*sources):
        assert cli.run(["report", *map(str, sources), "--out", str(tmp_path / "r")]) == 0
        return (tmp_path / "r/summary.csv").read_text()

    assert figures(*paths) == figures(tmp_path / "logs.csv")


@pytest.mark.parametrize("form", ["v1/{}_lr{}", "v1/{}_{}", "{}_v2_lr{}"])
def test_another_number_in_a_name_that_equals_the_lr_splits_no_curve(tmp_path, form):
    cells = [(name, lr) for name in "ab" for lr in (1, 2)]
    runs, _ = sweep([write(tmp_path / form.format(name, lr), lr, 2.5) for name, lr in cells])
    assert [(run.settings["norm.name"], run.lr) for run in runs] == cells
