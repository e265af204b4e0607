import json
import math

import numpy as np
import pytest
from helpers import ROOT, write_run
from scipy import optimize, stats

from repro.cli import main as cli
from repro.curves.study import load_study
from repro.errors import UserError
from repro.forecast.early_logit import forecast
from repro.forecast.figure import fit_figure
from repro.forecast.power_law import Point, PowerLaw
from repro.forecast.tables import printed
from repro.forecast.trends import forecast_settings, trend
from repro.store.run_folder import PROBES
from studies import forecasts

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
    return [Point(10**4 * 4**index, lr, **more) for index, lr in enumerate(lrs)]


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
    assert "no trend" in found["flat"]["refusal"]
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


def test_an_interval_as_wide_as_the_grid_is_refused():
    falling = points([0.1, 0.05, 0.025])
    assert trend(falling, 10**6, [1e-4, 1]).lr.value == pytest.approx(0.01)
    assert "whole LR grid" in trend(falling, 10**17, [1e-4, 1]).refusal


def test_a_size_that_always_diverged_pulls_the_line_down(tmp_path, capsys):
    laws = {"a": lambda size, lr: math.nan if size == 10**7 else valley(size, lr)}
    path = write_table(tmp_path, laws, (*SIZES, 10**7))
    (setting,) = forecast_settings(load_study([path]), 10**8)
    assert setting.usable.points[-1] == Point(10**7, GRID[0], "at most")
    assert setting.usable.law.exponent < -0.8


def test_the_line_and_its_held_out_errors_are_scipys():
    own = points([0.11, 0.05, 0.03, 0.012])
    x, y = np.log([[p.size, p.lr] for p in own]).T
    whole, first = stats.linregress(x, y), stats.linregress(x[:3], y[:3])
    law = PowerLaw(own)
    assert math.log(law.at(1e8).value) == pytest.approx(whole.intercept + whole.slope * np.log(1e8))
    assert list(law.held_out) == own[2:]
    error = first.intercept + first.slope * x[3] - y[3]
    assert math.log(law.held_out[own[3]]) == pytest.approx(error)


@pytest.mark.parametrize("seed", range(20))
def test_a_bound_counts_only_where_the_line_would_break_it(seed):
    generator = np.random.default_rng(seed)
    x = np.log(4.0) * np.arange(6)
    y = -2 - 0.5 * x + generator.normal(0, 0.5, 6)
    bounds = generator.permutation(["", "", "", "at least", "at least", "at most"])
    own = [Point(4**i, math.exp(y[i]), str(bounds[i])) for i in range(6)]

    def errors(line):
        lowest = np.where(bounds == "at most", 0, -np.inf)
        return np.clip(line[0] + line[1] * x - y, lowest, np.where(bounds == "at least", 0, np.inf))

    expected = optimize.least_squares(errors, [0, 0]).x[1]
    assert PowerLaw(own).exponent == pytest.approx(expected, abs=1e-4)


def test_the_interval_widens_with_reach_seeds_and_held_out_errors():
    def width(own, size=10**7):
        return (lr := PowerLaw(own).at(size)).high / lr.low

    exact = [0.08, 0.04, 0.02, 0.01]
    assert width(points(exact), 10**9) > 1.5 * width(points(exact))
    assert width(points(exact, seed_error=0.3)) > 1.5 * width(points(exact))
    assert width(points([0.08, 0.04, 0.02, 0.005])) > 1.5 * width(points(exact))


def test_the_seeds_spread_reaches_the_points(tmp_path):
    for seed, shift in enumerate((1, 2)):
        for lr in GRID:
            write_run(tmp_path, "none", lr, valley(10**5, lr / shift), seed, size=10**5)
    (setting,) = forecast_settings(load_study([tmp_path]), 10**7)
    for found in (setting.usable, setting.best):
        assert found.points[0].seed_error == pytest.approx(math.log(2) / 2, rel=1e-3)


@pytest.mark.parametrize("count", [3, 5])
def test_the_interval_covers_a_noisy_law(count):
    answered, covered = forecasts.synthetic_coverage(count, 0.2, 0.1, 0.0, draws=100)
    assert answered > 70
    assert covered > 0.9 * answered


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
        text = printed(forecast_settings(study, 4 * 10**6), study)
        assert "Largest usable LR: 0.005 " in text
        assert "same token budget" in text
        assert ("Largest safe LR: 0.005 " in text) == is_shown


def test_the_logit_fit_refuses_an_interval_that_says_nothing(tmp_path):
    with pytest.raises(UserError, match="could be anything"):
        forecast(write_probed(tmp_path, [1, 3, 0.3, 1]).curves, 10**9, 0.2)


def test_the_figure_shows_the_forecast(tmp_path, capsys):
    path = write_table(tmp_path, {"$\\frac{": valley, "never": lambda size, lr: 3 - lr})
    found = ask(capsys, path, "--figure", str(tmp_path / "new" / "fit.png"))
    assert (tmp_path / "new" / "fit.png").read_bytes().startswith(b"\x89PNG")
    drawn, refused = fit_figure(forecast_settings(load_study([path]), 10**8)).axes
    ends = [line.get_xydata().tolist() for line in drawn.lines if line.get_marker() == "D"]
    assert ends == [[[1e8, found[0][key]]] for key in ("max_usable_lr", "best_lr")]
    assert {line.get_marker() for line in refused.lines} == {"^"}


def test_the_manuals_errors_follow_from_the_published_runs():
    page = "".join((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/forecast.md"))
    assert all(block in page for block in forecasts.measured_blocks().values())
    for trial in forecasts.new_settings():
        assert trial.forecast.size >= 10 * max(curve.size for curve in trial.forecast.curves)
