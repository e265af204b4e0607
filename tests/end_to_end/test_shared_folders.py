"""A folder from someone else writes nothing outside itself, and runs no code unasked."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run_repro
from test_compatibility import SWEEP, stamps

import repro
from repro.cli.main import run
from repro.errors import UserError

RUN = "tied/runs/" + next(ROOT.glob("tests/releases/0.2.0/tied/runs/none-lr3-*")).name
TRAIN = [*SWEEP[:-1], "optim.lr=3,5", "optim.min_lr=${optim.lr}", "out_dir=tied"]
CURE = ["cure", RUN, "--max-runs", "1"]

TALKER = """
import atexit, os, repro
open("imported", "w").close()
atexit.register(print, "at exit")
class Constant(repro.Schedule):
    def level(self, step, steps, warmup):
        print("by print"), os.write(1, b"by descriptor")
        return 1.0
"""


@pytest.fixture(autouse=True)
def sent(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/releases/0.2.0", tmp_path / "copy"))


@pytest.mark.parametrize(
    ("link", "command"),
    [
        ("tied/report", ["report", "tied"]),
        ("tied/report/.report.lock", TRAIN),
        ("tied/runs", TRAIN),
        (f"{RUN}/metrics.jsonl", TRAIN),
        ("tied/wandb.log", TRAIN),
        ("tied/hydra", TRAIN),
        ("tied/report", ["sync", "tied", "--mode", "offline"]),
        ("tied/runs", CURE),
        (RUN, CURE),
        (f"{RUN}/cures", CURE),
        (f"{RUN}/cures/runs", CURE),
    ],
    ids=lambda value: Path(value).name[:8] if isinstance(value, str) else value[0],
)
def test_no_write_follows_a_link_out_of_the_folder(link, command, capsys):
    link, target = Path(link), Path("elsewhere/target").absolute()
    target.parent.mkdir(), link.parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename(target)
    elif "." not in link.name:
        target.mkdir()
    link.symlink_to(target)
    before = stamps("elsewhere"), sorted(Path("elsewhere").rglob("*"))
    assert run(command) == 2
    assert f"{link.name} is a link to {target}" in capsys.readouterr().err
    assert (stamps("elsewhere"), sorted(Path("elsewhere").rglob("*"))) == before


def test_a_link_to_the_whole_folder_works_and_its_cache_path_is_not_used():
    Path("mine").symlink_to("tied")
    shutil.rmtree("cache")
    assert run(["cure", RUN.replace("tied", "mine"), "--max-runs", "1"]) == 0
    assert not Path("cache").exists()


def test_code_runs_only_with_config_dir_and_its_prints_stay_out_of_the_json(capsys, monkeypatch):
    Path("code").mkdir()
    Path("code/talker.py").write_text(TALKER)
    settings = [*SWEEP[2:-1], "optim.lr=3", "optim.schedule=talker.Constant", "out_dir=sent"]
    run_repro("train", "--config-dir", "code", *settings)
    os.remove("imported")
    (folder,) = Path("sent/runs").iterdir()

    monkeypatch.syspath_prepend("code")
    assert run(["cure", str(folder), "--dry-run"]) == 2
    assert "needs talker.Constant" in capsys.readouterr().err
    repro.load_model(folder)  # which needs no schedule
    with pytest.raises(UserError, match="is not a folder"):
        repro.load_model(folder, config_dir="nowhere")
    assert not Path("imported").exists()

    done = run_repro("cure", folder, "--json", "--max-runs", "1", "--config-dir", "code")
    assert len(json.loads(done.stdout)["trials"]) == 1
    assert all(words in done.stderr for words in ("by print", "by descriptor", "at exit"))
