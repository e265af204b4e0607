"""What a sweep folder remembers about the Slurm jobs that were submitted for it."""

from dataclasses import dataclass
from pathlib import Path

from repro.files.writing import children, read_json, write_json

JOBS, JOBS_FORMAT = "hydra/jobs", 1


@dataclass(frozen=True)
class Submission:
    """The jobs of one call to `sbatch`, and the names of the runs that they train."""

    user_id: int
    jobs: list[str]
    runs: list[str]


def write_submission(out_dir: Path, submission: Submission) -> None:
    (out_dir / JOBS).mkdir(parents=True, exist_ok=True)
    write_json(_path(out_dir, submission), {"format": JOBS_FORMAT, **vars(submission)})


def read_submissions(out_dir: Path) -> list[Submission]:
    stored = (read_json(path, JOBS_FORMAT) for path in children(out_dir / JOBS))
    return [Submission(s["user_id"], s["jobs"], s["runs"]) for s in stored if s]


def remove_submission(out_dir: Path, submission: Submission) -> None:
    _path(out_dir, submission).unlink(missing_ok=True)


def _path(out_dir: Path, submission: Submission) -> Path:
    return out_dir / JOBS / f"{submission.jobs[0]}.json"
