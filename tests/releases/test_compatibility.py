"""What each release stored still reports, and resumes without training again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, read_strict_json, results, run_repro

import repro
from repro.cli.main import run
from repro.curves.study import load_study
from repro.store.checkpoint import read_snapshot
from repro.store.run_folder import RunFolder, find_runs
from repro.store.wandb_files import (
    Destination,
    arrived_summary,
    known_id,
    mark_rejected,
    read_destination,
)
from repro.tracking.client import Client
from repro.tracking.follower import Follower

STORED = ROOT / "tests/releases"
SWEEP = (
    "train", "-m", "data=files", "data.path=text.txt", "run.cache_dir=cache", "model.width=4",
    "model.heads=1", "model.depth=1", "train.steps=20", "train.batch_size=4", "train.seq_len=8",
    "train.eval_tokens=64", "train.precision=fp32", "run.compile=false", "run.device=cpu",
    "run.workers=1", "optim.lr=1e-2,1e-1",
)  # fmt: skip


def stamps(folder):
    files = (p for p in Path(folder).rglob("*") if p.is_file() and not p.name.endswith(".lock"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0", "0.3.0"])
def release(request, tmp_path, monkeypatch):
    """Works in a copy of the release's files, and checks that its token cache is left alone."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    tokens = stamps("cache/tokens")
    yield
    assert stamps("cache/tokens").items() >= tokens.items()
    assert len({path.read_bytes() for path in Path("cache/tokens").glob("*/train.bin")}) == 1


@pytest.mark.slow
def test_a_finished_sweep_is_left_as_it_is_and_reports_as_it_did():
    before = stamps("finished/runs")
    assert run([*SWEEP, "norm=none,layernorm", "out_dir=finished"]) == 0
    assert stamps("finished/runs") == before
    assert {judged.origin for judged in load_study([Path("finished")]).runs} == {"trainer"}
    curves = read_strict_json("finished/report/summary.json")["curves"]
    assert {curve["name"]: curve["sensitivity"] for curve in curves} == pytest.approx(
        {"none": 1.330, "layernorm": 1.356}, abs=5e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        [*SWEEP, "norm=layernorm", "out_dir=interrupted"],
        ["train", *SWEEP[2:-1], "run.stack_file=stack.json"],
    ],
    ids=["the same command", "its stack file"],
)
def test_an_interrupted_sweep_resumes_to_the_losses_of_an_unbroken_one(command, monkeypatch):
    monkeypatch.setattr("repro.api.sweeps.publish", lambda *_, **__: None)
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
    assert {judged.origin for judged in curve.runs} == {"recorder"}
    with pytest.raises(UserError, match="finished run"):
        Recorder("recorded", norm="mine", lr=0.1, size=1000, settings={"warmup": 10})


def test_runs_with_a_wandb_receipt_are_not_sent_again():
    def is_done(folder, project):
        to = Destination("offline", project, "finished")
        return Follower(folder, to, Client(Path("finished")), live=True).done

    folders = find_runs(Path("finished"))
    assert [is_done(folder, "repro") for folder in folders] == [True] * 4
    assert not is_done(folders[0], "other")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)
def test_a_sweep_with_a_tied_setting_keeps_its_curve_and_can_be_extended():
    (curve,) = load_study([Path("tied")]).curves
    assert (curve.lrs, curve.sensitivity.mean) == ([0.1, 3], pytest.approx(2.036, abs=5e-4))
    before = stamps("tied/runs")
    assert run([*SWEEP[:-1], "optim.lr=1,3", "optim.min_lr=${optim.lr}", "out_dir=tied"]) == 0
    assert stamps("tied/runs").items() >= before.items()
    assert [curve.lrs for curve in load_study([Path("tied")]).curves] == [[0.1, 1, 3]]
    assert "cure: attention logit growth" in Path("tied/report/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)
def test_a_cure_goes_on_without_training_its_trials_again():
    (failed,) = Path("tied/runs").glob("none-lr3-*")
    before, stored = stamps(failed / "cures"), read_strict_json(failed / "cure.json")
    assert run(["cure", str(failed), "--max-runs", "1"]) == 0
    assert stamps(failed / "cures").items() >= before.items()
    now = read_strict_json(failed / "cure.json")
    assert len(now["trials"]) == len(stored["trials"]) + 1
    assert all(trial in now["trials"] for trial in stored["trials"])
    assert read_snapshot(RunFolder(failed), 1).keys() >= {"params", "second_moment"}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_a_torch_optimiser_resumes_with_its_guard_and_its_heads():
    options = "optim.name=torch.optim.RMSprop", "optim.skip_steps=true", "probe.each_step=true"
    assert run([*SWEEP, *options, "out_dir=torch_interrupted"]) == 0
    for name, unbroken in results("torch_finished").items():
        resumed = results("torch_interrupted")[name]
        assert resumed["provenance"]["resumed_at"] == 11
        assert resumed["final_loss"] == pytest.approx(unbroken["final_loss"], rel=1e-4)
        maps = [repro.load_head_maps(f"torch_{x}/runs/{name}") for x in ("interrupted", "finished")]
        assert maps[0]["max_logit"] == pytest.approx(maps[1]["max_logit"], rel=1e-2)


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_a_search_gives_its_answer_again_without_training(capsys):
    before, (stored,) = (
        stamps("searched/runs"),
        read_strict_json("searched/hydra/search.json")["answers"],
    )
    options = "--tolerance", "2", "out_dir=searched", "probe.enabled=false", "--json"
    assert run(["search", *SWEEP[2:-1], *options]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["reused"], stamps("searched/runs")) == (stored["runs"], before)
    for key in ("name", "labels", "outcome", "runs", "best_lr", "best_loss", "max_usable_lr"):
        assert found[key] == pytest.approx(stored[key])


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_runs_with_code_of_the_users_are_reused():
    before, code = results("own/sweep"), Path("own/code")
    for overrides in (
        "norm=scaled",
        "arch=custom arch.factory=stored_model.build",
        "arch.block=stored_block.Extra optim.mup_base_width=null,2",
        "optim.name=stored_optimizer.build",
    ):
        own = overrides.split()
        settings = [x for x in SWEEP[:-1] if not x.startswith("train.steps")]
        said = run_repro(*settings, "train.steps=3", *own, "out_dir=own/sweep", "-cd", code).stderr
        assert re.search(r"(\d) runs?, \1 already finished", said)
    assert results("own/sweep") == before


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_wandbs_three_files_become_one_and_lose_nothing():
    folder, to = find_runs(Path("finished"))[0].path, Destination("offline", "repro", "finished")
    (run_id,) = read_strict_json(folder / "wandb_ids.json")["ids"].values()
    mark_rejected(folder, "other", True)
    assert [path.name for path in folder.glob("wandb*")] == ["wandb.json"]
    assert (known_id(folder, to), read_destination(folder)["group"]) == (run_id, "finished")
    assert arrived_summary(folder, to) == RunFolder(folder).result().summary()
