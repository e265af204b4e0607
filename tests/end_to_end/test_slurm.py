"""The Slurm launchers on a real Slurm of one node, on loopback and without accounting.

Set REPRO_TEST_SLURM=1 to run them. They need slurmctld, slurmd, Slurm's commands and munged.
"""

import getpass
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
from helpers import REPRO, TINY, results, run_repro

pytestmark = pytest.mark.skipif(not os.environ.get("REPRO_TEST_SLURM"), reason="starts a Slurm")

SWEEP = ("train", "-m", *TINY, "norm=none,layernorm", "out_dir=out")
SLURM = (
    "hydra/launcher=slurm", "hydra.launcher.submit.gpus_per_node=null",
    "hydra.launcher.submit.cpus_per_task=1",
)  # fmt: skip


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def slurm_conf(home):
    user = getpass.getuser()
    settings = {
        "ClusterName": "repro",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={home}/munge",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home,
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "slurmd.pid",
        # No cgroups, and two CPUs whatever the machine has.
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "KillWait": 5,
        "NodeName": "node NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=2",
        "PartitionName": "all Nodes=node Default=YES",
    }
    return "".join(f"{key}={value}\n" for key, value in settings.items())


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def queue(*filters):
    return ask("squeue", "--noheader", "--array", "--format=%i", *filters)


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextmanager
def running(command, log):
    # A shell starts its background jobs deaf to Ctrl-C, and their children inherit that.
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with open(log, "w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, preexec_fn=hear_ctrl_c)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        # A socket's path must be short.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "slurm.conf").write_text(slurm_conf(home))
        (home / "key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={home}/munge", *files]
        stack.enter_context(running(munged, home / "munged.log"))
        until((home / "munge").exists, 30)
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            stack.enter_context(running(daemon, home / f"{daemon[0]}.log"))
        until(lambda: ask("sinfo", "--noheader", "--format=%T") == ["idle"], 60)
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    ask("scancel", "--partition=all")
    until(lambda: not queue())
    set_partition("UP")


def set_partition(state):
    subprocess.run(["scontrol", "update", "PartitionName=all", f"State={state}"], check=True)


def said(log):
    return Path(log).read_text()


@pytest.mark.parametrize(
    "launcher", [SLURM, ["hydra/launcher=submitit_slurm"]], ids=["slurm", "submitit_slurm"]
)
def test_after_ctrl_c_the_same_command_waits_for_the_jobs_in_the_queue(launcher):
    command = [*REPRO, *SWEEP, *launcher]
    set_partition("DOWN")  # it takes jobs, and starts none
    with running(command, "first") as first:
        until(lambda: "2 pending" in said("first"))
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
    jobs, every_job = queue(), queue("--states=all")
    with running(command, "second") as second:
        until(lambda: "2 pending" in said("second"))
        assert queue() == jobs
        set_partition("UP")
        assert second.wait(300) == 0, said("second")
    assert sorted(queue("--states=all")) == sorted(every_job)
    assert "running. Runs: 0 of 2 finished" in said("second")
    assert "warning" not in said("second").lower()

    run_repro(*SWEEP, "run.workers=1", "out_dir=here")
    losses = [{name: r["final_loss"] for name, r in results(d).items()} for d in ("out", "here")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_cancelled_jobs_end_the_wait_and_a_requeued_one_resumes():
    command = [*REPRO, *SWEEP, *SLURM, "norm=none,layernorm,l2", "train.steps=2000"]
    with running(command, "log") as process:
        until(lambda: sum(p.stat().st_size > 0 for p in Path().glob("out/*/*/metrics.jsonl")) == 2)
        cancelled, requeued = sorted(queue("--states=running"))
        ask("scancel", cancelled, *queue("--states=pending"))
        ask("scontrol", "requeue", requeued)
        until(lambda: queue("--states=pending") == [requeued])
        ask("scontrol", "update", f"JobId={requeued}", "StartTime=now")
        assert process.wait(400) == 1, said("log")
    (name,) = (name for name, r in results("out").items() if r["status"] == "finished")
    assert results("out")[name]["provenance"]["resumed_at"] > 0
    failures = said("log").partition("2 runs failed")[2]
    assert {run for run in os.listdir("out/runs") if run not in failures} == {name}
    assert "sacct" not in said("log")


def test_a_refused_submission_gives_slurms_reason():
    done = run_repro(*SWEEP, *SLURM, "hydra.launcher.submit.partition=nowhere", code=2)
    assert "nvalid partition" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_job_that_dies_before_it_trains_says_why():
    setup = "hydra.launcher.submit.setup=['echo no such module >&2','exit 1']"
    done = run_repro(*SWEEP, *SLURM, setup, code=1)
    assert done.stderr.count("no such module") == 2


def test_a_users_command_gets_a_job_for_each_run():
    script = "[print('step', at, 'loss', 2 + {lr} + 3 * 0.5**at) for at in range(60)]"
    run_repro(
        "train", "-m", "optim.lr=0.1,0.2", "out_dir=out", *SLURM, "--", REPRO[0], "-c", script
    )
    assert [result["final_loss"] for result in results("out").values()] == [2.1, 2.2]
