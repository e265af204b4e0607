"""`repro status`: what it makes of a sweep's files, and the time left that a trainer stores."""

import gc
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from helpers import REPRO, TINY, write_run

import repro
from repro.cli.main import run
from repro.store.activity import PREFIX, Activity, read_activities, take_over, write_activity
from repro.store.job_records import Submission, write_submission
from repro.store.records import Facts, Result
from repro.store.run_folder import METRICS, PROBES, RunFolder
from repro.sweep import heartbeat, progress
from repro.sweep.pace import StackPace, time_left


@pytest.fixture
def status(tmp_path, capsys):
    def ask(*options):
        capsys.readouterr()
        assert run(["status", str(tmp_path), *options]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if options else text

    return ask


def states(status):
    return [each["state"] for each in status("--json")["runs"]]


def unfinished(root, *lrs):
    planned = {"train.steps": 100}
    return [write_run(root, "none", lr, None, status="unfinished", **planned) for lr in lrs]


def age(root, seconds):
    """Moves everything that was written into the past."""
    for path in root.glob(f"{PREFIX}*"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {k: stored[k] - seconds for k in ("began", "written")}))
    for path in root.rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@pytest.mark.slow
def test_a_real_sweep_is_live_until_it_is_killed_and_then_resumes(tmp_path, status):
    sweep = ["train", "-m", *TINY, "train.steps=1e6", "optim.lr=0.01,0.02", f"out_dir={tmp_path}"]
    with subprocess.Popen([*REPRO, *sweep, "run.workers=1", "run.stack_size=1"]) as process:
        try:
            while not any(a.run_seconds_left for a in read_activities(tmp_path)):
                assert process.poll() is None
                time.sleep(0.2)
            found = status("--json")
        finally:
            process.kill()
    live, waiting = found["runs"]
    assert (live["state"], live["label"], waiting["state"]) == (
        "training", "norm=none lr=0.01", "waiting",
    )  # fmt: skip
    assert live["step"] > 0 and 0 < live["loss"] < 7
    assert found["seconds_left"] == pytest.approx(2 * live["seconds_left"], rel=0.01)
    assert states(status) == ["stopped", "not started"]
    assert "left" not in status() and "repeat the command" in status()
    take_over(tmp_path, again := Activity("trainer", [live["name"], waiting["name"]]))
    assert [activity.id for activity in read_activities(tmp_path)] == [again.id]


def test_a_sweep_logs_plain_progress_lines_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.0)
    assert run(["train", *TINY, "train.steps=40", f"out_dir={tmp_path}"]) == 0
    said = capsys.readouterr().err
    assert "\nRuns: 0 of 1 finished, 1 training; " in said
    assert said.replace("\n", "").isprintable()
    assert sorted(os.listdir(tmp_path)) == [".sweep.lock", "runs", "sweep.json"]


def test_it_imports_no_torch_writes_nothing_and_reads_past_half_written_files(tmp_path):
    (folder,) = unfinished(tmp_path, 0.1)
    write_activity(tmp_path, Activity("trainer", ["0000"], begun={"0000": "training"}))
    (tmp_path / f"{PREFIX}torn.json").write_text('{"format": 1, "role": "tra')
    (folder.path / "result.json").write_text('{"format": 1, "status": "fini')
    for log in (METRICS, PROBES):
        with (folder.path / log).open("a") as stream:
            stream.write('{"step": 21, "lo')
    before = {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}
    code = "import sys, repro.cli.main as m; m.run(sys.argv[1:]); assert 'torch' not in sys.modules"
    text = subprocess.check_output([sys.executable, "-c", code, "status", tmp_path], text=True)
    assert "norm=none lr=0.1  training  20 of 100  4.000" in text
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}


@pytest.mark.parametrize("size", [1, 30, 100, 10**6])
def test_the_ends_of_a_log_are_whole_records_in_order(tmp_path, size):
    folder = RunFolder(tmp_path)
    folder.append(METRICS, [{"step": step, "loss": 1.5} for step in range(50)])
    steps = [record["step"] for record in folder.read_ends(METRICS, size, first=2)]
    assert steps[:2] == [0, 1] and steps[2:] == list(range(steps[2], 50))
    assert (len(steps) == 50) == (size == 10**6)


def test_a_live_run_shows_its_signs(tmp_path, status):
    (folder,) = unfinished(tmp_path, 0.1)
    folder.write_header(replace(folder.header(), facts=Facts(head_dim=32, seq_len=64)))
    heads = {"max_logit": [[2650.0, 3]], "max_logit_capped": [[2650.0, 3]], "saturated": [[1, 0]]}
    folder.append(PROBES, [{"step": 20, **heads}])
    folder.append(METRICS, [{"step": step, "loss": 4 + 5 * (step > 50)} for step in range(21, 60)])
    assert status("--json")["runs"][0]["signs"] == (
        "the loss jumped from 4 to 9 at step 51; "
        "1 of 2 heads collapsed by step 20 (max logit 2,650)"
    )


