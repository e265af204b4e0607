"""What the release stored still reports, and resumes without training again."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, read_strict_json, results

from repro.cli.main import run
from repro.curves.study import load_study

STORED = ROOT / "tests/version1"
SWEEP = (
    "train", "-m", "data=files", "data.path=text.txt", "run.cache_dir=cache", "model.width=4",
    "model.heads=1", "model.depth=1", "train.steps=20", "train.batch_size=4", "train.seq_len=8",
    "train.eval_tokens=64", "train.precision=fp32", "run.compile=false", "run.device=cpu",
    "run.workers=1", "optim.lr=1e-2,1e-1",
)  # fmt: skip


def stamps(folder):
    files = (p for p in Path(folder).rglob("*") if p.is_file() and not p.name.endswith(".lock"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.fixture(autouse=True)
def copy_whose_tokens_are_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    tokens = stamps("cache/tokens")
    yield
    assert stamps("cache/tokens").items() >= tokens.items()
    assert len(list(Path("cache/tokens").glob("*/train.bin"))) == 1


def test_a_finished_sweep_is_left_as_it_is_and_reports_as_it_did():
    before = stamps("finished/runs")
    assert run([*SWEEP, "norm=none,layernorm", "out_dir=finished"]) == 0
    assert stamps("finished/runs") == before
    curves = read_strict_json("finished/report/summary.json")["curves"]
    assert {curve["name"]: curve["sensitivity"] for curve in curves} == pytest.approx(
        {"none": 1.330, "layernorm": 1.356}, abs=5e-4
    )


@pytest.mark.parametrize(
    "command",
    [
        [*SWEEP, "norm=layernorm", "out_dir=interrupted"],
        ["train", *SWEEP[2:-1], "run.stack_file=stack.json"],
    ],
    ids=["the same command", "its stack file"],
)
def test_an_interrupted_sweep_resumes_to_the_losses_of_an_unbroken_one(command, monkeypatch):
    monkeypatch.setattr("repro.sweep.launcher.conclude", lambda *arguments: None)
    assert [r.status for r in load_study([Path("interrupted")]).runs] == ["interrupted"] * 2
    logs = {path: path.read_bytes() for path in Path("interrupted").glob("runs/*/*.jsonl")}
    assert run(command) == 0
    assert all(path.read_bytes().startswith(start) for path, start in logs.items())
    resumed, unbroken = results("interrupted"), results("finished")
    assert len(resumed) == 2
    for name, result in resumed.items():
        assert result["provenance"]["resumed_at"] == 11
        assert result["final_loss"] == pytest.approx(unbroken[name]["final_loss"], rel=1e-4)


def test_a_recorders_folder_reports_and_keeps_its_name():
    from repro import Recorder
    from repro.errors import UserError

    (curve,) = load_study([Path("recorded")]).curves
    assert curve.sensitivity.mean == pytest.approx(((2 - 2) + (3 - 2)) / 2)
    with pytest.raises(UserError, match="finished run"):
        Recorder("recorded", norm="mine", lr=0.1, size=1000, settings={"warmup": 10})
