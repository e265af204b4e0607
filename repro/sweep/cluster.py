"""Requeues and waits for the jobs that submitit runs."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig

from repro.errors import Interrupted, RunsFailed

log = logging.getLogger(__name__)

# Slurm itself kills a job that it has cancelled, or whose grace time is over.
REQUEUE_WAIT_SECONDS = {"slurm": 3600.0, "local": 30.0}


def end_interrupted_job(stop: Interrupted) -> None:
    """Returns only outside submitit, where there is a command line above the job."""
    if executor := os.environ.get("SUBMITIT_EXECUTOR"):
        if stop.signal_number == signal.SIGTERM:
            # Preemption starts with SIGTERM. submitit requeues and exits on a signal that follows.
            log.info("Checkpointed. Waiting to be requeued.")
            time.sleep(REQUEUE_WAIT_SECONDS.get(executor, 0))
        sys.exit(128 + stop.signal_number)


@contextmanager
def awaiting_every_job(launcher: DictConfig) -> Iterator[None]:
    """Waits for the other jobs after one has died.

    Hydra's launcher raises at the first dead job and has no public way to reach the others, so this
    wraps the call that submits them.
    """
    if "submitit" not in launcher._target_:
        yield
        return
    from submitit import AutoExecutor
    from submitit.core.utils import FailedJobError, UncompletedJobError

    jobs: list[Any] = []
    submit = AutoExecutor.map_array

    def submit_and_note(*arguments: Any) -> list[Any]:
        jobs[:] = submit(*arguments)
        return list(jobs)

    AutoExecutor.map_array = submit_and_note  # type: ignore[method-assign, assignment]
    try:
        yield
    except (FailedJobError, UncompletedJobError) as error:
        log.error("A job did not return: %s", error)
        if running := [job for job in jobs if not job.done()]:
            log.info("Waiting for the %d other job(s).", len(running))
        for job in running:
            job.wait()
        raise RunsFailed("A job did not return. The same command retries its runs.") from error
    finally:
        AutoExecutor.map_array = submit  # type: ignore[method-assign]
