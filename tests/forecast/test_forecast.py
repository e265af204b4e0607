import itertools
import json
import math

import numpy as np
import pytest
from helpers import ROOT, write_run
from scipy import optimize, stats

from repro.cli import main as cli
from repro.curves.axes import AXES
from repro.curves.power_law import Point, PowerLaw
from repro.curves.study import load_study
from repro.curves.trends import Trend
from repro.errors import UserError
from repro.forecast.early_logit import forecast
from repro.forecast.figure import fit_figure
from repro.forecast.prediction import forecast_settings, predict
from repro.forecast.tables import printed
from repro.report.tables import run_rows
from repro.store.run_folder import PROBES
from studies import forecasts, public_sweeps, transfer
from studies.publishing import write_csv

GRID = [1e-4 * 2**index for index in range(14)]
SIZES = (10**4, 10**5, 10**6)


def best_lr(size):
    return 2 / math.sqrt(size)


def valley(size, lr):
    """A parabola in log LR that is 0.2 above its floor at 3 times the best LR."""
    return 5 - math.log10(size) / 2 + 0.2 * (math.log(lr / best_lr(size)) / math.log(3)) ** 2


def write_table(folder, laws, sizes=SIZES, header="norm,size,lr,final_loss,init_loss"):
    rows = [
        f"{norm},{size},{lr},{law(size, lr)},20"
        for norm, law in laws.items()
        for size in sizes
        for lr in GRID
    ]
    (folder / "runs.csv").write_text("\n".join([header, *rows]))
    return folder / "runs.csv"


def ask(capsys, source, *more, code=0):
    assert cli.run(["forecast", str(source), "--size", "100m", "--json", *more]) == code
    return json.loads(capsys.readouterr().out)


def points(lrs, **more):
    return [Point({"size": 10**4 * 4**index}, lr, **more) for index, lr in enumerate(lrs)]


def test_a_known_law_is_recovered_from_anyones_columns(tmp_path, capsys):
    path = write_table(tmp_path, {"mine": valley}, header="norm,params,eta,loss,init_loss")
    columns = ["--size-column", "params", "--lr-column", "eta", "--final-loss-column", "loss"]
    (found,) = ask(capsys, path, *columns)
    assert found["labels"] == {"norm": "mine"}
    assert found["best_lr"] == pytest.approx(2e-4, rel=1e-4)
    # The curves are interpolated by straight lines.
    assert found["max_usable_lr"] == pytest.approx(6e-4, rel=0.1)
    assert found["low"] < 6e-4 < found["high"] < 4 * 6e-4
    (narrow,) = ask(capsys, path, *columns, "--margin", "0.1")
    assert narrow["max_usable_lr"] == pytest.approx(2e-4 * 3 ** math.sqrt(0.5), rel=0.15)


def test_a_folder_gives_what_its_table_gives(tmp_path, capsys):
    for size in SIZES:
        for lr in GRID:
            write_run(tmp_path / "sweep", "mine", lr, valley(size, lr), size=size)
    (folder,) = ask(capsys, tmp_path / "sweep")
    (table,) = ask(capsys, write_table(tmp_path, {"mine": valley}))
    assert folder["max_usable_lr"] == pytest.approx(table["max_usable_lr"])


def test_each_setting_is_answered_or_refused_by_itself(tmp_path, capsys):
    laws = {
        "falls": valley,
        "flat": lambda size, lr: valley(10**5, lr),
        "never": lambda size, lr: 3 - lr,
    }
    found = {each["labels"]["norm"]: each for each in ask(capsys, write_table(tmp_path, laws))}
    assert found["falls"]["refusal"] is None
    assert found["flat"]["best_lr"] == pytest.approx(best_lr(10**5), rel=1e-4)
    assert [found[name]["transfers"] for name in laws] == [False, True, None]
    assert "only bounds (at least 0.82 at 10k" in found["never"]["refusal"]
    assert [found["never"][key] for key in ("max_usable_lr", "low", "high")] == [None] * 3


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [(SIZES[:2], "has them at 2"), (("small", "medium", "large"), "--size-column")],
)
def test_without_enough_sizes_the_command_fails(tmp_path, capsys, sizes, reason):
    path = write_table(tmp_path, {"a": lambda size, lr: valley(10**5, lr)}, sizes)
    assert cli.run(["forecast", str(path), "--size", "1b"]) == 2
    assert reason in capsys.readouterr().err


