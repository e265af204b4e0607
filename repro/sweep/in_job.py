"""What a job that submitit runs does before and after training. It must not import torch."""

import logging
import os
import signal
import sys
import time

from repro.errors import Interrupted

log = logging.getLogger(__name__)

# Slurm itself kills a job that it has cancelled, or whose grace time is over.
REQUEUE_WAIT_SECONDS = {"slurm": 3600.0, "local": 30.0}
COMMANDS_GPUS = "REPRO_VISIBLE_DEVICES"
"""The variable in which the command hands its GPUs on."""


def end_interrupted_job(stop: Interrupted) -> None:
    """Returns only outside submitit, where there is a command line above the job."""
    if executor := os.environ.get("SUBMITIT_EXECUTOR"):
        if stop.signal_number == signal.SIGTERM:
            # Preemption starts with SIGTERM. submitit requeues and exits on a signal that follows.
            log.info("Checkpointed. Waiting to be requeued.")
            time.sleep(REQUEUE_WAIT_SECONDS.get(executor, 0))
        sys.exit(128 + stop.signal_number)


def reveal_gpus(job_number: int) -> None:
    """Gives a job of submitit's local executor the command's GPUs. Call it before torch loads.

    submitit hides them all, or for `gpus_per_node=n` shows the machine's first n to every job.
    """
    if os.environ.get("SUBMITIT_EXECUTOR") != "local" or COMMANDS_GPUS not in os.environ:
        return
    gpus = os.environ[COMMANDS_GPUS].split(",")
    if asked := os.environ.get("CUDA_VISIBLE_DEVICES"):
        count = min(len(asked.split(",")), len(gpus))
        gpus = [gpus[(job_number * count + at) % len(gpus)] for at in range(count)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
