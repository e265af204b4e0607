import gzip
import json
import math
import sys

import numpy as np
import pytest
from helpers import ROOT, write_run

from repro.cli import main as cli
from repro.importers import log_tables, loss_logs
from repro.importers.log_columns import LogOptions
from repro.importers.log_verdicts import judge_log
from studies.peers import slices

SHARED = ROOT.parent / "shared/logs"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/logs")

STEPS = range(10, 1010, 10)
CALM = [round(2 + 4 * math.exp(-step / 80), 4) for step in STEPS]
SPIKY = [loss + 3 * (600 <= step < 660) for step, loss in zip(STEPS, CALM, strict=True)]
POINTS = list(zip(STEPS, SPIKY, strict=True))
SPIKED = ("spiked", 600)


def rows(header, line, points=POINTS):
    return header + "".join(line.format(step, loss) + "\n" for step, loss in points)


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def diagnose(tmp_path, capsys, monkeypatch):
    """Writes files, and gives the command's objects or its error."""
    monkeypatch.chdir(tmp_path)

    def run(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        code = cli.run(["diagnose", "--json", *files, *map(str, arguments)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if code == 0 else printed.err

    return run


def verdicts(found):
    return [(run["verdict"], run["verdict_step"]) for run in found]


HISTORY = [{"step": step, "loss": loss, "epoch": step / 700} for step, loss in POINTS]
FORMS = {
    "plain.csv": rows("step,loss\n", "{},{}"),
    "excel.csv": rows("My run\n\nStep;Train Loss\n", "{};{}").replace(".", ",").encode("utf-16"),
    "cp1252.csv": rows("step,loss,note\n", "{},{},é").encode("cp1252"),
    "no_mark.csv": rows("step,loss\n", "{},{}").encode("utf-16-le"),
    "damaged.log": rows("", "step {} \0\0loss {} █").encode().replace(b"\x88", b"", 3),
    "thousands.csv": rows("step,loss\n", '"{:,}",{}'),
    "newest_first.tsv": rows("iter\ttrain/loss\n", "{}\t{}", POINTS[::-1]),
    "parts.csv": rows("epoch,step,z_loss,loss,loss_scale,val_loss\n", "0,{},9,{},1024,"),
    "tensorboard.csv": rows("Wall time,Step,Value\n", "1.7e9,{},{}"),
    "only_validation.csv": rows("step,val_loss\n", "{},{}"),
    "restarted.csv": rows("step,loss\n", "{},{}", [*POINTS[:30], (310, 99), *POINTS[20:]]),
    "log.jsonl.gz": gzip.compress(json_lines(*HISTORY).encode()),
    "torn.jsonl": json_lines({"config": {"seed": 1}}, *HISTORY) + '{"step": 1010, "lo',
    "nested.log": rows("", '{{"_step": {}, "train": {{"loss": {}}}}}'),
    "gaps.json": json.dumps([*HISTORY, {"step": 1000, "loss": None, "eval_loss": 2.0}]),
    "trainer_state.json": json.dumps(
        {"log_history": [*HISTORY, {"step": 1000, "train_loss": 2.5}]}, indent=2
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_log_gives_the_same_verdict(diagnose, name):
    (run,) = diagnose({name: FORMS[name]})
    assert (run["name"], *verdicts([run]), run["cause"]) == (name, SPIKED, "unknown")


def test_several_runs_in_a_file_come_in_its_order(diagnose):
    header = "Step," + ",".join(f"{run} - loss{end}" for run in "ba" for end in ("", "__MAX"))
    wide = [f"{s},{'' if s < 50 else x},9,{y},9\n" for (s, x), y in zip(POINTS, CALM, strict=True)]
    long = [f"d,{s},{x}\nc,{s},{y}\n" for (s, x), y in zip(POINTS, CALM, strict=True)]
    found = diagnose(
        {"wandb.csv": f"{header}\n{''.join(wide)}", "long.csv": f"run,step,loss\n{''.join(long)}"}
    )
    assert [run["name"] for run in found] == [*"badc"]
    assert verdicts(found) == [SPIKED, ("stable", None)] * 2


@pytest.mark.parametrize(
    ("text", "option", "value"),
    [
        (rows("step,mlm_loss,nsp_loss\n", "{},{},1"), "--loss-column", "mlm_loss"),
        (rows("step,error\n", "{},{}"), "--loss-column", "error"),
        (rows("tokens,loss\n", "{},{}"), "--step-column", "tokens"),
    ],
    ids=["two losses", "no loss", "no step"],
)
def test_a_refusal_names_the_option_that_settles_it(diagnose, text, option, value):
    assert option in diagnose({"log.csv": text})
    assert verdicts(diagnose({"log.csv": text}, option, value))[0] == SPIKED


def test_runs_that_only_an_unknown_column_tells_apart(diagnose):
    mixed = {"log.csv": rows("arm,step,loss\n", "a,{0},{1}\nb,{0},1")}
    assert "--run-column" in diagnose(mixed)[0]["reason"]
    assert verdicts(diagnose(mixed, "--run-column", "arm"))[0] == SPIKED
    in_turn = rows("arm,step,loss\n", "a,{},{}") + rows("", "b,{},{}")
    assert verdicts(diagnose({"log.csv": in_turn})) == [SPIKED] * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "step,loss\n", "no records"),
        ("a.csv", "step,loss\n1,2\n2,oops\n", "line 3"),
        ("a.csv", "norm,lr,final_loss\nnone,0.1,3\n", "repro report"),
        ("a.jsonl", '{"step": 1, "loss": 2}\n{\n', "line 2"),
        ("a.jsonl", '{"step": 1, "loss": [2, 3]}\n', "not a number"),
        ("a.json", '{\n"loss": 2}', "no list of records"),
        ("a.json", "[" * 200_000, "too deeply"),
    ],
    ids=range(8),
)
def test_bad_logs_get_a_message(diagnose, name, text, message):
    assert message in diagnose({name: text})


def test_a_log_past_the_limit_is_refused(diagnose, monkeypatch):
    monkeypatch.setattr(log_tables, "MAX_VALUES", 100)
    assert "the limit" in diagnose({"a.csv": FORMS["plain.csv"]})


@pytest.mark.parametrize(
    "broken", [{"loss": None}, {"loss": math.nan}, {"loss": 0.0, "grad_norm": math.nan}]
)
def test_a_loss_that_is_not_finite_is_seen_however_it_is_logged(diagnose, broken):
    records = [{**r, "grad_norm": 1.0, **(broken if r["step"] >= 900 else {})} for r in HISTORY]
    assert verdicts(diagnose({"a.jsonl": json_lines(*records)})) == [("diverged", 900)]


def test_only_logs_of_one_sweep_are_degraded_beside_each_other(diagnose):
    def log(lr, offset, steps=STEPS):
        return rows(
            "step,loss,lr\n", f"{{}},{{}},{lr}", zip(steps, np.add(CALM, offset), strict=True)
        )

    files = {
        "slow.csv": log(1e-4, 1), "best.csv": log(1e-3, 0), "high.csv": log(1e-2, 0.5),
        "no_lr.csv": log("", 0.5), "other_steps.csv": log(1e-2, 0.5, range(1, 101)),
    }  # fmt: skip
    assert [run["name"] for run in diagnose(files, "--compare") if run["cause"]] == ["high.csv"]
    assert {run["verdict"] for run in diagnose(files)} == {"stable"}
    both = {
        "both.csv": "run,"
        + "\n".join(
            [
                files["best.csv"].split()[0],
                *(f"{n},{r}" for n in ("best.csv", "high.csv") for r in files[n].split()[1:]),
            ]
        )
    }
    assert [run["verdict"] for run in diagnose(both)] == ["stable", "degraded"]
    assert [run["verdict"] for run in diagnose(both, "--alone")] == ["stable"] * 2


def test_tensorboard_events_of_both_kinds(diagnose, tmp_path, monkeypatch):
    from tensorboard.summary import Writer
    from torch.utils.tensorboard import SummaryWriter

    tensors = Writer(str(tmp_path / "tb/tensors"))
    with SummaryWriter(tmp_path / "tb/simple") as simple:
        for step, loss in POINTS:
            simple.add_scalar("Loss/train", loss, step)
            simple.add_scalar("Loss/test", 2.0, step)
            tensors.add_scalar("loss", loss, step)
    tensors.close()
    SummaryWriter(tmp_path / "tb/empty").close()
    assert verdicts(diagnose({}, "tb")) == [SPIKED] * 2
    monkeypatch.setitem(sys.modules, "tensorboard.util.tensor_util", None)
    assert "pip install tensorboard" in diagnose({}, "tb")


def test_a_run_folder_gets_the_verdict_that_it_has_in_its_sweep(diagnose, tmp_path, capsys):
    high = write_run(tmp_path, "none", 0.3, 4.2)
    write_run(tmp_path, "none", 0.01, 3.9)
    write_run(tmp_path, "none", 0.1, None, status="unfinished")
    assert [run["verdict"] for run in diagnose({}, tmp_path)] == ["degraded", "stable", None]
    assert [run["verdict"] for run in diagnose({}, high.path)] == ["degraded"]
    assert cli.run(["diagnose", str(high.path)]) == 0
    said, change, command, folder = capsys.readouterr().out.splitlines()
    assert change.startswith("  try: ") and command.startswith("  test: repro ")
    assert [said, folder] == [
        "norm=none lr=0.3: degraded (cause unknown): it ended at 4.200, against 3.900 at LR 0.01",
        "  folder: runs/0000",
    ]


@needs_shared
def test_real_logs_get_their_verdicts(diagnose):
    def names(*patterns):
        paths = [path for pattern in patterns for path in sorted(SHARED.glob(pattern))]
        return " ".join(run["verdict"] for run in diagnose({}, *paths, "--compare"))

    assert names("modded_*", "cs336_batch_1.jsonl", "trainer_state.json") == " ".join(
        ["stable"] * 5
    )
    assert names("cs336_lr_*") == "diverged degraded stable diverged degraded"
    assert names("cs336_lr_1e-1.jsonl") != "stable"
    assert names("k2_*") == "spiked spiked"
    either = "stable spiked diverged {} diverged stable stable diverged"
    assert names("nanogpt_*") in (either.format("spiked"), either.format("diverged"))


@needs_shared
def test_slices_of_healthy_real_logs_are_rarely_flagged():
    for path in (*SHARED.glob("modded_*"), SHARED / "cs336_batch_1.jsonl"):
        (log,) = loss_logs.read_loss_logs(path, LogOptions())
        assert np.mean([judge_log(part).name != "stable" for part in slices(log)]) <= 0.02


def test_steps_with_thousands_points(diagnose):
    text = rows("step;loss\n", "{:,};{}", [(10 * step, loss) for step, loss in POINTS])
    text = text.translate(str.maketrans(",.", ".,"))
    assert verdicts(diagnose({"a.csv": text})) == [("spiked", 6000)]


def test_a_short_column_of_another_loss_is_not_passed_over(diagnose):
    points = [(step, f"{loss},{9 if step < 200 else ''}") for step, loss in POINTS]
    assert "--loss-column" in diagnose({"a.csv": rows("step,a loss,b loss\n", "{},{}", points)})
