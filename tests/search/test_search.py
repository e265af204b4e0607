"""The search finds what a fine grid would, in far fewer runs, and resumes to the same answer."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY, read_strict_json, run_repro

from repro.cli.main import run
from repro.curves.study import load_study, make_study
from repro.report.tables import summary
from repro.search.setting import Goal, Setting
from repro.search.words import describe_answers
from repro.store.run_folder import find_runs
from repro.store.sweep_record import read_headers
from studies.simulated_sweeps import finished_run

INIT = 9.0


def valley(best, edge, cliff=math.inf):
    """A parabola in log LR that is 0.2 nats above its floor at `edge`, and NaN beyond `cliff`."""
    bend = 0.2 / math.log(edge / best) ** 2
    return lambda lr, seed: 2 + bend * math.log(lr / best) ** 2 if lr <= cliff else math.nan


def searched(losses, seeds=(0,), tolerance=1.2, noise=1e-4):
    """Searches a curve, or one for each name, and returns the settings and their answers."""
    losses = losses if isinstance(losses, dict) else {"none": losses}
    goal = Goal(tolerance, noise=noise)
    settings = [Setting(name, {"norm": name}, [], list(seeds)) for name in losses]
    while wanted := [run for runs in goal.wanted(settings) for run in runs]:
        for setting, seed, lr in wanted:
            assert (seed, lr) not in {(run.seed, run.lr) for run in setting.runs}
            run = finished_run(setting.name, lr, seed, losses[setting.name](lr, seed), INIT)
            setting.runs.append(replace(run, in_search=True))
    return settings, goal.answers(settings)


def with_noise(loss, deviation, trial=0):
    generator = np.random.default_rng(trial)
    return lambda lr, seed: loss(lr, seed) + generator.normal(0, deviation)


@pytest.mark.parametrize("seed", range(30))
def test_any_valley_is_found_to_the_tolerance_within_the_default_budget(seed):
    generator = np.random.default_rng(seed)
    best, tolerance = 10 ** generator.uniform(-5, 0), generator.choice([1.1, 1.2, 1.5])
    edge = best * generator.uniform(2, 20)
    cliff = generator.choice([math.inf, best * (edge / best) ** generator.uniform(0.5, 1)])
    (setting,), (found,) = searched(valley(best, edge, cliff), tolerance=tolerance)
    # The floor that it finds lies a little above the true one, which moves the edge as little.
    assert found.low / 1.05 <= min(edge, cliff) <= found.high
    assert found.high / found.low <= (1.011 * tolerance) ** 2
    assert abs(math.log(found.best_lr / best)) <= math.log(2 * tolerance)
    assert (found.outcome, found.runs <= setting.most_runs) == ("found", True)


@pytest.mark.parametrize(
    ("loss", "outcome", "edge"),
    [(2.0, "never_fails", 100), (INIT, "never_learns", None), (math.nan, "never_learns", None)],
)
def test_a_curve_with_no_edge_ends_with_a_plain_answer(loss, outcome, edge):
    _, (found,) = searched(lambda lr, seed: loss, seeds=range(5))
    assert (found.outcome, found.max_usable_lr, found.high) == (outcome, edge, None)
    assert found.runs <= 15
    assert outcome.replace("_", " ")[:9] in describe_answers([found], 1.2)


def test_it_looks_below_a_stall():
    def stalling(lr, seed):
        return INIT if lr > 0.2 else 3.3 if lr > 2e-3 else valley(3e-4, 8e-4)(lr, seed)

    for trial in range(10):
        _, (found,) = searched(with_noise(stalling, 0.05, trial), range(3))
        assert 4e-4 < found.max_usable_lr < 1.6e-3


def test_seeds_are_spent_only_while_needed_and_a_missed_tolerance_is_owned_up_to():
    calm, wild = (
        searched(with_noise(valley(0.01, 0.05), s), range(5))[1][0] for s in (0.002, 0.08)
    )
    assert (calm.outcome, len(calm.seeds), calm.seeds_needed) == ("found", 3, None)
    assert (wild.outcome, len(wild.seeds)) == ("imprecise", 5)
    assert f"'seed=range({wild.seeds_needed})'" in describe_answers([wild], 1.2)
    assert wild.seeds_needed > 5


def test_its_interval_holds_the_true_edge():
    each = [searched(with_noise(valley(0.01, 0.08), 0.025, t), range(3))[1][0] for t in range(20)]
    assert sum(found.low <= 0.08 <= found.high for found in each) >= 18


def test_the_report_gives_a_searched_curve_the_searchs_numbers():
    losses = {
        name: with_noise(valley(0.01, edge), 0.02) for name, edge in (("a", 0.05), ("b", 0.2))
    }
    settings, answers = searched(losses, range(3))
    curves = summary(make_study([run for setting in settings for run in setting.runs]))["curves"]
    for curve, found in zip(curves, answers, strict=True):
        assert (curve["best_lr"], curve["max_usable_lr"]) == (found.best_lr, found.max_usable_lr)
        assert curve["max_usable_lr_interval"] == (found.low, found.high)


def test_an_edge_is_compared_with_its_baselines():
    _, (normed, bare) = searched({"ln": valley(0.01, 0.2), "none": valley(0.01, 0.05)})
    assert (bare.ratio, normed.ratio["to"]) == (None, "none")
    assert 3 < normed.ratio["low"] < 4 < normed.ratio["high"] < 5


def test_a_settings_baseline_is_the_reports_in_whatever_order_they_were_typed():
    _, found = searched(dict.fromkeys(("rmsnorm", "l2", "ln"), valley(0.01, 0.05)))
    assert [each.ratio and each.ratio["to"] for each in found] == ["l2", None, "l2"]


SWEEP = *TINY, "train.steps=20", "probe.enabled=false", "run.workers=1", "run.stack_size=1"


def search(capfd, folder, *more):
    capfd.readouterr()
    assert run(["search", *SWEEP, f"out_dir={folder}", "--json", "--tolerance", "2", *more]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.slow
def test_a_search_reuses_a_grid_resumes_and_leaves_the_grids_sensitivity(tmp_path, capfd):
    grid = ["train", "-m", *SWEEP, "optim.lr=1e-2,1e-1,3", f"out_dir={tmp_path}"]
    assert run(grid) == 0
    (before,) = read_strict_json(tmp_path / "report/summary.json")["curves"]
    (short,) = search(capfd, tmp_path, "--runs", "1")
    assert (short["outcome"], short["runs"], short["reused"]) == ("out_of_runs", 4, 3)
    (found,) = search(capfd, tmp_path, "optim.lr=7,8")
    assert found["safe_lr"] == found["low"] <= found["max_usable_lr"] <= found["high"]
    assert (found["labels"], found["runs"]) == ({"norm": "none"}, len(find_runs(tmp_path)))

    (after,) = read_strict_json(tmp_path / "report/summary.json")["curves"]
    assert (after["sensitivity"], after["complete"]) == (before["sensitivity"], True)
    (read_back,) = load_study([tmp_path / "report/runs.csv"]).curves
    assert (read_back.sensitivity.mean, len(read_back.runs)) == (
        after["sensitivity"],
        found["runs"],
    )

    # As a kill leaves it: one run never begun, and one without its result.
    gone, cut, *_ = (f for f in find_runs(tmp_path) if f.header().in_search)
    shutil.rmtree(gone.path)
    (cut.path / "result.json").unlink()
    assert search(capfd, tmp_path) == [found]

    assert run([*grid[:-2], f"optim.lr={cut.header().lr}", grid[-1]]) == 0
    assert not read_headers([cut])[cut].in_search


@pytest.mark.slow
def test_a_search_runs_through_slurm_local(tmp_path):
    options = "hydra/launcher=slurm_local", "run.stack_size=8", "--tolerance", "4", "--json"
    done = run_repro("search", *SWEEP[:-1], f"out_dir={tmp_path}", *options)
    (found,) = json.loads(done.stdout)
    assert found["outcome"] == "found"
    assert list((tmp_path / "hydra/stacks").iterdir())
    assert done.stderr.index("at most") < done.stderr.index("Submitting")
    assert done.stderr.count("best loss  largest usable LR") == 1
    (curve,) = read_strict_json(tmp_path / "report/summary.json")["curves"]
    assert (curve["sensitivity"], curve["complete"]) == (None, True)
    assert curve["max_usable_lr"] == pytest.approx(found["max_usable_lr"])


@pytest.mark.slow
def test_two_searches_in_one_folder_each_give_their_own_answer_at_their_own_margin(tmp_path, capfd):
    for norm, margin in (("none", 0.5), ("l2", 0.3)):
        (found,) = search(capfd, tmp_path, f"norm={norm}", "--runs", "4", "--margin", str(margin))
        report = read_strict_json(tmp_path / "report/summary.json")
        assert (found["name"], found["margin"], report["margin"]) == (norm, margin, margin)


@pytest.mark.parametrize(
    "option", ["--tolerance=1", "--tolerance=1e300", "--runs=0", "norm=nothing", "model.width=7"]
)
def test_bad_input_trains_nothing(tmp_path, option):
    assert run(["search", *SWEEP, f"out_dir={tmp_path}", option]) == 2
    assert not find_runs(tmp_path)
