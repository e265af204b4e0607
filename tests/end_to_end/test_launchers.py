"""Other launchers and sweepers, Hydra's job features, clusters, and an installed wheel."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import pytest
from helpers import ROOT, TINY, results, run_repro
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from repro.cli.main import run
from repro.config.compose import compose, make_loader
from repro.errors import Interrupted, RunsFailed
from repro.sweep.cluster import awaiting_every_job
from repro.sweep.hydra_app import run_job
from repro.sweep.in_job import reveal_gpus
from repro.sweep.local import LocalRunner
from repro.sweep.signals import stop_signals
from repro.sweep.waiting import Queue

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
    (tmp_path / "notes.py").write_text(
        "import os, pathlib, hydra.experimental.callback as hydras\n"
        "class Gpus(hydras.Callback):\n"
        "    def on_job_end(self, **_):\n"
        "        pathlib.Path('gpus').write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    done = run_repro(
        *SHORT, "norm=layernorm", f"hydra/launcher={launcher}", "out_dir=my out", "run.device=cpu",
        "+hydra.callbacks.gpus._target_=notes.Gpus",
        cwd=tmp_path, env={**os.environ, "CUDA_VISIBLE_DEVICES": "GPU-a,7"},
    )  # fmt: skip
    assert (tmp_path / "gpus").read_text() == "GPU-a,7"
    assert ("running. Runs: 0 of 2 finished" in done.stderr) == launcher.endswith("local")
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


class Recording(Callback):
    events: ClassVar[list] = []

    def on_job_start(self, config, **others):
        self.events.append(("start", config.hydra.job.num, config.seed))

    def on_job_end(self, config, job_return, **others):
        self.events.append(("end", job_return.cfg.seed, job_return.return_value))


def test_job_numbers_callbacks_and_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("repro.api.sweeps.publish", lambda *_, **__: None)
    callback = "+hydra.callbacks.mine._target_=test_launchers.Recording"
    sweep = ["optim.lr=1e-3,1e-2,1e-1", "seed=${hydra:job.num}", "hydra.sweeper.max_batch_size=2"]
    assert run(["train", "-m", *TINY, *sweep, callback, "run.workers=1", "out_dir=~/x"]) == 0
    assert os.listdir(tmp_path) == ["home"]
    loss = {r["seed"]: r["final_loss"] for r in results(tmp_path / "home/x").values()}
    assert Recording.events == [
        ("start", 0, 0), ("start", 1, 1), ("end", 0, loss[0]), ("end", 1, loss[1]),
        ("start", 2, 2), ("end", 2, loss[2]),
    ]  # fmt: skip


def test_an_optuna_search_outlives_a_non_finite_trial(tmp_path, monkeypatch, capsys):
    import optuna

    told, tell = {}, optuna.Study.tell

    def note(study, trial, values, state):
        told[trial.params["optim.lr"]] = values[0]
        return tell(study, trial, values, state)

    monkeypatch.setattr(optuna.Study, "tell", note)
    reports = []
    monkeypatch.setattr("repro.report.build.write_report", lambda *a, **_: reports.append(a))
    search = [
        "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_trials=8",
        "hydra.sweeper.n_jobs=4", "optim.lr=choice(1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,1e30)",
    ]  # fmt: skip
    assert run(["train", "-m", *TINY, *search, "run.workers=1", f"out_dir={tmp_path}"]) == 0
    by_lr = {result["lr"]: result for result in results(tmp_path).values()}
    assert (len(by_lr), by_lr[1e30]["final_loss"]) == (8, None)
    assert told == {lr: r["final_loss"] or r["init_loss"] for lr, r in by_lr.items()}
    assert f"best_value: {min(told.values())}" in capsys.readouterr().out
    assert [(len(study.runs), out) for study, out in reports] == [(8, tmp_path / "report")]


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "in a storage"])
def test_an_interrupted_search_resumes_and_a_finished_one_trains_nothing(
    tmp_path, monkeypatch, stored
):
    import optuna

    train, batches = LocalRunner.train, []

    def interrupt_the_second_batch(runner, cells):
        batches.append(sorted(cell.config.optim.lr for cell in cells))
        if len(batches) == 2:
            raise Interrupted(signal.SIGINT)
        train(runner, cells)

    monkeypatch.setattr(LocalRunner, "train", interrupt_the_second_batch)
    monkeypatch.setattr("repro.api.sweeps.publish", lambda *_, **__: None)
    storage = f"sqlite:///{tmp_path}/search.db"
    search = [
        "train", "-m", *TINY, "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=2", "run.workers=1",
        "optim.lr=tag(log,interval(1e-4,1e-1))", f"out_dir={tmp_path}",
        *[f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=s"] * stored,
    ]  # fmt: skip
    assert run([*search, "hydra.sweeper.n_trials=4"]) == 130
    for trials in (4, 4, 5):
        assert run([*search, f"hydra.sweeper.n_trials={trials}"]) == 0
        lrs = {result["lr"] for result in results(tmp_path).values()}
        assert len(lrs) == len(os.listdir(tmp_path / "runs")) == trials
        assert lrs >= {*batches[0], *batches[1]}
    if stored:
        complete = [t for t in optuna.load_study("s", storage).trials if t.value is not None]
        assert sorted(trial.params["optim.lr"] for trial in complete) == sorted(lrs)


@pytest.mark.parametrize("late", [False, True], ids=["during the step", "after the checkpoint"])
def test_a_preempted_job_is_requeued_after_its_checkpoint(monkeypatch, request, late):
    events = []

    def requeue(*arguments):
        events.append("requeue")
        sys.exit(-1)

    def train_job(config, is_whole_command):
        with stop_signals() as stop:
            stop.requested()
            for number in [signal.SIGTERM] + [signal.SIGUSR2] * (not late):
                signal.raise_signal(number)
            events.append("checkpoint")
            stop.stop_polling()

    previous = signal.signal(signal.SIGUSR2, requeue)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, previous))
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setattr("repro.sweep.launcher.train_job", train_job)
    composed = compose(make_loader(), [])
    HydraConfig.instance().set_config(composed)
    monkeypatch.setattr(time, "sleep", lambda seconds: signal.raise_signal(signal.SIGUSR2))
    with pytest.raises(SystemExit):
        run_job(composed)
    assert events == ["checkpoint", "requeue"]


def test_a_dead_job_does_not_end_the_wait_for_the_others(tmp_path):
    import submitit

    launcher = compose(make_loader(), ["hydra/launcher=submitit_local"]).hydra.launcher
    executor = submitit.AutoExecutor(tmp_path, cluster="local")
    commands = [["false"], ["sh", "-c", f"sleep 3; touch '{tmp_path}/done'; false"]]
    with pytest.raises(RunsFailed), awaiting_every_job(launcher, []):
        for job in executor.map_array(subprocess.check_call, commands):
            job.results()
    assert (tmp_path / "done").exists()


def test_local_jobs_that_ask_for_one_gpu_share_out_the_commands(monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
    monkeypatch.setenv("REPRO_VISIBLE_DEVICES", "4,6")
    for number, expected in enumerate("464"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # what submitit gives every job
        reveal_gpus(number)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_jobs_have_not_ended_just_because_squeue_fails(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'Unable to contact controller' >&2; exit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(Queue(0).states(["7_0", "7_1"])) == ["7_0", "7_1"]
