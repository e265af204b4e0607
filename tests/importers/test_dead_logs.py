"""A dead run is never `stable`, however its log spells that, and a live one is not called dead."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from repro.analysis.verdict import decide
from repro.cli import main as cli

STEPS = np.arange(5, 505, 5)
HEALTHY = 2.5 + 4 * np.exp(-STEPS / 60) + np.random.default_rng(0).normal(0, 0.02, len(STEPS))
ALIVE = STEPS < 300
DYING = np.where(ALIVE, HEALTHY, math.nan)
DIVERGED, STABLE = ("diverged", 300), ("stable", None)
UNCLEAR = "the loss ends at step 295 while the log goes on"


@pytest.fixture
def diagnose(tmp_path, capsys):
    """Gives each run's verdict and step, or the reason for none, or else the error."""

    def run(name, text, *arguments):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        code = cli.run(["diagnose", "--json", str(tmp_path / name.split("/")[0]), *arguments])
        printed = capsys.readouterr()
        if code:
            return printed.err
        found = json.loads(printed.out)
        return [(r["verdict"], r["verdict_step"]) if r["verdict"] else r["reason"] for r in found]

    return run


def frame(**columns):
    return pd.DataFrame({"step": STEPS, **columns})


def csv(na_rep="", **columns):
    return "log.csv", frame(**columns).to_csv(index=False, na_rep=na_rep)


def jsonl(*more, **columns):
    text = frame(**columns).to_json(orient="records", lines=True)
    return "log.jsonl", text + "".join(json.dumps(record) + "\n" for record in more)


def sparse(values):
    return [str(value) if step % 50 == 0 else "" for step, value in zip(STEPS, values, strict=True)]


