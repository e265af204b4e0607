"""Waiting for Slurm, against stand-ins for sbatch and squeue."""

import os
import subprocess
import time

import pytest
from helpers import REPRO, TINY

from repro.analysis.status import read_status
from repro.store.records import Result
from repro.store.run_folder import find_runs

pytestmark = pytest.mark.slow

# As Slurm's, this squeue lists another cluster's jobs only on request, under a heading.
TOOLS = {
    "sbatch": 'echo "7 PENDING" >> queue; echo "Submitted batch job 7 on cluster gpu"',
    "squeue": 'echo >> asked; case "$*" in *--clusters=gpu*) echo "CLUSTER: gpu"; cat queue;; esac',
    "srun": "",
    "sacct": "",
}
SWEEP = "hydra/launcher=slurm", "+hydra.launcher.submit.additional_parameters.clusters=gpu"


def test_a_job_on_another_cluster_is_waited_for_also_when_it_is_requeued(tmp_path):
    for name, body in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [*REPRO, "train", "-m", *TINY, *SWEEP, "out_dir=out"]
    env, asked = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, tmp_path / "asked"
    for _ in range(2):
        asked.write_text("")
        with subprocess.Popen(command, cwd=tmp_path, env=env) as process:
            try:
                while len(asked.read_text()) < 3 and process.poll() is None:
                    time.sleep(0.1)
                assert process.poll() is None
                (folder,) = find_runs(tmp_path / "out")
                folder.append("metrics.jsonl", [{"step": 1, "loss": 5.0}])
                folder.write_result(Result(status="interrupted"))
                assert [run.state for run in read_status([folder]).runs] == ["waiting"]
            finally:
                process.terminate()
    assert (tmp_path / "queue").read_text() == "7 PENDING\n"
