"""Sees the jobs that submitit runs through to their end, also those of an earlier command."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from omegaconf import DictConfig

from repro.errors import RunsFailed, UserError
from repro.files.writing import children
from repro.store.job_records import (
    Submission,
    read_submissions,
    remove_submission,
    write_submission,
)
from repro.sweep.in_job import COMMANDS_GPUS
from repro.sweep.machine import this_machine
from repro.sweep.planned import PlannedRun
from repro.sweep.signals import stop_signals
from repro.sweep.waiting import Queue, States, wait_for
from repro.text import listed

log = logging.getLogger(__name__)

# How long after a job's end its last files may take to show on this machine.
SHARED_DISK_SECONDS = 10.0


def is_slurm(launcher: DictConfig | None) -> bool:
    return launcher is not None and "Slurm" in launcher._target_


def _clusters(launcher: DictConfig) -> str | None:
    """Returns the clusters that sbatch submits to, if that is not the local one."""
    extra = launcher.get("additional_parameters") or {}
    return os.environ.get("SBATCH_CLUSTERS") or extra.get("clusters") or extra.get("cluster")


def await_earlier_jobs(launcher: DictConfig, cells: Sequence[PlannedRun]) -> None:
    """Waits for the jobs that an earlier command left in the queue for any of these runs."""
    if not is_slurm(launcher):
        return
    if not shutil.which("squeue"):
        raise UserError(
            "Slurm's commands are not on PATH. Run this on the cluster, or rehearse it here with "
            "hydra/launcher=slurm_local."
        )
    for out_dir in sorted({cell.out_dir for cell in cells}):
        for submission in read_submissions(out_dir):
            names = set(submission.runs)
            shared = [c for c in cells if c.out_dir == out_dir and c.folder.path.name in names]
            if all(cell.folder.result().is_finished for cell in shared):
                continue
            states = partial(
                Queue(submission.user_id, submission.clusters or _clusters(launcher)).states,
                submission.jobs,
            )
            if left := states():
                log.info("Waiting for an earlier command's job(s): %s.", listed(list(left)))
                wait_for(states, shared)
            remove_submission(out_dir, submission)


@contextmanager
def awaiting_every_job(
    launcher: DictConfig, by_job: Sequence[Sequence[PlannedRun]]
) -> Iterator[None]:
    """Takes over the wait for the jobs that Hydra's submitit launcher submits in this block.

    That launcher waits in silence, raises at the first dead job, and waits for ever on a Slurm
    without accounting. It has no public way to reach its jobs, so this wraps the call that submits
    them. `by_job` has the runs of each job, where they are known.
    """
    if "submitit" not in launcher._target_:
        yield
        return
    from submitit import AutoExecutor

    submit, cells = AutoExecutor.map_array, [cell for runs in by_job for cell in runs]

    def submit_and_wait(*arguments: Any) -> list[Any]:
        if is_slurm(launcher):
            jobs = _run_on_slurm(partial(submit, *arguments), by_job, _clusters(launcher))
        else:
            jobs = submit(*arguments)
            wait_for(lambda: {job.job_id: "running" for job in jobs if not job.done()}, cells)
        dead = [job for job in jobs if not _has_returned(job) or job.exception()]
        for job in jobs:
            _explain(job, job in dead)
        if dead:
            raise RunsFailed("A job did not return. The same command retries its runs.")
        return jobs

    every_gpu = ",".join(map(str, this_machine().gpu_free))
    os.environ[COMMANDS_GPUS] = os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu)
    AutoExecutor.map_array = submit_and_wait  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        AutoExecutor.map_array = submit  # type: ignore[method-assign]
        del os.environ[COMMANDS_GPUS]


def _run_on_slurm(
    submit: Callable[[], list[Any]], by_job: Sequence[Sequence[PlannedRun]], clusters: str | None
) -> list[Any]:
    """Submits the jobs, notes them in the sweep's folder, and returns them once all have ended."""
    from submitit.core.utils import FailedJobError

    cells = [cell for runs in by_job for cell in runs]
    out_dirs = {cell.out_dir for cell in cells}
    with stop_signals() as stop:
        stop.requested()  # so that Ctrl-C waits until the jobs are noted
        try:
            jobs = submit()
        except FailedJobError as error:
            raise UserError(f"Slurm did not take the jobs: {str(error).strip()}") from error
        ids = [job.job_id for job in jobs]
        submission = Submission(
            os.getuid(), ids, [cell.folder.path.name for cell in cells], clusters
        )
        for out_dir in out_dirs:
            write_submission(out_dir, submission)
        log.info(
            "Slurm has the jobs. They outlive this command, and `scancel %s%s` ends them.",
            f"--clusters={clusters} " if clusters else "",
            ids[0].partition("_")[0],
        )
        stop.stop_polling()
    queue = Queue(submission.user_id, clusters)

    def states() -> States:
        """Also takes the runs of ended jobs off the record, which `repro status` reads."""
        nonlocal submission
        left = queue.states([job.job_id for job in jobs if not _has_returned(job)])
        if left and len(by_job) == len(ids):
            queued = [own for job, own in zip(ids, by_job, strict=True) if job in left]
            runs = [cell.folder.path.name for own in queued for cell in own]
            if runs != submission.runs:
                submission = replace(submission, runs=runs)
                for out_dir in out_dirs:
                    write_submission(out_dir, submission)
        return left

    wait_for(states, cells)
    for out_dir in out_dirs:
        remove_submission(out_dir, submission)
    deadline = time.monotonic() + SHARED_DISK_SECONDS
    while not all(map(_has_returned, jobs)) and time.monotonic() < deadline:
        time.sleep(1)
    return jobs


def _explain(job: Any, is_dead: bool) -> None:
    """Logs why a job failed, unless the folders of its runs will say so."""
    if is_dead:
        last_lines = (job.stderr() or "").strip().splitlines()[-1:] or ["It left no message."]
        log.error("Job %s ended early (see %s): %s", job.job_id, job.paths.folder, *last_lines)
        return
    try:
        _ = job.results()[0].return_value  # Hydra raises the job's exception here
    except RunsFailed:
        pass
    except Exception as error:
        log.error("Job %s failed: %s", job.job_id, error)


def _has_returned(job: Any) -> bool:
    # Listing the folder refreshes what an NFS client knows of it.
    return job.paths.result_pickle in children(job.paths.folder)