def test_a_far_target_gets_a_number_whose_interval_grows_ever_faster():
    falling = Trend(points([0.1, 0.05, 0.025]))
    assert predict(falling, {"size": 10**6}).lr.value == pytest.approx(0.01)
    near, far, farther = (predict(falling, {"size": 10**n}).lr for n in (6, 8, 10))
    widths = np.log([lr.high / lr.low for lr in (near, far, farther)])
    assert 0 < widths[1] - widths[0] < widths[2] - widths[1]


def test_a_grid_that_never_fails_still_gives_the_best_and_a_safe_lr(tmp_path, capsys):
    path = write_table(tmp_path, {"a": lambda size, lr: 3 + (bowl(lr, 0.1) - 3) / 100})
    (found,) = ask(capsys, path)
    assert (found["best_lr"], found["max_usable_lr"]) == (pytest.approx(0.1), None)
    assert found["safe_lr"] < GRID[-1]


@pytest.mark.parametrize("seed", range(15))
def test_no_safe_lr_reaches_one_at_which_a_smaller_model_diverged(tmp_path, capsys, seed):
    sizes = [10**4 * 4**power for power in range(5)]
    cliffs = dict(zip(sizes, np.random.default_rng(seed).choice(GRID[3:], 5), strict=True))
    laws = {"a": lambda size, lr: math.nan if lr >= cliffs[size] else 3 - lr}
    (found,) = ask(capsys, write_table(tmp_path, laws, sizes), "--size", "3m")
    assert 0 < found["safe_lr"] < min(cliffs.values())
    assert found["safe_lr"] <= found["low"]


def test_a_target_inside_each_range_is_not_within_a_sweep_that_lacks_its_corner(tmp_path, capsys):
    path = write_places(tmp_path, [at for at in CUBE[::3] if at[0] * at[1] < 2e16])
    for tokens, words in (("16b", "No run had such a size and tokens"), ("1b", "within the sweep")):
        assert cli.run(["forecast", str(path), "--size", "16m", "--tokens", tokens]) == 0
        assert words in capsys.readouterr().out


def write_shapes(folder, shapes):
    for width, depth in shapes:
        own = {"model.width": width, "model.depth": depth, "model.heads": 2}
        for lr in GRID[1::2]:
            loss = 3 + (bowl(lr, 0.3 / width * depth**-0.2) - 3) / 4
            write_run(folder, "a", lr, loss, size=12 * width**2 * depth, **own)
    return str(folder)


