"""Whatever befalls a sweep, it ends with the logs of an unbroken one, bit for bit.

REPRO_TEST_KILLS=20 gives the long form, and REPRO_TEST_OVERRIDES=run.compile=true a compiled one.
"""

import errno
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import REPRO, results, run_repro

from repro.cli.main import run
from repro.errors import Interrupted
from repro.store.checkpoint import load_checkpoint, save_checkpoint
from repro.store.run_folder import RunFolder, find_runs
from repro.sweep.run_log import FolderLog

KILLS = int(os.environ.get("REPRO_TEST_KILLS", "3"))
SWEEP = (
    "train", "-m", "experiment=smoke", "norm=layernorm,sigma_reparam", "optim.lr=1e-2,3e-1",
    f"train.steps={100 * KILLS}", "train.eval_tokens=256", "run.checkpoint_seconds=0.1",
    "run.workers=2", *os.environ.get("REPRO_TEST_OVERRIDES", "").split(),
)  # fmt: skip
ONE_STACK = (
    "train", "-m", "experiment=smoke", "norm=layernorm", "optim.lr=1e-2,1e-1,3e-1",
    "model.width=16", "train.steps=25", "train.eval_tokens=256", "run.checkpoint_seconds=0",
    "run.workers=1",
)  # fmt: skip


def record(out_dir):
    logs = {
        str(path.relative_to(out_dir)): path.read_bytes() for path in out_dir.glob("runs/*/*.jsonl")
    }
    return logs, {name: {**result, "provenance": None} for name, result in results(out_dir).items()}


def finished_at(out_dir):
    names = [name for name, result in results(out_dir).items() if result["status"] == "finished"]
    return {name: (out_dir / "runs" / name / "result.json").stat().st_mtime_ns for name in names}


