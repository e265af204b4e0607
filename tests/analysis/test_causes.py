import dataclasses
import random
import re

import pytest
from helpers import TINY, results

from repro.analysis.alerts import Alarm
from repro.analysis.causes import OptimizerSpike
from repro.analysis.diagnosis import diagnose
from repro.cli import main as cli
from repro.curves.frames import load_runs
from repro.store.outcome import Evidence, Verdict
from repro.store.records import Facts, Header, Logs, OptimizerFacts
from studies.diagnosis import Recipe, truth


def probed(change, head_dim=32, vocab_size=256):
    calm = {
        "max_logit": [[9.0, 9.0]],
        "saturated": [[0.0, 0.0]],
        "log_z": 7.0,
        "output_logit_mean": -5.0,
    }
    probes = [{"step": step, **calm, **change(step)} for step in range(0, 201, 20)]
    probes = [
        {"max_logit_capped": probe["max_logit"], "log_z_rms": abs(probe["log_z"]), **probe}
        for probe in probes
    ]
    facts = Facts(head_dim=head_dim, seq_len=64, vocab_size=vocab_size)
    return Logs(Header("trainer", {}, facts), [], probes)


COLLAPSE = {"max_logit": [[9.0, 150.0]], "saturated": [[0.0, 0.9]]}
DRIFT = {"log_z": -25.0, "output_logit_mean": -35.0}
STABLE = Verdict("stable", None, "")


def test_causes_come_in_order_of_onset_with_their_place_and_lead():
    logs = probed(lambda step: (DRIFT if step >= 60 else {}) | (COLLAPSE if step >= 100 else {}))
    cause, (drift, growth) = diagnose(logs, Verdict("diverged", 130, ""))
    assert (cause, drift.step, drift.lead) == ("output_logit_drift", 60, 70)
    assert (growth.layer, growth.head, growth.step, growth.cure) == (0, 1, 100, "norm=layernorm")


def test_thresholds_follow_the_shape_and_the_vocabulary():
    assert len(diagnose(probed(lambda _: COLLAPSE | DRIFT), STABLE)[1]) == 2
    assert diagnose(probed(lambda _: COLLAPSE | DRIFT, 128, 32_000), STABLE) == ("", [])


def test_drift_is_named_when_tokens_drift_in_opposite_directions():
    """The last probe of claim03_output_drift without z-loss."""
    ending = {"log_z": 18.5, "log_z_rms": 68.7, "output_logit_mean": 4.7}
    assert diagnose(probed(lambda _: ending, vocab_size=4096), STABLE)[0] == "output_logit_drift"


def test_lookalikes_are_not_named():
    spread_logits, sharp_head = {"log_z": 40.0}, {"saturated": [[0.95, 0.0]]}
    assert (
        diagnose(probed(lambda _: spread_logits | sharp_head), Verdict("spiked", 9, ""))[0]
        == "unknown"
    )
    assert diagnose(probed(lambda step: COLLAPSE if step == 40 else {}), STABLE)[0] == ""


def with_header(logs, settings=(), origin="trainer", **facts):
    header = Header(origin, dict(settings), dataclasses.replace(logs.header.facts, **facts))
    return dataclasses.replace(logs, header=header)


def stepped(change, probes=lambda _: {}):
    """Calm steps as Adam gives them, of which `change` alters some."""
    calm = {"update_rms": 0.1, "grad_over_v": 0.5, "max_grad_over_v": 0.8, "stalest": "head.weight"}
    rows = [{"step": step, **calm, **change(step)} for step in range(1, 301)]
    return dataclasses.replace(probed(probes), metrics=rows)


def swelling(step):
    stale = {"update_rms": 0.3, "max_grad_over_v": 4.0, "stalest": "blocks.1.up.weight"}
    return stale if 150 <= step < 190 else {}


SPIKED = Verdict("spiked", 170, "")


def test_one_stale_matrix_is_named_though_the_whole_model_looks_calm():
    cause, (spike,) = diagnose(stepped(swelling), SPIKED)
    # The mean of ten steps passes 1.5 once three of them are at 4.
    assert (cause, spike.step, spike.lead) == ("optimizer_spike", 152, 18)
    assert spike.tensor == "blocks.1.up.weight"
    assert "in blocks.1.up.weight" in str(spike)


def test_staleness_is_not_blamed_without_larger_updates_or_away_from_the_jump():
    rare_token = stepped(lambda step: {"max_grad_over_v": 19.0} if step == 165 else {})
    fresh = stepped(lambda step: {"update_rms": 0.2} if step > 150 else {})
    assert [diagnose(logs, SPIKED)[0] for logs in (rare_token, fresh)] == ["unknown"] * 2
    for step in (140, 299, None):
        assert diagnose(stepped(swelling), Verdict("degraded", step, "")) == ("unknown", [])


