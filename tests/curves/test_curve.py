import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from helpers import write_run
from hypothesis import given
from hypothesis import strategies as st

from repro.analysis.runs import read_folder
from repro.curves.curve import (
    Estimate,
    lr_sensitivity,
    sensitivity_sides,
)
from repro.curves.study import make_study
from repro.curves.valley import Valley
from repro.errors import UserError
from repro.forecast.early_logit import forecast
from repro.report.tables import panel_table, summary
from repro.store.run_folder import METRICS, PROBES

GRID = [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
# The 16M model of arXiv 2601.02031.
PUBLISHED = [3.961, 3.881, 3.850, 3.841, 3.857, 4.269, 5.065]
PUBLISHED_WITH_Z_LOSS = [3.961, 3.878, 3.848, 3.836, 3.841, 3.854, 3.955]


def study_of(folder):
    return make_study(*read_folder(folder))


def write_curve(folder, norm, losses, **options):
    return [
        write_run(folder, norm, lr, loss, **options) for lr, loss in zip(GRID, losses, strict=False)
    ]


def test_sensitivity_equals_the_published_table(tmp_path):
    write_curve(tmp_path, "a", PUBLISHED)
    write_curve(tmp_path, "b", PUBLISHED_WITH_Z_LOSS)
    a, b = summary(study_of(tmp_path))["curves"]
    assert [a["sensitivity"], b["sensitivity"]] == pytest.approx([0.262, 0.046], abs=5e-4)
    assert (a["best_lr"], a["best_loss"]) == (1e-2, 3.841)
    assert a["max_usable_lr"] == pytest.approx(
        0.03 * (0.1 / 0.03) ** ((4.041 - 3.857) / (4.269 - 3.857))
    )
    assert (b["max_usable_lr"], b["max_usable_lr_at_least"]) == (0.3, True)


def test_the_two_sides_split_each_seed_at_its_own_best_lr(tmp_path):
    write_curve(tmp_path, "a", [4.0, 2.0, 2.5, 3.0], seed=0)
    write_curve(tmp_path, "a", [4.5, 3.0, 2.0, 2.5], seed=1)
    write_curve(tmp_path, "b", [2.5, 2.0, 2.5, math.nan])
    study = study_of(tmp_path)
    a, b = summary(study)["curves"]
    assert (a["sensitivity_low"], a["sensitivity_high"]) == ((2 + 3.5) / 8, (1.5 + 0.5) / 8)
    assert (b["sensitivity_low"], b["sensitivity_high"]) == (0.5 / 4, 4.5 / 4)
    assert panel_table(study.panels[0])[2][1:4] == ["1.250", "0.125", "1.125"]
    (warning,) = study.notes
    assert "low side dominates the sensitivity of a (73%)" in warning


def test_non_finite_and_worse_than_initial_runs_count_at_the_initial_loss(tmp_path):
    write_curve(tmp_path, "a", [3.0, 2.0, 9.0, math.nan])
    assert study_of(tmp_path).curves[0].sensitivity.mean == (1 + 0 + 4 + 4) / 4


@pytest.mark.parametrize("status", ["failed", "interrupted", "unfinished"])
def test_a_crashed_run_is_not_a_diverged_one(tmp_path, status):
    write_curve(tmp_path, "a", [3.0, 2.0])
    write_run(tmp_path, "a", 3e-3, None, status=status)
    study = study_of(tmp_path)
    (curve,) = summary(study)["curves"]
    assert (curve["sensitivity"], curve["max_usable_lr"], curve["complete"]) == (None, None, False)
    assert study.runs[-1].verdict is None
    assert "incomplete" in study.notes[0]

    write_curve(tmp_path, "a", [4.0, 2.0, 3.0], seed=1)
    (curve,) = summary(study_of(tmp_path))["curves"]
    assert (curve["sensitivity"], curve["seeds"], curve["complete"]) == (1.0, [1], False)


def test_the_same_loss_is_stable_when_undertrained_and_degraded_when_collapsed(tmp_path):
    write_curve(tmp_path, "none", [2.47, 2.14, 1.95, 1.92, 2.15, 2.47, 2.81])
    study = study_of(tmp_path)
    assert [run.verdict.name for run in study.runs] == ["stable"] * 4 + ["degraded"] * 3
    assert [run.cause for run in study.runs] == [""] * 4 + ["unknown"] * 3
    assert study.notes == []


def test_a_degraded_run_gets_the_step_at_which_it_fell_behind(tmp_path):
    for folder, gain in zip(write_curve(tmp_path, "a", [2.0, 2.4]), (0.4, 0.0), strict=True):
        folder.append(
            METRICS, [{"step": s, "loss": 3 - gain * (s > 100) - s / 400} for s in range(21, 201)]
        )
        folder.write_result(replace(folder.result(), steps_done=200))
    # The 25-step mean passes 0.2 once 13 of its steps are 0.4 behind.
    verdict = study_of(tmp_path).runs[1].verdict
    assert (verdict.name, verdict.step) == ("degraded", 113)


def test_an_optimum_on_the_edge_is_flagged(tmp_path):
    write_curve(tmp_path, "a", [3.0, 2.5, 2.0])
    assert "edge of the grid" in study_of(tmp_path).notes[0]


def test_different_configs_and_corpora_never_share_a_curve(tmp_path):
    for settings in (
        {"corpus": "a", "optim.eps": 1},
        {"corpus": "a", "optim.eps": 2},
        {"corpus": "b", "optim.eps": 1},
    ):
        write_curve(tmp_path, "x", [3.0, 2.0], **settings)
    names = [[curve.name for curve in panel.curves] for panel in study_of(tmp_path).panels]
    assert names == [["x, optim.eps=1", "x, optim.eps=2"], ["x"]]


def test_paired_differences_match_scipy(tmp_path):
    losses = 2 + np.random.default_rng(0).random((2, 4, 3))
    for norm, by_seed in zip(["none", "b"], losses, strict=True):
        for seed, curve in enumerate(by_seed):
            write_curve(tmp_path, norm, curve.tolist(), seed=seed)
    plain, other = losses.mean(2) - losses.min(2)
    (difference,) = study_of(tmp_path).panels[0].differences
    assert difference.sensitivity.interval == pytest.approx(
        scipy.stats.ttest_rel(other, plain).confidence_interval()
    )
    assert Estimate.of([1.0]).interval is None


@given(st.lists(st.floats(1, 9), min_size=7, max_size=7), st.floats(0.01, 2))
def test_measures_obey_their_definitions(losses, margin):
    assert lr_sensitivity([loss + 1 for loss in losses]) == pytest.approx(
        np.mean(losses) - min(losses), abs=1e-9
    )
    assert sum(sensitivity_sides(losses)) == pytest.approx(lr_sensitivity(losses))
    logs, sound = np.log(GRID), np.zeros(7, bool)
    valley, curves = Valley(logs, np.array(losses), ~sound, sound, margin), np.array([losses])
    (edge,), (is_open,) = valley.edges(curves)
    assert logs[np.argmin(losses)] <= edge <= valley.highest_edges(curves)[0] + 1e-9
    height = np.interp(edge, logs, losses) - min(losses)
    assert height <= margin + 1e-9 if is_open else height == pytest.approx(margin)


def test_the_forecast_recovers_a_known_law(tmp_path):
    """The logit is size x lr^2, and the loss rises by the margin where it reaches 100."""
    for size in (10_000, 30_000, 100_000, 300_000):
        for lr in (1e-4, *GRID):
            logit = size * lr**2
            loss = 2 + 0.2 * max(0, math.log10(logit) + 1) / 3
            folder = write_run(tmp_path, "none", lr, loss, size=size, **{"train.steps": 20})
            folder.append(PROBES, [{"step": 2, "max_logit": [[logit]], "entropy": [[1]]}])
    curves = study_of(tmp_path).curves
    result = forecast(curves, 4_000_000)
    assert result.safe_lr.value == pytest.approx(0.005, rel=1e-3)
    assert result.early_logit[0.1].value == pytest.approx(4e4, rel=1e-3)
    with pytest.raises(UserError, match="2 size"):
        forecast(curves[:2], 4_000_000)