def test_another_hosts_run_is_live_while_it_keeps_writing(tmp_path, status):
    unfinished(tmp_path, 0.1, 0.2)
    begun = {"0000": "compiling"}
    job = Activity("trainer", ["0000", "0001"], begun=begun, host="node", pid=2**22 + 1)
    write_activity(tmp_path, replace(job, seconds_left=600, is_lower_bound=False))
    age(tmp_path, 60)
    assert states(status) == ["compiling", "waiting"]
    assert status("--json")["seconds_left"] == pytest.approx(540, abs=50)
    age(tmp_path, 70)
    assert (states(status), status("--json")["seconds_left"]) == (["stopped"] * 2, None)


def test_slurms_jobs_give_a_time_left_only_once_all_have_begun(tmp_path, status):
    def start(name, seconds):
        job = Activity("trainer", [name], False, {name: "training"}, {}, seconds, False, host="a")
        write_activity(tmp_path, job)
        found = status("--json")
        return found["seconds_left"], found["seconds_left_at_least"]

    first, _ = unfinished(tmp_path, 0.1, 0.2)
    first.write_result(Result(status="failed", error="The last attempt's."))
    age(tmp_path, 1000)
    write_submission(tmp_path, Submission(0, ["7_0", "7_1"], ["0000", "0001"]))
    assert states(status) == ["submitted"] * 2 and "squeue" in status()
    write_activity(tmp_path, Activity("command", ["0000", "0001"]))
    assert states(status) == ["waiting"] * 2
    assert start("0000", 5000) == (None, pytest.approx(5000, abs=60))
    assert start("0001", 9000) == (pytest.approx(9000, abs=60), None)
    write_activity(tmp_path, Activity("command", [], adds_runs=True))
    assert "at least 2.5 h left. The search may add more." in status()
    assert start("0001", 9000) == (None, None)  # two processes claim one run


def test_a_run_that_fails_while_its_sweep_goes_on_shows_its_error(tmp_path, status):
    (folder,) = unfinished(tmp_path, 0.1)
    write_activity(tmp_path, Activity("trainer", ["0000"], begun={"0000": "training"}))
    age(tmp_path, 1)
    folder.write_result(Result(status="failed", error="ValueError: no"))
    assert "failed at step 20 of 100" in (text := status())
    assert f"ValueError: no\n  {folder.traceback_path}" in text


def test_a_recorders_run_is_live_only_while_its_recorder_is(tmp_path, status):
    dropped, kept = (repro.Recorder(tmp_path, norm="mine", lr=lr) for lr in (0.1, 0.2))
    dropped.step(1, 3.0)
    assert states(status) == ["training", "starting"]
    kept.step(1, 3.0)
    del dropped
    gc.collect()
    assert states(status) == ["stopped", "training"] and "same Recorder arguments" in status()
    kept.finish(2.5)
    assert "norm=mine lr=0.2: final loss 2.500\n" in status()


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert [run(["status", str(path)]) for path in (tmp_path, tmp_path / "none")] == [2, 2]
    assert capsys.readouterr().err.count("Name a sweep's out_dir") == 2


def stack(name, flops=1, taken=None, startup=0.0, reached=0, step_seconds=0.1):
    """A stack of one run of 1,000 steps, which has been played forward to `reached`."""
    pace = StackPace([name], 1000, flops, name, compiles=True)
    if taken is not None:
        pace.note(name, 0, taken)
        for step in range(10, reached + 1, 10):
            pace.note(name, step, taken + startup + (step - 10) * step_seconds)
    return pace


def test_the_time_left_follows_the_queue_and_the_workers():
    stacks = [stack("a", taken=0, reached=500), stack("b", taken=0, reached=500), stack("c")]
    assert time_left(stacks, 2, now=49) == (pytest.approx(50 + 100), False)
    assert time_left([stacks[0], stack("b"), stack("c")], 1, 49) == (pytest.approx(250), False)


def test_a_run_is_still_live_while_it_is_validated_after_its_last_step():
    assert stack("a", taken=0, reached=1000).phases() == {"a": "training"}


def test_what_has_not_been_timed_makes_the_time_left_a_lower_bound():
    first = stack("a", taken=0, reached=500)
    assert time_left([first, stack("larger", flops=8)], 1, 49) == (pytest.approx(50), True)
    assert time_left([stack("a", taken=0)], 1, 30) == (0, True)
    slow = stack("a", taken=0, startup=200, reached=1000)
    assert time_left([slow, stack("b")], 1, 300) == (pytest.approx(100), True)
    # The second stack has shown how long compiling takes from now on.
    second = stack("b", taken=300, startup=20, reached=500)
    assert time_left([slow, second, stack("c")], 1, 369) == (pytest.approx(50 + 120), False)
    first.note("a", 200, now=50)  # it crashed, and starts again from a checkpoint
    assert time_left([first], 1, 50) == (0, True)