ZEROED, NORMS = np.nan_to_num(DYING), np.where(ALIVE, 1.0, math.nan)
FILLED = np.where(STEPS % 45 == 0, HEALTHY, math.nan)
SPELLINGS = {
    "empty cells": (csv(loss=DYING), UNCLEAR),
    "empty cells beside an LR": (csv(loss=DYING, lr=1e-3), UNCLEAR),
    "NA": (csv("NA", loss=DYING), UNCLEAR),
    "empty cells and NaN norms": (csv(loss=DYING, grad_norm=NORMS.astype(str)), DIVERGED),
    "null beside another loss": (jsonl(loss=DYING, z_loss=0.0), DIVERGED),
    "zeros": (csv(loss=ZEROED), UNCLEAR),
    "zeros and sound norms": (csv(loss=ZEROED, grad_norm=1.0), UNCLEAR),
    "zeros and NaN norms": (jsonl(loss=ZEROED, grad_norm=NORMS), DIVERGED),
    "only the norms die": (jsonl(loss=HEALTHY, grad_norm=NORMS), DIVERGED),
    "no line at all": (
        ("log.jsonl", jsonl(loss=DYING, lr=1e-3)[1].replace('"loss":null,', "")), UNCLEAR,
    ),
    "the last validations": (csv(loss=HEALTHY, val_loss=sparse(DYING)), DIVERGED),
    "a closing record": (
        jsonl({"step": 505, "loss": None, "lr": None}, loss=HEALTHY, lr=1e-3), STABLE,
    ),
    "NaN for no validation": (csv("NaN", loss=HEALTHY, val_loss=FILLED), STABLE),
    "an unused column": (csv("NaN", loss=HEALTHY, val_loss=math.nan, grad_norm=math.nan), STABLE),
    "a sparser loss": (csv(loss=FILLED, lr=1e-3), STABLE),
    "masked batches as 0": (csv(loss=HEALTHY * (abs(STEPS - 300) > 10)), STABLE),
    "memorised": (csv(loss=np.round(5 * np.exp(-STEPS / 30), 4)), STABLE),
    "camel case": (csv(trainLoss=DYING.astype(str), valLoss=3.0), DIVERGED),
    "columns of JSON": (("log.json", frame(loss=DYING).to_json()), DIVERGED),
    "lists of JSON": (("log.json", json.dumps(frame(loss=DYING).to_dict("list"))), DIVERGED),
    "long form": (
        ("log.csv", frame(loss=DYING, lr=1.0).melt("step").to_csv(index=False, na_rep="nan")),
        DIVERGED,
    ),
    "Lightning": (("logs/version_0/metrics.csv", csv("nan", train_loss_step=DYING)[1]), DIVERGED),
    "a row of totals": (
        ("log.csv", csv(run="a", loss=HEALTHY)[1] + "25250,Total,290.1\n"), STABLE,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("file", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_read_as_its_writer_means_it(diagnose, file, expected):
    assert diagnose(*file) == [expected]


def test_rows_without_steps_are_numbered(diagnose):
    text = pd.DataFrame({"loss": ZEROED, "grad_norm": NORMS}).to_csv(index=False, na_rep="nan")
    assert diagnose("log.csv", text, "--step-column", "") == [("diverged", 60)]


@pytest.mark.parametrize("dead", [1, 3, 4])
def test_a_run_that_goes_blank_in_an_export_is_unclear_however_many_do(diagnose, dead):
    runs = {f"lr{at} - loss": DYING if at < dead else HEALTHY for at in range(5)}
    assert diagnose(*csv(**runs)) == [UNCLEAR] * dead + [STABLE] * (5 - dead)
    assert diagnose(*csv(**runs), "--alone") == [STABLE] * 5
    long = frame(**runs).melt("step", var_name="run", value_name="loss").dropna()
    assert diagnose("log.csv", long.to_csv(index=False)).count(UNCLEAR) == dead


def test_runs_of_different_models_need_not_be_equally_long(diagnose):
    runs = {"step": STEPS - 5, "bytes - loss": DYING, "words - loss": 2 * HEALTHY}
    assert diagnose("log.csv", pd.DataFrame(runs).to_csv(index=False)) == [STABLE] * 2


@pytest.mark.parametrize("second", ["gpt - loss", "gpt - loss.1"])
def test_two_runs_of_one_name_stay_two(diagnose, second):
    name, text = csv("NaN", **{"gpt - loss": DYING, "SECOND": HEALTHY})
    assert diagnose(name, text.replace("SECOND", second)) == [DIVERGED, STABLE]


LINES = {
    "nanoGPT": "iter {0}: loss {1:.4f}, time 20.00ms, mfu 9.00%",
    "llm.c": "step {0:4}/500 | loss {1:.6f} (+nanz)| norm 1.0 | lr 3.00e-04",
    "torchtitan": "[rank0]:INFO - \x1b[31mstep: {0:2}  \x1b[32mloss: {1:7.4f}\n"
    "[rank1]:INFO - step: {0:2}  loss: {1:7.4f}",
    "Megatron": " iteration {0:8}/ 500 | lm loss: {1:.6E} | loss scale: 1.0 | grad norm: 1.0 |",
    "pasted": "step\xa0{0}\xa0loss:\xa0{1:.4f}",
    "keys": "step:{0}/500 train_loss:{1:.4f} train_time:9ms step_avg:nanms",
    "dict": "{{'loss': '{1:.4f}', 'epoch': 0.5, 'global_step': {0}}}",
    "prose": "2026-01-02 10:00:00,123 Epoch 1, at step {0}, training loss = {1:.3f}, aux loss 0.1",
}


def console(form, losses=DYING):
    lines = ["max steps: 9000", "best loss = 0.0", "step 0: train loss 9.0, val loss 9.0"]
    for step, loss in zip(STEPS, losses, strict=True):
        lines.append(form.format(step, loss))
        lines += [f"saving checkpoint at step {step}"] * int(step % 100 == 0)
    return "out.log", "\n".join(lines)


@pytest.mark.parametrize("form", LINES.values(), ids=LINES)
def test_console_lines_that_name_their_step_and_loss(diagnose, form):
    assert diagnose(*console(form)) == [DIVERGED]
    assert diagnose(*console(form, HEALTHY)) == [STABLE]


def test_console_lines_that_stop_naming_a_loss(diagnose):
    name, text = console("iteration {0} | lm loss: {1:.4f} | learning rate: 1e-3")
    assert diagnose(name, text.replace("lm loss: nan", "skipped")) == [UNCLEAR]


def test_the_advice_for_other_lines_works(diagnose):
    name, text = (
        "out.log",
        "\n".join(f"{s} train {x:.4f}" for s, x in zip(STEPS, DYING, strict=True)),
    )
    assert "--pattern" in diagnose(name, text)
    for loss in (r"\S+", r"\d+\.\d+"):
        pattern = rf"(?P<step>\d+) train (?P<loss>{loss})"
        assert diagnose(name, text, "--pattern", pattern) == [DIVERGED]
    for pattern, error in (("(", "not a regular"), ("x", "no group"), ("(?P<loss>x)", "no line")):
        assert error in diagnose(name, text, "--pattern", pattern)
    printed = "\n".join(str({"loss": loss, "epoch": 0.5}) for loss in DYING.tolist())
    assert diagnose(name, printed) == [("diverged", 60)]
    assert diagnose(name, printed, "--step-column", "") == [("diverged", 60)]


def names(curve, noise):
    noisy = np.random.default_rng(2).normal(curve, noise, (20, len(curve)))
    return [decide(enumerate(row, 1)).name for row in noisy.tolist()]


def test_a_rise_does_not_hide_in_the_noise_that_it_makes():
    climb = np.interp(range(120), [0, 1, 10, 22, 45, 70, 95], [7, 1.8, 0.9, 0.9, 2.1, 2.2, 1.45])
    assert names(climb, 0.03) == ["diverged"] * 20
    at = np.arange(600)
    resumed = 1.5 + 3 * np.exp(-at / 60) + 0.65 * np.exp(-abs(at - 400) / 70) * (at > 400)
    assert names(resumed, 0.14) == ["spiked"] * 20


def test_a_few_points_that_fall_and_then_climb_have_diverged():
    assert names([14, 12, 4, 2.2, 1.5, 5, 7.5, 9.5], 0.05) == ["diverged"] * 20
    assert names([3, 2.5, 2.3, 2.2, 2.6, 3.1, 3.4], 0.02) == ["diverged"] * 20
    assert names([3, 2.5, 2.3, 2.2, 2.2, 2.2, 2.2], 0.15) == ["stable"] * 20
