"""What a sweep folder remembers about the Slurm jobs that were submitted for it."""

from contextlib import suppress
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
    clusters: str | None = None


def write_submission(out_dir: Path, submission: Submission) -> None:
    (out_dir / JOBS).mkdir(parents=True, exist_ok=True)
    write_json(_path(out_dir, submission), {"format": JOBS_FORMAT, **vars(submission)})


def read_submissions(out_dir: Path) -> list[Submission]:
    stored = (read_json(path, JOBS_FORMAT) for path in children(out_dir / JOBS))
    return [Submission(s["user_id"], s["jobs"], s["runs"], s.get("clusters")) for s in stored if s]


def submitted_runs(out_dir: Path) -> dict[str, float]:
    """Returns when each run was last submitted, by the name of its folder."""
    times: dict[str, float] = {}
    for submission in read_submissions(out_dir):
        with suppress(FileNotFoundError):
            at = _path(out_dir, submission).stat().st_mtime
            times |= {run: max(at, times.get(run, 0.0)) for run in submission.runs}
    return times


def remove_submission(out_dir: Path, submission: Submission) -> None:
    _path(out_dir, submission).unlink(missing_ok=True)


def _path(out_dir: Path, submission: Submission) -> Path:
    return out_dir / JOBS / f"{submission.jobs[0]}.json"
