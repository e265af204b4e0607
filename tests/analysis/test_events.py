import math
import random
from dataclasses import replace

import numpy as np
import pytest
from helpers import write_run
from test_causes import COLLAPSE, DRIFT, STABLE, probed, stepped, with_header

from repro.analysis.alerts import Alarm
from repro.analysis.diagnosis import diagnose, diagnose_log
from repro.analysis.next_step import next_step
from repro.analysis.runs import judge
from repro.analysis.symptoms import collapsed_heads, idle_experts
from repro.store.outcome import Outcome, Verdict
from repro.store.records import Header, Logs

DEGRADED = Verdict("degraded", None, "")
SWOLLEN = {"update_rms": 0.5, "max_grad_over_v": 50.0}


def with_jump(exam, swells_from=150, probes=lambda _: {}):
    """The loss leaps from 2 to 9 at step 150."""

    def row(step):
        own = {"loss": 9.0 if 150 <= step < 156 else 2.0}
        own |= SWOLLEN if swells_from <= step < 156 else {}
        return own | ({"exam": {"jump": 150, "level": 2.0, **exam}} if exam and step == 150 else {})

    logs = stepped(row, probes)
    logs.header.init_loss = 5.5
    return diagnose(logs, judge(logs, 2.0))


@pytest.mark.parametrize(
    ("exam", "cause"),
    [
        ({"earlier": 2.1, "batch": 7.0, "fp32": 7.0}, "bad_batch"),
        ({"earlier": 2.1, "batch": None, "fp32": None}, "optimizer_spike"),
        ({"earlier": 8.0, "batch": 8.5, "fp32": 2.2}, "numerics"),
        ({"earlier": 2.0, "batch": None, "fp32": 2.2}, "numerics"),
        ({"earlier": 8.0, "batch": 8.5, "fp32": 8.5}, "optimizer_spike"),
        ({"earlier": None, "batch": None}, "optimizer_spike"),
        ({"earlier": 2.0, "batch": 2.4, "fp32": 2.4}, "unknown"),
        (None, "unknown"),
    ],
)
def test_the_examination_decides_a_jump_that_came_with_an_unusual_update(exam, cause):
    assert with_jump(exam)[0] == cause


def test_an_examination_clears_the_signs_that_came_first():
    exam = {"earlier": 2.1, "batch": 7.0, "fp32": 7.0}
    assert with_jump(None, probes=lambda _: COLLAPSE)[0] == "attention_logit_growth"
    assert with_jump(exam, probes=lambda _: COLLAPSE)[0] == "bad_batch"


def test_an_update_is_blamed_for_the_collapse_that_its_own_probe_finds():
    def probes(step):
        return COLLAPSE if step >= 140 else {}

    assert with_jump(None, 140, probes)[0] == "optimizer_spike"
    assert with_jump(None, 141, probes)[0] == "attention_logit_growth"


def test_the_highest_jump_gets_a_cause_though_a_mild_one_came_first():
    def row(step):
        loss = 3.0 if 60 <= step < 70 else 9.0 if 250 <= step < 256 else 2.0
        return {"loss": loss} | (SWOLLEN if 247 <= step < 256 else {})

    (logs := stepped(row)).header.init_loss = 5.5
    verdict = judge(logs, 2.0)
    cause, (evidence,) = diagnose(logs, verdict)
    assert (verdict.step, cause, evidence.step, evidence.lead) == (60, "optimizer_spike", 247, 3)


@pytest.mark.parametrize(("later", "cause"), [(0.02, "optimizer_spike"), (0.1, "")])
def test_a_spike_without_a_jump_is_a_risk_if_the_updates_stall(later, cause):
    logs = stepped(lambda s: {} if s < 150 else SWOLLEN if s < 160 else {"update_rms": later})
    assert diagnose(logs, STABLE)[0] == cause


