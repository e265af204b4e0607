"""The search finds what a fine grid would, in far fewer runs, and resumes to the same answer."""

import json
import math
import shutil

import numpy as np
import pytest
from helpers import TINY, read_strict_json, run_repro
from scipy import stats

from repro.analysis.runs import Run
from repro.analysis.verdict import decide
from repro.cli.main import run
from repro.curves.study import load_study, make_study
from repro.report.tables import summary
from repro.search.setting import Setting, answers
from repro.search.words import describe_answers
from repro.store.run_folder import find_runs
from repro.store.sweep_record import read_headers

INIT = 9.0


def valley(best, edge, cliff=math.inf):
    """A parabola in log LR that is 0.2 nats above its floor at `edge`, and NaN beyond `cliff`."""
    bend = 0.2 / math.log(edge / best) ** 2
    return lambda lr, seed: 2 + bend * math.log(lr / best) ** 2 if lr <= cliff else math.nan


def searched(loss, seeds=(0,), norm="none", tolerance=1.2):
    setting = Setting(norm, {"norm": norm}, [], list(seeds), tolerance, 0.2)
    while wanted := setting.wanted():
        for seed, lr in wanted:
            assert lr not in setting.known[seed].by_lr
            final = loss(lr, seed)
            verdict = decide(init_loss=INIT, final_loss=final)
            setting.add(
                Run(
                    "",
                    "",
                    {},
                    lr,
                    seed,
                    status="finished",
                    init_loss=INIT,
                    final_loss=final,
                    verdict=verdict,
                )
            )
    return setting


@pytest.mark.parametrize("seed", range(40))
def test_any_valley_is_found_to_the_tolerance_within_the_default_budget(seed):
    generator = np.random.default_rng(seed)
    best, tolerance = 10 ** generator.uniform(-5, 0), generator.choice([1.1, 1.2, 1.5])
    edge = best * generator.uniform(2, 20)
    cliff = generator.choice([math.inf, best * (edge / best) ** generator.uniform(0.5, 1)])
    setting = searched(valley(best, edge, cliff), tolerance=tolerance)
    (found,) = answers([setting])
    # The floor that it finds lies a little above the true one, which moves the edge as little.
    assert found.low / 1.05 <= min(edge, cliff) <= found.high
    assert found.high / found.low <= 1.011 * tolerance
    assert abs(math.log(found.best_lr / best)) <= math.log(tolerance)
    assert (found.outcome, found.runs <= setting.most_runs) == ("found", True)


@pytest.mark.parametrize(
    ("loss", "outcome", "edge"),
    [(2.0, "never_fails", 100), (INIT, "never_learns", None), (math.nan, "never_learns", None)],
)
def test_a_curve_with_no_edge_ends_with_a_plain_answer(loss, outcome, edge):
    (found,) = answers([searched(lambda lr, seed: loss, seeds=range(5))])
    assert (found.outcome, found.max_usable_lr, found.high) == (outcome, edge, None)
    assert found.runs <= 15
    assert outcome.replace("_", " ")[:9] in describe_answers([found], 0.2)


def test_seeds_are_spent_only_while_they_narrow_the_answer():
    def of_seeds(spread):
        edges = 0.05 * np.exp(spread * np.array([0, 1, -1, 0.5, -0.5, 2]))
        return lambda lr, seed: valley(0.01, edges[seed])(lr, seed)

    calm, wild = (answers([searched(of_seeds(s), range(6))])[0] for s in (0.02, 0.4))
    assert (len(calm.seeds), len(wild.seeds)) == (3, 6)
    assert calm.runs == answers([searched(of_seeds(0.02))])[0].runs + 2 * 3
    logs = math.log(0.05) + 0.4 * np.array([0, 1, -1, 0.5, -0.5, 2])
    expected = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    assert (wild.low, wild.high) == pytest.approx(expected, rel=0.03)


def test_the_report_gives_a_searched_curve_the_searchs_edge():
    def loss(lr, seed):
        return valley(0.01, (0.03, 0.05, 0.08)[seed])(lr, seed) + 0.05 * seed

    setting = searched(loss, range(3))
    runs = [
        Run(
            "",
            "",
            {"norm.name": "none"},
            lr,
            seed,
            status="finished",
            init_loss=INIT,
            final_loss=final,
            in_search=True,
        )
        for seed, known in setting.known.items()
        for lr, final in known.by_lr.items()
    ]
    (curve,) = summary(make_study(runs))["curves"]
    assert curve["max_usable_lr"] == pytest.approx(answers([setting])[0].max_usable_lr)


def test_the_ratio_of_two_edges_is_paired_by_seed():
    def of(factor):
        return lambda lr, seed: valley(0.01, factor * (0.03, 0.05, 0.08)[seed])(lr, seed)

    normed, bare = answers([searched(of(4), range(3), "ln"), searched(of(1), range(3))])
    assert (bare.ratio, normed.ratio["to"]) == (None, "none")
    assert 3.8 < normed.ratio["low"] < normed.ratio["value"] < normed.ratio["high"] < 4.2


def test_a_settings_baseline_is_the_reports_in_whatever_order_they_were_typed():
    found = answers([searched(valley(0.01, 0.05), norm=norm) for norm in ("rmsnorm", "l2", "ln")])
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
    assert found["low"] <= found["max_usable_lr"] <= found["high"] <= 2.02 * found["low"]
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


@pytest.mark.parametrize("option", ["--tolerance=1", "--runs=0", "norm=nothing", "model.width=7"])
def test_bad_input_trains_nothing(tmp_path, option):
    assert run(["search", *SWEEP, f"out_dir={tmp_path}", option]) == 2
    assert not find_runs(tmp_path)
