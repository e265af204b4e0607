"""Other launchers, and an installed wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, results, run_repro

from repro.commands.cli import run

SMOKE = ("train", "-m", "experiment=smoke")
# Short and gentle: at a high LR, rounding differences grow without bound.
SHORT = (*SMOKE, "train.steps=20", "optim.lr=1e-3,1e-2", "train.eval_tokens=256")


@pytest.fixture(scope="module")
def short_results(tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("stack")
    assert run([*SHORT, "run.workers=1", f"out_dir={out_dir}"]) == 0
    return results(out_dir)


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local", "slurm_local"])
def test_other_launchers_give_the_same_results(tmp_path, short_results, launcher):
    run_repro(
        *SHORT, "norm=layernorm", f"hydra/launcher={launcher}", "out_dir=my out", cwd=tmp_path
    )
    stored = results(tmp_path / "my out")
    assert len(stored) == 2
    for name, result in stored.items():
        assert result["final_loss"] == pytest.approx(short_results[name]["final_loss"], rel=1e-5)
        assert result["provenance"]["stack_size"] == (2 if launcher == "slurm_local" else 1)
    assert (tmp_path / "my out/report/index.html").exists()


def test_a_wheel_built_from_a_git_url_runs_from_another_folder(tmp_path):
    """pip builds the wheel from the committed tree. The dependencies are this environment's."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    pip = [sys.executable, "-m", "pip", "-qq"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    # -S leaves out the editable install, which would hide a file that the wheel lacks.
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(pytest.__file__).parents[1])])
    command = [sys.executable, "-S", tmp_path / "site/bin/repro", *SHORT, "run.workers=1"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, check=True)
    assert {r["provenance"]["commit"] for r in results(tmp_path / "outputs/smoke").values()} == {
        None
    }
    assert (tmp_path / "outputs/smoke/report/index.html").exists()