def test_width_and_depth_are_separate_axes(tmp_path, capsys):
    deep = write_shapes(tmp_path / "deep", [(32, 1), (32, 2), (32, 6)])
    assert "differ only in depth" in ask(capsys, deep, code=2)[0]["refusal"]
    assert cli.run(["forecast", deep, "--depth", "24", "--width", "128"]) == 2
    assert "width did not vary" in capsys.readouterr().out
    both = write_shapes(tmp_path / "both", itertools.product((16, 32, 64), (1, 4)))
    assert cli.run(["forecast", both, "--width", "256", "--depth", "8", "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert found["best_exponents"] == pytest.approx({"width": -1, "depth": -0.2}, abs=1e-3)
    assert found["best_lr"] == pytest.approx(0.3 / 256 * 8**-0.2, rel=1e-3)


def test_a_size_that_always_diverged_pulls_the_line_down(tmp_path, capsys):
    laws = {"a": lambda size, lr: math.nan if size == 10**7 else valley(size, lr)}
    path = write_table(tmp_path, laws, (*SIZES, 10**7))
    (setting,) = forecast_settings(load_study([path]), {"size": 10**8})
    assert setting.usable.trend.points[-1] == Point({"size": 10**7}, GRID[0], "at most")
    assert setting.usable.trend.exponent("size").value < -0.8


def test_the_line_and_its_held_out_errors_are_scipys():
    own = points([0.11, 0.05, 0.03, 0.012])
    x, y = np.log([[p.at["size"], p.lr] for p in own]).T
    whole, first = stats.linregress(x, y), stats.linregress(x[:3], y[:3])
    law = PowerLaw(own)
    assert math.log(law.at({"size": 1e8}).value) == pytest.approx(
        whole.intercept + whole.slope * np.log(1e8)
    )
    assert [point for point, *_ in law.held_out("size")] == own[2:]
    error = first.intercept + first.slope * x[3] - y[3]
    assert law.held_out("size")[1][1] == pytest.approx(error)


@pytest.mark.parametrize("seed", range(20))
def test_a_bound_counts_only_where_the_line_would_break_it(seed):
    generator = np.random.default_rng(seed)
    x = np.log(4.0) * np.arange(6)
    y = -2 - 0.5 * x + generator.normal(0, 0.5, 6)
    bounds = generator.permutation(["", "", "", "at least", "at least", "at most"])
    own = [Point({"size": 4**i}, math.exp(y[i]), str(bounds[i])) for i in range(6)]

    def errors(line):
        lowest = np.where(bounds == "at most", 0, -np.inf)
        return np.clip(line[0] + line[1] * x - y, lowest, np.where(bounds == "at least", 0, np.inf))

    expected = optimize.least_squares(errors, [0, 0]).x[1]
    assert PowerLaw(own).exponent("size").value == pytest.approx(expected, abs=1e-4)


def test_the_interval_widens_with_reach_seeds_and_held_out_errors():
    def width(own, size=10**7):
        return (lr := PowerLaw(own).at({"size": size})).high / lr.low

    exact = [0.08, 0.04, 0.02, 0.01]
    assert width(points(exact), 10**9) > 1.5 * width(points(exact))
    assert width(points(exact, error=0.3)) > 1.5 * width(points(exact))
    assert width(points([0.08, 0.04, 0.02, 0.005])) > 1.5 * width(points(exact))


def test_the_seeds_spread_reaches_the_points(tmp_path):
    for seed, shift in enumerate((1, 2)):
        for lr in GRID:
            write_run(tmp_path, "none", lr, valley(10**5, lr / shift), seed, size=10**5)
    (setting,) = forecast_settings(load_study([tmp_path]), {"size": 10**7})
    for found in (setting.usable, setting.best):
        assert 0.5 < found.trend.points[0].error / (math.log(2) / 2) < 2.5


@pytest.mark.parametrize("count", [3, 5])
def test_the_interval_covers_a_noisy_law(count):
    assert forecasts.synthetic_coverage(count, 0.2, 0.1, 0.0, draws=100) > 0.9


def joint_lr(size, tokens, batch):
    return 0.01 * (size / 1e6) ** -0.6 * (tokens / 1e9) ** 0.2 * (batch / 64) ** 0.3


def bowl(lr, best):
    return 3 + 0.2 * (math.log(lr / best) / math.log(3)) ** 2


CUBE = list(
    itertools.product((10**6, 4 * 10**6, 16 * 10**6), (10**9, 4 * 10**9, 16 * 10**9), (16, 64, 256))
)


def write_places(folder, places, law=joint_lr, header="size,tokens,batch"):
    rows = [f"{n},{d},{b},{lr},{bowl(lr, law(n, d, b))},20" for n, d, b in places for lr in GRID]
    (folder / "joint.csv").write_text("\n".join([f"{header},lr,final_loss,init_loss", *rows]))
    return folder / "joint.csv"


def test_size_tokens_and_batch_are_fitted_together(tmp_path, capsys):
    path = write_places(tmp_path, CUBE, header="size,D,bs")
    question = ["--tokens", "80b", "--batch", "128", "--tokens-column", "D", "--batch-column", "bs"]
    (found,) = ask(capsys, path, *question)
    assert found["best_lr"] == pytest.approx(joint_lr(1e8, 8e10, 128), rel=1e-3)
    assert found["max_usable_lr"] == pytest.approx(3 * found["best_lr"], rel=0.1)
    assert found["best_lr"] < found["tight_max_usable_lr"] < found["max_usable_lr"]
    expected = {"size": -0.6, "tokens": 0.2, "batch": 0.3}
    assert found["best_exponents"] == pytest.approx(expected, abs=1e-3)
    assert found["reach"] == {"size": 6.25, "tokens": 5, "batch": 1}
    figure = ["--figure", str(tmp_path / "fit.svg")]
    assert cli.run(["forecast", str(path), "--size", "100m", *question, *figure]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 15
    assert "lies 6.25 times beyond the swept size (1.0M to 16M), and 5 times beyond the" in text
    assert "swept tokens (1B to 16B)." in text


def test_the_plane_is_numpys_and_its_interval_covers():
    generator, covered = np.random.default_rng(0), 0
    design, target = np.log([(math.e, *at) for at in CUBE]), (10**8, 10**11, 512)
    for _ in range(40):
        lrs = [joint_lr(*at) * generator.lognormal(0, 0.3) for at in (*CUBE, target)]
        own = [
            Point(dict(zip(AXES, at, strict=True)), lr) for at, lr in zip(CUBE, lrs, strict=False)
        ]
        found = Trend(own).law.at(dict(zip(AXES, target, strict=True)))
        expected = np.log((math.e, *target)) @ np.linalg.lstsq(design, np.log(lrs[:-1]))[0]
        assert math.log(found.value) == pytest.approx(expected)
        covered += found.low < lrs[-1] < found.high
    assert covered >= 36


def test_a_sweep_and_its_report_give_their_tokens_and_batch(tmp_path, capsys):
    for tokens, batch in ((2**20, 16), (2**22, 16), (2**24, 16), (2**20, 64), (2**20, 256)):
        budget = {
            "train.steps": tokens // batch // 64,
            "train.batch_size": batch,
            "train.seq_len": 64,
        }
        for lr in GRID[1::2]:
            loss = bowl(lr, joint_lr(10**6, tokens, batch))
            write_run(tmp_path / "sweep", "a", lr, 3 + (loss - 3) / 4, size=10**8, **budget)
    question = ["--tokens", "50m", "--batch", "32"]
    (found,) = ask(capsys, tmp_path / "sweep", *question)
    assert found["best_lr"] == pytest.approx(joint_lr(10**6, 5e7, 32), rel=1e-3)
    assert found["labels"] == {"norm": "a"}
    write_csv(tmp_path / "runs.csv", run_rows(load_study([tmp_path / "sweep"])))
    assert ask(capsys, tmp_path / "runs.csv", *question) == [found]


@pytest.mark.parametrize(
    ("places", "question", "reason"),
    [
        (CUBE[::9], ["--tokens", "100b"], "tokens did not vary: every run has 1B"),
        (CUBE[::9], ["--batch", "512"], "batch did not vary"),
        (CUBE[::9], ["--tokens", "1b", "--tokens-column", ""], "do not give their tokens"),
        (CUBE, ["--tokens", "1b", "--batch", "2m"], "one must count sequences"),
        (CUBE[::12], [], "pass --tokens"),
        (CUBE[::12], ["--tokens", "16b"], "vary together"),
    ],
)
def test_what_the_runs_cannot_tell_gets_no_number(tmp_path, capsys, places, question, reason):
    for found in ask(capsys, write_places(tmp_path, places), *question, code=2):
        assert reason in found["refusal"]
        assert (found["best_lr"], found["max_usable_lr"], found["safe_lr"]) == (None,) * 3


def test_tokens_in_proportion_to_size_answer_for_that_proportion(tmp_path, capsys):
    (found,) = ask(capsys, write_places(tmp_path, CUBE[::12]), "--tokens", "100b", "--batch", "16")
    assert found["best_lr"] == pytest.approx(joint_lr(1e8, 1e11, 16), rel=1e-3)
    assert (found["best_exponent"], found["transfers"]) == (None, None)


def test_an_axis_that_is_not_asked_about_is_never_averaged(tmp_path, capsys):
    path = write_places(tmp_path, CUBE)
    found = ask(capsys, path, "--tokens", "4b")
    expected = {batch: joint_lr(1e8, 4e9, batch) for batch in (16, 64, 256)}
    assert {f["batch"]: f["best_lr"] for f in found} == pytest.approx(expected, rel=1e-3)
    assert cli.run(["forecast", str(path), "--size", "100m"]) == 2
    assert "pass --tokens. The runs differ in batch too (16 to 256)" in capsys.readouterr().err
    assert len(ask(capsys, path, "--by", "tokens", "--by", "batch")) == 9


@pytest.mark.parametrize("size", ["30m", "100m", "1b"])
def test_the_best_lr_is_never_above_the_edge(tmp_path, capsys, size):
    def closing_in(size, lr):
        """The valley stays, and a cliff comes nearer."""
        return math.nan if lr > 5e4 / size else bowl(lr, 2e-3) / 10

    path = write_table(tmp_path, {"a": closing_in}, (10**6, 3 * 10**6, 10**7))
    (found,) = ask(capsys, path, "--size", size)
    assert found["max_usable_lr"] < 2e-3
    assert found["best_lr"] == found["max_usable_lr"]
    assert found["best_low"] <= found["low"] and found["best_high"] <= found["high"]


@pytest.mark.parametrize(
    ("own", "verdict"),
    [
        (points([0.01, 0.0105, 0.0098]), True),
        (points([0.01, 0.005, 0.0025]), False),
        (points([0.01, 0.02, 0.009]), None),
        (points([0.01, 0.01, 0.01], error=0.4), None),
        (points([0.01, 0.01, 0.01], bound="at most"), None),
        ([*points([0.01, 0.01]), Point({"size": 10**7}, 0.02, "at most")], None),
        ([Point({"size": size}, 0.01) for size in (100, 120, 140)], None),
    ],
)
def test_only_a_narrow_interval_about_zero_is_a_transfer(own, verdict):
    assert Trend(own).transfers("size") is verdict


def test_an_lr_that_moves_both_ways_does_not_transfer():
    own = [
        Point({"tokens": 2**step, "batch": batch}, 0.01 * 2 ** (slope * (step - 5)))
        for step in range(11)
        for batch, slope in ((16, -0.3), (64, 0), (256, 0.3))
    ]
    assert Trend(own).exponent("tokens").error < 0.2
    assert Trend(own).transfers("tokens") is None


def test_regret_is_the_loss_that_a_forecast_gives_up(tmp_path):
    (curve,) = load_study(
        [write_table(tmp_path, {"a": lambda _, lr: bowl(lr, GRID[4])}, [10])]
    ).curves
    assert public_sweeps.regret(curve, GRID[6]) == pytest.approx(bowl(4, 1) - 3)
    assert public_sweeps.regret(curve, GRID[0] / 2) is None


def test_a_grid_value_beside_a_blow_up_is_no_evidence_of_transfer(tmp_path):
    rows = [
        f"{size},{lr},{loss}"
        for size in (1000, 4000, 16000)
        for lr, loss in ((1e-4, 3), (1e-3, 2), (1e-2, "nan"))
    ]
    (tmp_path / "a.csv").write_text("\n".join(["size,lr,final_loss", *rows]))
    assert Trend.of_best(load_study([tmp_path / "a.csv"]).curves).transfers("size") is None


def test_a_tables_budgets_outlast_its_report(tmp_path, capsys):
    path, question = write_places(tmp_path, CUBE[::2]), ["--tokens", "80b", "--batch", "128"]
    write_csv(tmp_path / "runs.csv", run_rows(load_study([path])))
    (first,), (again,) = (ask(capsys, each, *question) for each in (path, tmp_path / "runs.csv"))
    assert again["best_lr"] == pytest.approx(first["best_lr"])


def test_a_budget_can_be_added_to_an_older_report(tmp_path, capsys):
    rows = run_rows(load_study([write_table(tmp_path, {"a": valley})]))
    older = [{k: v for k, v in row.items() if not k.startswith("run_")} for row in rows]
    write_csv(path := tmp_path / "older.csv", [row | {"tokens": "2M"} for row in older])
    assert {f["tokens"] for f in ask(capsys, path, "--size", "19m")} == {2e6}


@pytest.mark.slow
def test_the_report_says_whether_the_lr_transfers(tmp_path, capsys):
    path = write_table(tmp_path, {"mup": lambda size, lr: valley(10**5, lr), "plain": valley})
    assert cli.run(["report", str(path), "--out", str(tmp_path / "out")]) == 0
    records = json.loads((tmp_path / "out/summary.json").read_text())["transfer"]
    assert [(r["name"], r["transfers"]) for r in records] == [("mup", True), ("plain", False)]
    assert records[1]["exponent"] == pytest.approx(-0.5, abs=1e-3)
    for text in (capsys.readouterr().out, (tmp_path / "out/index.html").read_text("utf-8")):
        assert "mup: The best LR transfers across size" in text
    assert "lr_transfer.pdf" in (tmp_path / "out/.report.json").read_text()


def write_probed(root, noise):
    """The logit is size x lr^2 times the noise, and is named as the cause of the failures."""
    for size, factor in zip((10**4, 3 * 10**4, 10**5, 3 * 10**5), noise, strict=True):
        for lr in (1e-4, 1e-3, 1e-2, 1e-1, 1):
            loss = 2 + 0.2 * max(0, math.log10(size * lr**2) + 1) / 3
            folder = write_run(root, "none", lr, loss, size=size, **{"train.steps": 20})
            probe = {"step": 2, "max_logit": [[factor * size * lr**2]], "entropy": [[1]]}
            folder.append(PROBES, [probe])
    return load_study([root])


def test_the_logit_fit_is_shown_only_where_attention_is_the_cause(tmp_path):
    study = write_probed(tmp_path, [1, 1, 1, 1])
    for cause, is_shown in (("attention_logit_growth", True), ("unknown", False)):
        for run in study.runs:
            run.cause = cause
        found = forecast_settings(study, {"size": 4 * 10**6})
        assert "logit" not in printed(found, study)
        text = printed(found, study, logit_fit=True)
        assert "Largest usable LR: 0.005 " in text
        assert "same token budget" in text
        assert ("Largest safe LR: 0.005 " in text) == is_shown


def test_the_logit_fit_refuses_an_interval_that_says_nothing(tmp_path):
    with pytest.raises(UserError, match="could be anything"):
        forecast(write_probed(tmp_path, [1, 3, 0.3, 1]).curves, 10**9)


def test_the_figure_shows_the_forecast(tmp_path, capsys):
    path = write_table(tmp_path, {"$\\frac{": valley, "never": lambda size, lr: 3 - lr})
    found = ask(capsys, path, "--figure", str(tmp_path / "new" / "fit.png"))
    assert (tmp_path / "new" / "fit.png").read_bytes().startswith(b"\x89PNG")
    drawn, refused = fit_figure(forecast_settings(load_study([path]), {"size": 10**8})).axes
    ends = [line.get_xydata().tolist() for line in drawn.lines if line.get_marker() == "D"]
    assert ends == [[[1e8, found[0][key]]] for key in ("max_usable_lr", "best_lr")]
    assert {line.get_marker() for line in refused.lines} == {"^"}


def test_the_manuals_errors_follow_from_the_published_runs():
    page = "".join(p.read_text("utf-8") for p in ROOT.glob("results/*/*.md"))
    assert all(
        block in page for block in (forecasts.measured_blocks() | transfer.blocks()).values()
    )
    for trial in forecasts.new_settings():
        assert trial.forecast.reach["size"] >= 10


def test_a_batch_beyond_the_sweep_follows_only_a_straight_law(tmp_path, capsys):
    def saturating(size, tokens, batch):
        return joint_lr(size, tokens, 64) * (0.2 if batch < 64 else 1)

    question = "--tokens", "1b", "--batch", "1024"
    (straight,) = ask(capsys, write_places(tmp_path, CUBE), *question)
    assert straight["best_lr"] == pytest.approx(joint_lr(1e8, 1e9, 1024), rel=1e-3)
    assert straight["best_low"] < joint_lr(1e8, 1e9, 256)
    (bent,) = ask(capsys, path := write_places(tmp_path, CUBE, saturating), *question)
    assert bent["best_lr"] == ask(capsys, path, *question, "--batch", "256")[0]["best_lr"]
