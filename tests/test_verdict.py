import math

import numpy as np
import pytest
from helpers import write_run

from repro.analysis.runs import read_folder
from repro.analysis.verdict import LossMonitor
from repro.errors import UserError
from repro.store.run_folder import METRICS


def verdict_of(curve, unigram=3.11, noise=0.1, seed=0):
    noisy = np.asarray(curve) + noise * np.random.default_rng(seed).standard_normal(len(curve))
    return LossMonitor(6.0).feed(enumerate(noisy.tolist(), 1)).verdict(float(curve[-1]), unigram)


HEALTHY = 2 + 4 * np.exp(-np.arange(600) / 40)


@pytest.mark.parametrize("unigram", [3.11, None])
def test_a_blow_up_that_ends_at_its_own_minimum_on_the_unigram_level_has_diverged(unigram):
    verdict = verdict_of(
        np.repeat([3.6, 3.4, 15.6, 10.1, 5.3, 7.9, 5.4, 3.7, 3.1, 3.0], 60), unigram
    )
    assert (verdict.name, verdict.step) == ("diverged", 121)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("noise", [0, 0.02, 0.15])
def test_noise_and_undertraining_are_stable(noise, seed):
    for curve in (HEALTHY, np.linspace(6, 5.5, 600)):
        assert verdict_of(curve, noise=noise, seed=seed).name == "stable"


@pytest.mark.parametrize(("steps", "name"), [(1, "spiked"), (30, "spiked"), (300, "diverged")])
def test_a_jump_is_a_spike_only_if_the_loss_returns(steps, name):
    curve = HEALTHY.copy()
    curve[300 : 300 + steps] += 3
    verdict = verdict_of(curve)
    assert (verdict.name, verdict.step) == (name, 301)


def test_a_violent_start_does_not_pass_for_noise():
    start = [6.0, 4.6, 5.8, 4.8, 6.9, 8.0, 7.4, 8.4, 7.6, 6.1, 4.6]
    assert verdict_of([*start, *HEALTHY[20:]], noise=0).name == "spiked"


def test_a_slow_climb_and_a_nan_have_diverged():
    assert verdict_of(HEALTHY + np.linspace(0, 1, 600) ** 4).name == "diverged"
    assert verdict_of([5, 4, math.nan, 3]).step == 3


def test_a_finished_run_with_a_torn_log_keeps_its_stored_verdict(tmp_path):
    folder = write_run(tmp_path, "a", 1, 2.0)
    stored = {
        "verdict": "spiked",
        "verdict_step": 19,
        "reason": "",
        "cause": "unknown",
        "evidence": [],
    }
    folder.write_result({**folder.result(), **stored, "max_attn_logit": 1, "min_attn_entropy": 1})
    log = folder.path / METRICS
    log.write_bytes(log.read_bytes()[:-7])
    (run,), (note,) = read_folder(tmp_path)
    assert (run.verdict.name, run.final_loss) == ("spiked", 2.0)
    assert "lost part of its log" in note


def test_a_newer_format_is_refused_rather_than_misread(tmp_path):
    (write_run(tmp_path, "a", 1, 2.0).path / "result.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer repro"):
        read_folder(tmp_path)