def start(*arguments, **options):
    return psutil.Popen(
        [*REPRO, *arguments],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


def wait_for_training(process, out_dir):
    def newest():
        return max(
            (
                path.stat().st_mtime_ns
                for path in out_dir.glob("runs/*/metrics.jsonl")
                if path.stat().st_size
            ),
            default=0,
        )

    before = newest()
    while process.poll() is None and newest() == before:
        time.sleep(0.01)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Two commands at once share this folder, which must not show in it either."""
    out_dir = tmp_path_factory.mktemp("unbroken")
    twins = [start(*SWEEP, f"out_dir={out_dir}") for _ in range(2)]
    sizes = {}
    while any(twin.poll() is None for twin in twins):  # to train a run again would cut its log
        for path in out_dir.glob("runs/*/metrics.jsonl"):
            before, sizes[path] = sizes.get(path, 0), path.stat().st_size
            assert before <= sizes[path]
        time.sleep(0.01)
    logs = b"".join(twin.communicate()[1] for twin in twins)
    assert [twin.returncode for twin in twins] == [0, 0], logs
    assert len(sizes) == 4
    return record(out_dir)


def test_kills_at_random_moments(tmp_path, unbroken):
    chance, kept = random.Random(0), {}
    kinds = [
        (signal.SIGTERM, False),
        (signal.SIGKILL, True),
        (signal.SIGINT, True),
        (signal.SIGKILL, False),
    ]
    for attempt in range(KILLS):
        number, whole_group = kinds[attempt % len(kinds)]
        process = start(
            *SWEEP,
            f"out_dir={tmp_path}",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        if attempt % 5 == 4:
            time.sleep(chance.uniform(1, 4))
        else:
            wait_for_training(process, tmp_path)
            time.sleep(chance.uniform(0, 0.3))
        (os.killpg if whole_group else os.kill)(process.pid, number)
        # The pipe closes only when the workers have gone too.
        errors = process.communicate(timeout=60)[1]
        assert process.returncode in (-number, 128 + number), errors
        if number != signal.SIGKILL and attempt % 5 != 4:
            assert b"Traceback" not in errors
            assert "interrupted" in [result["status"] for result in results(tmp_path).values()]
        assert kept.items() <= (kept := finished_at(tmp_path)).items()
    run_repro(*SWEEP, f"out_dir={tmp_path}")
    assert record(tmp_path) == unbroken
    assert any(result["provenance"]["resumed_at"] for result in results(tmp_path).values())
    assert not list(tmp_path.glob("runs/*/*checkpoint*"))


@pytest.fixture(scope="module", autouse=True)
def no_report():
    """Drawing it would take longer than the training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("repro.api.sweeps.publish", lambda *_, **__: None)
        yield


@pytest.fixture(scope="module")
def whole_stack(tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("whole")
    assert run([*ONE_STACK, f"out_dir={out_dir}"]) == 0
    return record(out_dir)


def test_damage_sends_each_run_back_only_as_far_as_it_must(tmp_path, whole_stack, monkeypatch):
    checkpoint = FolderLog.checkpoint

    def stop_at_step_14(self, step, arrays):
        if step == 14:
            raise Interrupted(signal.SIGTERM)
        checkpoint(self, step, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(FolderLog, "checkpoint", stop_at_step_14)
        assert run([*ONE_STACK, f"out_dir={tmp_path}"]) == 143
    flipped, torn, wrecked = sorted(tmp_path.glob("runs/*"))
    damaged = bytearray((flipped / "checkpoint-000000013.npz").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (flipped / "checkpoint-000000013.npz").write_bytes(damaged)
    (torn / "metrics.jsonl").write_bytes((torn / "metrics.jsonl").read_bytes()[:-9])
    for path in [*wrecked.glob("checkpoint-*"), wrecked / "result.json"]:
        path.write_bytes(path.read_bytes()[:50])

    assert run([*ONE_STACK, f"out_dir={tmp_path}"]) == 0
    assert record(tmp_path) == whole_stack
    assert [result["provenance"]["resumed_at"] for result in results(tmp_path).values()] == [
        12,
        13,
        None,
    ]


def test_a_full_disk_loses_nothing_and_a_wider_grid_runs_only_its_new_cells(tmp_path, whole_stack):
    assert run([*ONE_STACK, "optim.lr=1e-2,1e-1", f"out_dir={tmp_path}"]) == 0
    first = finished_at(tmp_path)
    process = start(
        *ONE_STACK,
        f"out_dir={tmp_path}",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    errors = process.communicate()[1].decode()
    assert (process.returncode, "1 run failed" in errors, "Traceback" in errors) == (
        1,
        True,
        False,
    ), errors

    assert run([*ONE_STACK, "run.keep_checkpoints=true", f"out_dir={tmp_path}"]) == 0
    assert record(tmp_path) == whole_stack
    assert first.items() < finished_at(tmp_path).items()
    (kept,) = tmp_path.glob("runs/*/checkpoint-*")
    assert load_checkpoint(RunFolder(kept.parent), before_step=99).step == 25


def test_a_checkpoint_that_cannot_be_read_just_now_is_kept(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    for step in (1, 2):
        save_checkpoint(folder, step, {"weights": np.arange(3)})
    for method in ("open", "iterdir"):
        real = getattr(Path, method)

        def stale(path, *arguments, real=real, **options):
            if path.suffix != ".jsonl":
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(path, *arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
            patch.setattr(Path, method, stale)
            load_checkpoint(folder, before_step=9)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def test_a_checkpoint_with_any_byte_damaged_is_dropped_or_read_right(tmp_path):
    folder, chance = RunFolder(tmp_path), random.Random(0)
    save_checkpoint(folder, 1, {"weights": np.arange(3), "moments": np.ones(2)})
    (path,) = tmp_path.glob("checkpoint-*")
    whole = path.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        if saved := load_checkpoint(folder, before_step=9):
            arrays = {name: array.tolist() for name, array in saved.arrays.items()}
            assert (saved.step, arrays) == (1, {"weights": [0, 1, 2], "moments": [1, 1]})


def test_a_lost_run_json_is_repaired_or_its_run_trains_again(tmp_path, whole_stack, caplog):
    command = [*ONE_STACK, "run.checkpoint_seconds=60", f"out_dir={tmp_path}"]
    assert run([*command, "run.keep_checkpoints=true"]) == 0
    finished, killed, _ = sorted(tmp_path.glob("runs/*"))
    headers = {path: path.read_bytes() for path in tmp_path.glob("runs/*/run.json")}
    for path in (finished / "run.json", killed / "run.json", killed / "result.json"):
        path.unlink()
    assert [folder.header() is None for folder in find_runs(tmp_path)] == [True, True, False]
    kept = finished_at(tmp_path)

    assert run(command) == 0
    assert record(tmp_path) == whole_stack
    assert {path: path.read_bytes() for path in headers} == headers
    assert kept.items() < finished_at(tmp_path).items()
    assert f"{finished.name} had lost its run.json" in caplog.text
    assert f"{killed.name} has lost its run.json" in caplog.text
