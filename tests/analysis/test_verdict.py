import math
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, results, write_run

from repro.analysis.degraded import with_degraded
from repro.analysis.runs import make_result, read_folder
from repro.analysis.verdict import LossMonitor, decide
from repro.curves.study import make_study
from repro.errors import UserError
from repro.store.outcome import SPIKED, CauseName, Verdict
from repro.store.records import Facts
from repro.store.run_folder import METRICS, PROBES, RunFolder
from repro.sweep.conclusion import settle_verdicts
from studies.peers import olmo_alarms, zclip_alarms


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


STEPS = np.arange(600)


def names_over_seeds(curve, noise, seeds=20, **known):
    noisy = np.random.default_rng(1).normal(curve, noise, (seeds, len(curve)))
    return Counter(decide(enumerate(row, 1), **known).name for row in noisy.tolist())


@pytest.mark.parametrize(
    ("curve", "noise", "name"),
    [
        (np.full(200, 2.0), 0.45, "stable"),
        (HEALTHY + 1.3 + 1.6 * (STEPS == 400), 0.1, "stable"),
        (3 + 7.8 / (1 + np.exp((STEPS - 300) / 20)), 0.05, "stable"),
        (HEALTHY + (abs(STEPS - 300) < 3), 0.1, "spiked"),
        (HEALTHY / 10 + 0.5 * (abs(STEPS - 300) < 10), 0.03, "spiked"),
        (HEALTHY + 5 + 15 * (STEPS == 3), 0.05, "spiked"),
        (HEALTHY + 0.5 + 0.65 * (STEPS > 350), 0.27, "diverged"),
        (HEALTHY + STEPS / 750, 0.1, "diverged"),
        (np.full(600, 10.8), 0.05, "degraded"),
        (np.full(600, 4.17), 0.005, "degraded"),
        (10.8 + STEPS / 1200, 0.05, "diverged"),
    ],
    ids=[
        "flat and noisy", "hard batch", "plateau first", "spike", "spike under 1 nat",
        "first steps", "shift within the noise", "slow rise", "never learns",
        "never learns few tokens", "drifts up",
    ],
)  # fmt: skip
def test_each_shape_gets_its_verdict_under_any_noise(curve, noise, name):
    assert names_over_seeds(curve, noise) == {name: 20}


@pytest.mark.parametrize(("unigram_loss", "name"), [(1.5, "degraded"), (3.0, "stable")])
def test_a_flat_run_never_learned_unless_it_came_trained(unigram_loss, name):
    known = {"init_loss": 2.0, "final_loss": 2.0, "unigram_loss": unigram_loss}
    assert names_over_seeds(np.full(200, 2.0), 0.1, **known) == {name: 20}


@pytest.mark.parametrize(
    ("losses", "name", "step"),
    [
        ([3, 2, 1.5, 1.3, 1.2, 1.22, 1.15, 1.1, 1.12, 1.05], "stable", None),
        ([3, 2, 1.5, 1.3, 1.2, 1.15, 1.1, 1.08, 1.05, 2.2, 1.2, 1.1, 1.0], "spiked", 5000),
        ([3, 2, 1.5, 1.3, 1.2, 1.15, 1.1, 3, 4, 5], "diverged", 4000),
        ([2, 1.5, 7, 7], "diverged", 1500),
        ([1.5, 12, 15, 9, 8, *[7] * 30], "diverged", 1000),
        ([0, 3.1, 3, 2.9, 2.8], "stable", None),
    ],
)
def test_sparse_logs(losses, name, step):
    verdict = decide((500 * i, loss) for i, loss in enumerate(losses, 1))
    assert (verdict.name, verdict.step) == (name, step)


@pytest.mark.parametrize(("bigram", "name"), [(1.9, "diverged"), (2.4, "spiked")])
def test_a_return_to_what_a_bigram_model_beats_is_no_recovery(bigram, name):
    points = list(enumerate((HEALTHY + 2 * (abs(STEPS - 300) < 10)).tolist()))
    assert decide(points, final_loss=2.0, unigram_loss=3.3, bigram_loss=bigram).name == name
    # A memorised corpus has a bad validation loss, which says nothing of the spike.
    assert decide(points, final_loss=9.0, unigram_loss=3.3, bigram_loss=2.4).name == "spiked"