def test_a_mild_swell_counts_only_where_the_loss_bears_it_out():
    logs = stepped(lambda step: {"update_rms": 0.2, "max_grad_over_v": 2.0} if step > 150 else {})
    assert [diagnose(logs, verdict)[0] for verdict in (SPIKED, STABLE)] == ["optimizer_spike", ""]


def test_logs_and_results_without_the_per_matrix_signal_still_serve():
    rows = [
        {"step": step, "update_rms": 0.2 + (step >= 160), "grad_over_v": 90 if step == 160 else 1}
        for step in range(1, 200)
    ]
    cause, (spike,) = diagnose(dataclasses.replace(probed(lambda _: {}), metrics=rows), SPIKED)
    assert (cause, spike.signal, spike.step) == ("optimizer_spike", "grad_over_v", 160)
    released = ("cause", "signal", "step", "value", "threshold", "cure", "layer", "head", "lead")
    assert Evidence(**{name: getattr(spike, name) for name in released}, lasts=False) == spike


@pytest.mark.parametrize(
    ("turned", "logit_before", "cause"),
    [
        (81, 9.0, "attention_logit_growth"),
        (80, 9.0, "unknown"),
        (50, 60.0, "attention_logit_growth"),
        (20, 60.0, "unknown"),
    ],
)
def test_a_sign_is_late_only_if_a_probe_found_it_calm_after_the_turn(turned, logit_before, cause):
    rising = {"max_logit": [[9.0, logit_before]]}
    logs = probed(lambda step: COLLAPSE if step >= 100 else rising if step >= 40 else {})
    named, (evidence,) = diagnose(logs, Verdict("diverged", turned, ""))
    assert named == cause
    assert ("not blamed" in str(evidence)) == (cause == "unknown")


@pytest.mark.parametrize(
    "bystander", [lambda step: DRIFT, lambda step: COLLAPSE if step == 20 else {}]
)
def test_a_spike_is_not_blamed_on_a_sign_that_outlasts_it_or_is_long_gone(bystander):
    assert diagnose(stepped(lambda _: {}, bystander), SPIKED)[0] == "unknown"
    assert diagnose(stepped(swelling, bystander), SPIKED)[0] == "optimizer_spike"


def test_collapsed_attention_explains_the_jolts_that_follow_it():
    _, evidence = diagnose(stepped(swelling, lambda step: COLLAPSE if step > 99 else {}), SPIKED)
    assert [item.cause for item in evidence] == ["attention_logit_growth"]


@pytest.mark.parametrize(("logit", "cause"), [(150.0, "unknown"), (5e3, "attention_logit_growth")])
def test_a_norms_gains_are_blamed_only_for_huge_logits(logit, cause):
    logs = probed(lambda _: COLLAPSE | {"max_logit": [[9.0, logit]]})
    normed = with_header(logs, {"recipe": 1, "norm.name": "rmsnorm", "norm.gain": True})
    named, (evidence,) = diagnose(normed, Verdict("degraded", None, ""))
    assert (named, evidence.cure) == (cause, "norm.gain=false")


def all_cures(settings, **facts):
    starved = {"grad_over_eps": [0.1], "update_rms": [0.01]}
    logs = stepped(swelling, lambda step: COLLAPSE | DRIFT | starved if step else {})
    logs = with_header(logs, settings, **facts)
    return [item.cure for item in (*diagnose(logs, STABLE)[1], OptimizerSpike().sign(logs, 170))]


def test_no_cure_proposes_what_is_on():
    draw = random.Random(0).choice
    for _ in range(100):
        norm = draw([{"norm.name": "none"}, {"norm.name": "layernorm", "norm.gain": True}])
        settings = {
            "recipe": 1,
            **norm,
            "optim.clip": draw([None, 1, 0.5]),
            "optim.beta2": draw([0.5, 0.8, 0.9, 0.95, 0.999]),
            "optim.eps": draw([1e-8, 1e-6, 1e-15]),
            "loss.center": draw([True, False]),
            "loss.z_loss": draw([0, 1e-4]),
        }
        cures = all_cures(settings)
        assert len(cures) == 4
        assert all(cures)
        proposed = dict(item.split("=") for item in " ".join(cures).split())
        assert proposed.get("norm") != settings["norm.name"]
        assert all(value != str(settings.get(key)).lower() for key, value in proposed.items())
        assert ("optim.clip" in proposed) == (settings["optim.clip"] is None)
        assert float(proposed.get("optim.beta2", 0)) < settings["optim.beta2"]


