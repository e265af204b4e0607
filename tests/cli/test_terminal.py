"""What the commands print: runs' names, their lines, and results before notes."""

import logging
import math
import os
from pathlib import Path

import pytest
from helpers import tiny_config, write_run

from repro.analysis.names import name_order, run_names
from repro.analysis.runs import make_result
from repro.analysis.statements import ending, trouble
from repro.cli.main import run
from repro.config.compose import compose, make_loader, to_config
from repro.config.identity import folder_name, settings
from repro.curves.study import load_study
from repro.files.writing import csv_text
from repro.report.tables import run_rows
from repro.report.trouble import trouble_by_cause
from repro.store.records import Facts, Header, Logs, Result
from repro.store.run_folder import METRICS, RunFolder
from repro.terminal import begin_command
from repro.text import readable

FACTS = Facts(bigram_loss=2.45, head_dim=32, seq_len=64)


def names(*runs):
    headers = {}
    for overrides in runs:
        config = to_config(compose(make_loader(), overrides.split()))
        values = settings(config, "corpus")
        header = Header("trainer", values, lr_ties=[config.lr_ties])
        headers[RunFolder(Path(folder_name(values)))] = header
    return [name.removesuffix(" lr=0.003") for name in run_names(headers).values()]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["norm=softcap", "norm=l2"], ["norm=softcap", "norm=l2"]),
        (["model.width=32", "model.width=64"], [f"norm=none model.width={w}" for w in (32, 64)]),
        (["model=0.1m", "model=0.8m"], ["norm=none model=0.1m", "norm=none model=0.8m"]),
        (["arch=gpt2", "arch=llama"], ["norm=none arch=gpt2", "norm=none arch=llama"]),
        (["seed=0", "seed=1"], ["norm=none lr=0.003 seed=0", "norm=none lr=0.003 seed=1"]),
        (
            ["norm=softcap", "norm=softcap norm.cap=30", "norm=none"],
            ["norm=softcap norm.cap=50", "norm=softcap norm.cap=30", "norm=none"],
        ),
        (
            [f"optim.lr={lr} optim.min_lr=${{times_lr:0.1}}" for lr in (0.1, 1)],
            ["norm=none lr=0.1", "norm=none lr=1"],
        ),
        (
            ["", "optim.zclip=true"],
            ["norm=none optim.zclip=false", "norm=none optim.zclip=true"],
        ),
    ],
)
def test_a_run_is_named_by_what_was_swept(runs, expected):
    assert names(*runs) == expected


def test_runs_that_differ_in_nothing_visible_are_told_apart_by_their_folders():
    values = [settings(tiny_config(), corpus) for corpus in "ab"]
    found = run_names({RunFolder(Path(folder_name(v))): Header("trainer", v) for v in values})
    assert all(name.endswith(f"({folder.path.name})") for folder, name in found.items())


def test_names_sort_by_value():
    ordered = [f"norm=a width={w} lr={lr}" for w in (64, 128) for lr in (3e-5, 0.1, 3, 10)]
    assert sorted(ordered[3:] + ordered[:3], key=name_order) == ordered


def test_numbers_read_as_people_write_them():
    written = [readable(x) for x in (0.01234, 94.1048, 999.7, 2650.2, 3e12, math.nan)]
    assert written == ["0.0123", "94.1", "1,000", "2,650", "3e+12", "nan"]


def test_a_sweep_ends_with_each_cause_once_and_a_run_to_test(tmp_path):
    for size in (64, 128):
        write_run(tmp_path, "none", 0.01, 3.8, size=size)
        write_run(tmp_path, "none", 1.0, math.nan, size=size)
    write_run(tmp_path, "none", 0.3, 4.2, size=128)
    heading, small, large, change, test = trouble_by_cause(load_study([tmp_path])).splitlines()
    assert heading == "Cause unknown: 2 diverged, 1 degraded"
    assert small == "  none in model.width=64: LR 1"
    assert large == "  none in model.width=128: LR 0.3, 1"
    assert change.startswith("  try: ") and test.startswith(f"  test: repro report {tmp_path}")


def test_curves_are_named_without_hashes_or_nulls_also_when_read_back(tmp_path):
    for norm, clip, source in (
        ("none", None, "f0"),
        ("none", 1, "f0"),
        ("none", 1, "a1"),
        ("ln", 1, "f0"),
    ):
        for lr in (0.01, 0.1):
            folder = write_run(
                tmp_path, norm, lr, 3.0, **{"optim.clip": clip, "arch.source": source}
            )
            os.utime(folder.path / "config.yaml", (1, 1 + (source == "a1")))
    expected = [
        "no norm, no optim.clip",
        "no norm, optim.clip=1, version=1",
        "no norm, optim.clip=1, version=2",
        "ln, optim.clip=1",
    ]
    study = load_study([tmp_path])
    assert [curve.name for curve in study.curves] == expected
    assert study.curves[2].labels["arch.source"] == "a1"
    (tmp_path / "runs.csv").write_text(csv_text(run_rows(study)))
    again = {c.name: c.labels["arch.source"] for c in load_study([tmp_path / "runs.csv"]).curves}
    assert (again[expected[2]], again["no norm, no optim.clip, version=1"]) == ("a1", "f0")


def test_the_help_leaves_out_the_claims(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["train", "--help"])
    said = capsys.readouterr().out
    assert "claim" not in said and "smoke" in said and "warmup" in said


def test_a_run_by_itself_is_never_called_stable():
    def line(losses, final_loss, probes=()):
        header = Header("trainer", settings(tiny_config(), ""), FACTS, init_loss=6.0)
        logs = Logs(header, [{"step": 1 + at, "loss": x} for at, x in enumerate(losses)], probes)
        return ending(final_loss, trouble(make_result(logs, "finished", final_loss), logs))

    calm, logits = [6 - step / 10 for step in range(40)], [[2650.2, 300.0, 3.0]]
    heads = {"max_logit": logits, "max_logit_capped": logits, "entropy": [[0, 0, 2]]}
    assert line(calm, 2.1) == "final loss 2.100"
    assert line(calm, 2.6) == "final loss 2.600, no better than a bigram model"
    assert line(calm, 2.1, [{"step": 40, "saturated": [[1, 1, 0]], **heads}]) == (
        "final loss 2.100, at risk: 2 of 3 heads collapsed by step 40 (max logit 2,650)"
    )
    assert line([*calm, math.nan], math.nan).startswith("diverged from step 41 (cause unknown): ")


def test_diagnose_gives_a_shared_note_once_and_last(tmp_path, capsys):
    for lr in (0.01, 0.1):
        folder = write_run(tmp_path, "none", lr, 3.8)
        folder.append(METRICS, [{"step": 21, "loss": math.nan}, {"step": 22, "loss": 3.8}])
        folder.write_result(Result(status="finished", final_loss=3.8, steps_done=22))
    assert run(["diagnose", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert (out + err).count("no finite loss") == 1
    assert out.splitlines()[-1].startswith("note: norm=none lr=0.01, norm=none lr=0.1: 1 step")


def test_a_command_gives_each_warning_once(capsys):
    for _ in range(2):
        begin_command()
        for _ in range(3):
            logging.getLogger("repro.sweep").warning("The same.")
        assert capsys.readouterr().err == "warning: The same.\n"
