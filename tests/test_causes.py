from repro.analysis.diagnosis import Logs, diagnose
from repro.analysis.verdict import Verdict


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
    facts = {"head_dim": head_dim, "seq_len": 64, "vocab_size": vocab_size}
    return Logs({"settings": {}, "facts": facts}, [], probes)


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