def test_an_outside_model_gets_words_that_fit_it():
    label = {"norm.name": "mine"}
    unmarked, normed, plain = (
        all_cures(label, origin="recorder", **facts)
        for facts in ({}, *({"external": True, "qk_normed": known} for known in (True, False)))
    )
    assert not any("=" in cure for cure in unmarked + normed + plain)
    assert ["normalise" in cures[0] for cures in (unmarked, normed, plain)] == [True, False, True]
    assert ["gains" in cures[0] for cures in (unmarked, normed, plain)] == [True, True, False]
    seen = all_cures(label, external=True, clip=1.0, optimizer=OptimizerFacts(beta2=0.95, eps=1e-6))
    assert seen[2:] == ["lower Adam's eps to 1e-11", "lower Adam's beta2 to 0.9"]


def test_any_signal_may_be_missing_or_not_finite():
    rng = random.Random(1)

    def damage(records):
        return [
            {k: v for k, v in record.items() if k == "step" or rng.random() > 0.1}
            for record in records[rng.randrange(5) :]
        ]

    lost = {"update_rms": None, "max_grad_over_v": None}
    padded = {"max_logit": [[None, 150.0]], "saturated": [[None, 0.9]]}
    whole = stepped(lambda step: lost if step == 100 else swelling(step), lambda _: padded)
    assert OptimizerSpike().sign(whole, 170).step == 152
    for _ in range(20):
        logs = Logs(whole.header, damage(whole.metrics), damage(whole.probes))
        assert diagnose(logs, SPIKED)[0] == "attention_logit_growth"
        bare = dataclasses.replace(logs, header=Header("recorder", {}))
        assert diagnose(bare, SPIKED)[0] == "optimizer_spike"


@pytest.mark.slow
def test_a_real_run_that_never_recovers_from_a_gradient_spike_names_a_matrix(tmp_path):
    spike = "optim.lr=1e-2 optim.clip=null optim.beta2=0.999 plant.grad_spike=1e3 train.steps=300"
    overrides = ["experiment=smoke", "run.workers=1", "norm=none", *spike.split()]
    cli.run(["train", *overrides, f"out_dir={tmp_path}"])
    (result,) = results(tmp_path).values()
    assert (result["verdict"], result["cause"]) == ("diverged", "optimizer_spike")
    evidence = result["evidence"][0]
    # The fault begins after half of the steps.
    assert (evidence["step"], evidence["cure"]) == (151, "optim.clip=1 optim.beta2=0.95")
    assert evidence["tensor"].endswith(".weight")


@pytest.mark.parametrize(
    ("harm", "cured", "known"),
    [(0.5, 0.1, "it"), (0.5, None, "it"), (0.5, 0.3, "unproven"), (0.1, 0.0, "harmless")],
)
def test_the_benchmark_scores_a_run_only_if_it_fails_and_its_cure_works(harm, cured, known):
    assert truth(Recipe("it", "", "", ""), harm, cured) == known


@pytest.mark.parametrize(
    ("sign", "grown"),
    [
        ({"max_logit": [[9, 9, 150]], "saturated": [[0, 0, 0.9]]}, {"max_logit": [[9, 9, 400]]}),
        (DRIFT, {"log_z": -60.0, "output_logit_mean": -70.0}),
    ],
)
def test_what_a_checkpoint_came_with_is_a_sign_only_once_it_grows(sign, grown):
    def found(origin, later):
        logs = probed(lambda step: sign | (later if step >= 20 else {}))
        logs.header.origin = origin
        alarm = Alarm(logs.header)
        alerts = [alert.step for probe in logs.probes if (alert := alarm.on_probe(probe))]
        return [evidence.step for evidence in diagnose(logs, STABLE)[1]], alerts

    assert found("recorder", {}) == ([], [])
    assert found("recorder", grown) == ([20], [20])
    assert found("trainer", {}) == ([0], [0])


def test_logits_that_qk_clip_holds_are_blamed_only_for_a_failure():
    logs = probed(lambda _: COLLAPSE)
    logs.header.settings |= {"norm.name": "qk_clip", "norm.tau": 100.0}
    assert diagnose(logs, STABLE)[0] == ""
    assert Alarm(logs.header).on_probe(logs.probes[0]) is None
    assert diagnose(logs, Verdict("degraded", None, ""))[0] == "attention_logit_growth"


@pytest.mark.slow
def test_a_lone_collapsed_run_is_at_risk_wherever_its_verdict_is(tmp_path, capsys):
    options = "optim.lr=0.3", "norm=none", "train.steps=60", "probe.every=20", f"out_dir={tmp_path}"
    assert cli.run(["train", *TINY, *options]) == 0
    assert re.search(r"at risk: \d of 4 heads collapsed", "".join(capsys.readouterr()))
    (result,) = results(tmp_path).values()
    assert (result["verdict"], result["at_risk"]) == ("stable", True)
    assert load_runs(tmp_path).runs.at_risk.all()
    for command, words in (
        ("diagnose", "norm=none lr=0.3: at risk: "),
        ("report", "1 at risk"),
    ):
        assert cli.run([command, str(tmp_path)]) == 0
        assert words in capsys.readouterr().out