@pytest.mark.parametrize("seed", range(5))
def test_a_small_turn_upward_is_a_divergence_only_above_the_bigram_loss(seed):
    def verdict(knots, bigram):
        curve = np.interp(np.arange(2000), [0, 40, 120, 220, 600, 2000], knots)
        noisy = curve + 0.08 * np.random.default_rng(seed).standard_normal(len(curve))
        return decide(enumerate(noisy.tolist(), 1), final_loss=knots[-1], bigram_loss=bigram)

    turning = [5.5, 2.6, 2.55, 2.72, 2.72, 2.6]
    assert verdict(turning, 2.45).name == "diverged"
    assert "turned up" in verdict(turning, 2.45).reason
    assert 50 <= verdict(turning, 2.45).step <= 200
    assert verdict(turning, 2.7).name == "stable"
    for undertrained in ([5.5, 2.8, 2.8, 2.8, 2.8, 2.8], [5.5, 5, 4.5, 4, 3.2, 2.9]):
        assert verdict(undertrained, 2.45).name == "stable"


@pytest.mark.parametrize(
    ("masked", "final_loss", "name", "step"),
    [
        ([40], None, "stable", None),
        ([0, 1, 599], 2.0, "stable", None),
        ([40, 599], None, "diverged", 599),
        (range(500, 600), 2.0, "diverged", 500),
        (range(100, 600, 2), 2.0, "diverged", 100),
    ],
)
def test_a_masked_batch_is_a_note_and_broken_weights_are_not(masked, final_loss, name, step):
    curve = HEALTHY.copy()
    curve[list(masked)] = math.nan
    verdict = decide(enumerate(curve.tolist()), final_loss=final_loss)
    assert (verdict.name, verdict.step, len(verdict.notes)) == (name, step, name == "stable")


def test_a_row_of_a_table_is_judged_by_its_two_losses():
    names = [decide(init_loss=10, final_loss=x).name for x in (3, 9.99, 10.01, math.nan)]
    assert names == ["stable", "degraded", "diverged", "diverged"]


@pytest.mark.parametrize(("length", "gives_up"), [(55, False), (200, True)])
def test_the_monitor_sees_a_jump_within_steps_and_gives_up_only_on_a_long_one(length, gives_up):
    curve = HEALTHY + 1.0 * ((STEPS >= 300) & (300 + length > STEPS))
    monitor = LossMonitor(6.0)
    hopeless = [monitor.feed([point]).is_hopeless(600) for point in enumerate(curve.tolist())]
    (jump,) = monitor.jumps
    assert (jump.start, any(hopeless)) == (300, gives_up)
    assert 300 <= jump.seen <= 302


def finished_run(root, lr, final_loss, logit=5.0):
    folder = write_run(root, "none", lr, final_loss)
    facts = Facts(head_dim=16, seq_len=32)
    folder.write_header(replace(folder.header(), facts=facts))
    for step, value in (0, 1.0), (10, logit), (20, 2 * logit):
        heads = {"max_logit": value, "max_logit_capped": value, "saturated": 0.9, "entropy": 0.1}
        folder.append(PROBES, [{"step": step, **{key: [[x]] for key, x in heads.items()}}])
    folder.write_result(make_result(folder.logs(), "finished", final_loss))
    return folder


def test_the_end_of_a_sweep_gives_result_json_the_reports_verdict(tmp_path):
    def settle():
        changed = settle_verdicts(make_study(*read_folder(tmp_path)))
        return changed, [(r["verdict"], r["cause"]) for r in results(tmp_path).values()]

    high = finished_run(tmp_path, 0.3, 4.2, logit=1e6)
    assert settle() == ([], [("stable", "attention_logit_growth")])
    low = finished_run(tmp_path, 0.01, 3.9)
    assert settle() == ([high], [("degraded", "attention_logit_growth"), ("stable", "")])
    assert settle()[0] == []
    low.write_result(replace(low.result(), final_loss=4.1))
    assert settle() == ([high], [("stable", "attention_logit_growth"), ("stable", "")])