def test_only_an_lr_that_leaps_just_before_the_jump_is_blamed():
    draw = random.Random(0)
    for _ in range(60):
        every, warmup, at = draw.choice([1, 10, 100]), draw.randint(1, 300), draw.randint(320, 900)
        points = np.arange(1000)
        ramp = np.minimum(points / warmup, 1) ** draw.choice([1, 2])
        lrs = 1e-3 * ramp * draw.choice([1, 1 + np.cos(points / 1000 * math.pi)])

        def cause(lrs, at, points=points, every=every):
            verdict = Verdict("spiked", at * every, "")
            return diagnose_log(points * every, np.full(1000, 3.0), lrs, verdict)

        assert cause(lrs, at)[0] == cause(lrs, draw.randint(1, warmup))[0] == "unknown"
        leaping = np.where(points < at, lrs, 8 * lrs)
        name, (evidence,) = cause(leaping, at)
        assert (name, evidence.step) == ("lr_jump", at * every)
        assert evidence.value == pytest.approx(8, rel=0.1)
        assert cause(leaping, at - 10)[0] == cause(None, at)[0] == "unknown"


def growing(size, start=1.0, more=()):
    return probed(lambda step: {"activation_rms": [start, size if step else start], **dict(more)})


def test_the_stream_is_judged_by_its_depth_and_its_own_start():
    assert diagnose(growing(3e3), DEGRADED)[0] == "residual_growth"
    assert diagnose(growing(3e3), DEGRADED)[1][0].cure == "arch.norm_place=both"
    for sound in growing(3e3, start=100), growing(300, start=0.02):
        assert diagnose(sound, DEGRADED) == ("unknown", [])
    assert [diagnose(growing(size), STABLE)[0] for size in (3e3, 1e5)] == ["", "residual_growth"]


def test_a_collapse_is_blamed_before_the_stream_unless_a_norm_holds_it():
    logs = growing(1e5, more=COLLAPSE)
    cause, evidence = diagnose(logs, DEGRADED)
    assert cause == "attention_logit_growth"
    both = next_step(Outcome(verdict=DEGRADED, cause=cause, evidence=evidence), "trainer", "a")
    assert both == ("norm=layernorm arch.norm_place=both", "repro cure a")
    assert diagnose(with_header(logs, qk_normed=True), DEGRADED)[0] == "residual_growth"


def test_a_pretrained_model_shows_no_sign_at_its_start():
    all_heads = {"max_logit": [[900.0, 150.0]], "saturated": [[0.9, 0.9]]}
    logs = with_header(growing(1e4, 1e4, all_heads | DRIFT), external=True)
    assert diagnose(logs, STABLE) == ("", [])
    assert collapsed_heads(logs) == ""


def test_the_page_counts_collapsed_heads_as_the_diagnosis_does():
    logs = probed(lambda _: COLLAPSE | {"saturated": [[0.9, 0.9]]})
    assert collapsed_heads(logs).startswith("1 of 2 heads")


def test_experts_that_stay_idle_are_told_of_once():
    def logs(idle):
        load = [[0.0, 0.0, 0.5, 0.5], [0.5, 0.5, None, None]]
        return probed(lambda step: {"idle_experts": [idle(step), 0], "expert_load": load})

    lasting = logs(lambda step: 2 * (step >= 100))
    assert idle_experts(lasting) == "2 of 6 experts were idle by step 200"
    assert idle_experts(logs(lambda step: step == 200)) == ""
    alerts = filter(None, map(Alarm(lasting.header).on_probe, lasting.probes))
    assert [(alert.kind, alert.step) for alert in alerts] == [("idle_experts", 140)]


@pytest.mark.parametrize("origin", ["trainer", "recorder", "command", "table", "log"])
def test_every_failed_run_has_a_next_step(origin):
    cause, evidence = diagnose(Logs(Header("table", {}), [], []), DEGRADED)
    failed = Outcome(verdict=DEGRADED, cause=cause, evidence=evidence)
    change, command = next_step(failed, origin, "my runs/runs/a")
    assert "learning rate" in change
    assert command.startswith("repro ")
    assert "'my runs" in command
    assert next_step(replace(failed, verdict=STABLE, cause=""), origin, "a") is None


def test_the_command_that_tests_a_cure_asks_for_the_users_code_where_it_needs_that(tmp_path):
    ours, theirs = (
        write_run(tmp_path, "a", 0.1, 3.0, **own) for own in ({}, {"arch.source": "f0"})
    )
    commands = [
        next_step(Outcome(verdict=DEGRADED), "trainer", f.path).command for f in (ours, theirs)
    ]
    assert ["--config-dir" in command for command in commands] == [False, True]