def test_judging_a_curve_reads_each_log_once_and_changes_no_run(tmp_path, monkeypatch):
    finished_run(tmp_path, 0.3, 4.2)
    finished_run(tmp_path, 0.01, 3.9)
    reads, read = Counter(), RunFolder.read
    monkeypatch.setattr(RunFolder, "read", lambda *args: reads.update([args]) or read(*args))
    runs, _ = read_folder(tmp_path)
    assert [run.verdict.name for run in with_degraded([runs], 0.2)[0]] == ["degraded", "stable"]
    assert [run.verdict.name for run in runs] == ["stable", "stable"]
    assert list(reads.values()) == [1] * 4


@pytest.mark.parametrize("has_count", [True, False])
@pytest.mark.parametrize("kept_bytes", [None, 0, -7])
def test_lost_probes_give_the_stored_cause_and_a_note(tmp_path, kept_bytes, has_count):
    folder = finished_run(tmp_path, 0.3, 4.2, logit=1e6)
    finished_run(tmp_path, 0.01, 3.9)
    if not has_count:
        folder.write_result(replace(folder.result(), probes_done=None))
    log = folder.path / PROBES
    log.unlink() if kept_bytes is None else log.write_bytes(log.read_bytes()[:kept_bytes])
    runs, (note,) = read_folder(tmp_path)
    run = with_degraded([runs], 0.2)[0][0]
    assert (run.verdict.name, run.cause) == ("degraded", "attention_logit_growth")
    assert run.max_attn_logit == 2e6
    assert "0000 has lost part of its attention.jsonl" in note


def test_a_run_without_its_header_is_named(tmp_path):
    finished_run(tmp_path, 0.01, 3.9)
    (finished_run(tmp_path, 0.3, 4.2).path / "run.json").unlink()
    (_,), (note,) = read_folder(tmp_path)
    assert note.startswith("0001 is left out")


def test_a_command_finishes_after_its_reader_has_gone(tmp_path):
    work = "print('x' * 10**5); print('y', file=sys.stderr); open('done', 'w').close()"
    code = f"import sys, repro.cli.main as c; c.run = lambda _: exec({work!r}) or 0; c.main()"
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-c", code], stdout=pipe, stderr=pipe, cwd=tmp_path, env=env
        )
    assert done.returncode == 0
    assert (tmp_path / "done").exists()


def test_the_peers_rules_fire_just_past_their_thresholds():
    # Mean 2. The deviation is 1 for ZClip, and sqrt(128 / 127) = 1.004 for OLMo-core.
    calm = [1.0, 3.0] * 64
    assert (olmo_alarms([*calm, 8.02]), olmo_alarms([*calm, 8.03])) == ([], [128])
    assert olmo_alarms([*calm, 2], [*calm, 8.03]) == [128]
    assert olmo_alarms([*calm, -50]) == olmo_alarms([*calm[:62], 50]) == []
    assert (zclip_alarms([*calm, 4.49], warmup=128), zclip_alarms([*calm, 4.51], warmup=128)) == (
        [],
        [128],
    )
    # Clipped norms enter its averages, so a spike does not hide the next.
    assert zclip_alarms([*calm, 1e3, 6]) == [128, 129]


def test_a_finished_run_with_a_torn_log_keeps_its_stored_verdict(tmp_path):
    folder = write_run(tmp_path, "a", 1, 2.0)
    stored = {"verdict": Verdict(SPIKED, 5, ""), "cause": CauseName.UNKNOWN}
    folder.write_result(replace(folder.result(), **stored, max_attn_logit=1, min_attn_entropy=1))
    log = folder.path / METRICS
    log.write_bytes(log.read_bytes()[:-7])
    (run,), (note,) = read_folder(tmp_path)
    assert (run.verdict.name, run.final_loss) == ("spiked", 2.0)
    assert "lost part of its log" in note


def test_a_newer_format_is_refused_rather_than_misread(tmp_path):
    (write_run(tmp_path, "a", 1, 2.0).path / "result.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer repro"):
        read_folder(tmp_path)
