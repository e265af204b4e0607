"""Tells how far a sweep has come, from its files alone. It writes nothing, and takes no lock."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro.analysis.diagnosis import describe_risk, diagnose
from repro.analysis.series import losses
from repro.analysis.statements import trouble
from repro.analysis.verdict import LossMonitor
from repro.store.activity import Activity, is_at_work, read_activities
from repro.store.job_records import submitted_runs
from repro.store.outcome import STABLE, Verdict
from repro.store.records import Header, Logs, Result
from repro.store.run_folder import METRICS, PROBES, RESULT, RunFolder
from repro.text import duration, readable

LIVE = ("training", "compiling", "starting")
STATES = ("finished", *LIVE, "waiting", "submitted", "stopped", "not started", "failed", "damaged")
# How much of a log's end is read: for the last step, for jumps (some 1,000 steps), and for signs.
LAST_STEP_BYTES, JUMP_BYTES, SIGN_BYTES = 2**10, 2**18, 2**20


@dataclass(frozen=True)
class RunStatus:
    """One run, as `repro status --json` gives it."""

    folder: RunFolder
    state: str
    """One of STATES. A `submitted` run is Slurm's, and no command is waiting for it."""
    header: Header | None = None
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    """The final validation loss of a finished run, and otherwise the last training loss."""
    seconds_left: float | None = None
    seconds_silent: float | None = None
    """Since it last logged a step."""
    error: str | None = None


@dataclass(frozen=True)
class Status:
    runs: list[RunStatus]
    adds_runs: bool = False
    """Whether a search is under way, which may add runs."""
    seconds_left: float | None = None
    is_lower_bound: bool = True


@dataclass
class _Workers:
    """Who has been working in one sweep folder."""

    live: list[Activity] = field(default_factory=list)
    by_run: dict[str, list[Activity]] = field(default_factory=dict)
    submitted: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, runs: Path) -> "_Workers":
        if runs.name != "runs":  # a run that was copied out of its sweep
            return cls()
        out_dir = runs.parent
        found = cls(submitted=submitted_runs(out_dir))
        for activity in read_activities(out_dir):
            for run in activity.runs:
                found.by_run.setdefault(run, []).append(activity)
            if is_at_work(out_dir, activity):
                found.live.append(activity)
        return found


def read_status(folders: Sequence[RunFolder]) -> Status:
    # Before the results: a process that ends in between has written those by then.
    workers = {d: _Workers.of(d) for d in {folder.path.parent for folder in folders}}
    runs = [_run_status(folder, workers[folder.path.parent]) for folder in folders]
    live = list({a.id: a for found in workers.values() for a in found.live}.values())
    adds_runs = any(activity.adds_runs for activity in live)
    to_come = {r.folder.path.name for r in runs if r.state in (*LIVE, "waiting", "submitted")}
    trainers = [a for a in live if a.role == "trainer" and to_come & {*a.runs}]
    claimed = Counter(run for activity in trainers for run in to_come & {*activity.runs})
    # Two commands that share runs each count them, though only one will train them.
    if not trainers or max(claimed.values()) > 1:
        return Status(runs, adds_runs)
    lefts = [_from_now(activity.seconds_left, activity) for activity in trainers]
    is_whole = all(lefts) and not adds_runs and claimed.keys() == to_come
    is_bound = not is_whole or any(activity.is_lower_bound for activity in trainers)
    return Status(runs, adds_runs, max(filter(None, lefts), default=None), is_bound)


def _from_now(seconds: float | None, activity: Activity) -> float | None:
    left = (seconds or 0.0) - max(0.0, time.time() - activity.written)
    return left if left > 0 else None


def _run_status(folder: RunFolder, workers: _Workers) -> RunStatus:
    result, header, name = folder.result(), folder.header(), folder.path.name
    planned = header and header.settings.get("train.steps")
    run = RunStatus(folder, "finished", header, steps=planned if type(planned) is int else None)
    claims = workers.by_run.get(name, [])
    live = [activity for activity in claims if activity in workers.live]
    if result.is_finished:
        state = "finished" if header else "damaged"
        return replace(run, state=state, step=result.steps_done, loss=result.final_loss)
    for step, loss in losses(folder.read_ends(METRICS, LAST_STEP_BYTES)[-1:]):
        silent = max(0.0, time.time() - folder.changed_at(METRICS))
        run = replace(run, step=step, loss=loss, seconds_silent=silent)
    state = _state(run, result, claims, live, workers.submitted.get(name))
    lefts = (_from_now(activity.run_seconds_left.get(name), activity) for activity in live)
    return replace(
        run,
        state=state,
        seconds_left=next(filter(None, lefts), None) if state == "training" else None,
        error=result.error if state == "failed" else None,
    )


def _state(
    run: RunStatus,
    result: Result,
    claims: Sequence[Activity],
    live: Sequence[Activity],
    submitted_at: float | None,
) -> str:
    """Says what an unfinished run is doing. The latest news of it counts."""
    name, asked_at = run.folder.path.name, max((a.began for a in live), default=0.0)
    ended = "failed" if result.status == "failed" else "stopped"
    ended_at = run.folder.changed_at(RESULT) if result.status != "unfinished" else 0.0
    if trainers := [activity for activity in live if activity.role != "command"]:
        if ended_at > asked_at:
            return ended
        if any(activity.role == "recorder" for activity in trainers):
            return "training" if run.step else "starting"
        return next((a.begun[name] for a in trainers if name in a.begun), "waiting")
    killed_at = max((a.written for a in claims if a.role != "command"), default=0.0)
    # Slurm puts a job that was interrupted back in its queue.
    is_requeued = submitted_at is not None and ended != "failed"
    if is_requeued or max(asked_at, submitted_at or 0.0) > max(ended_at, killed_at):
        return "waiting" if live else "submitted"
    if run.header is None:
        return "damaged"
    if ended_at and (run.step or ended == "failed"):
        return ended
    return "stopped" if run.step else "not started"


def signs(run: RunStatus) -> str:
    """States what is wrong with a run so far, from the ends of its logs. Empty if nothing is."""
    if run.header is None or not run.step:
        return ""
    logs = Logs(run.header, [], run.folder.read_ends(PROBES, SIGN_BYTES, first=2))
    if run.state == "finished":
        return trouble(run.folder.result(), logs)
    monitor = LossMonitor().feed(losses(run.folder.read_ends(METRICS, JUMP_BYTES)))
    found = [
        f"the loss jumped from {readable(jump.level)} to {readable(jump.peak)} at step "
        f"{jump.start:,}"
        for jump in monitor.jumps[-1:]
    ]
    if monitor.non_finite_step is not None:
        found.append(
            f"the loss or its gradient is not finite since step {monitor.non_finite_step:,}"
        )
    cause, evidence = diagnose(logs, Verdict(STABLE, None, ""))
    return "; ".join([*found, describe_risk(logs, cause, evidence)] if cause else found)


def headline(status: Status) -> str:
    """Sums a sweep up in one line, for `repro status` and for a command's own output."""
    runs, counts = status.runs, Counter(run.state for run in status.runs)
    parts = [f"{counts['finished']:,} of {len(runs):,} finished"]
    parts += [f"{counts[state]:,} {state}" for state in STATES[1:] if counts[state]]
    if counts["finished"] < len(runs) and all(run.steps for run in runs):
        done = sum((run.steps or 0) if run.state == "finished" else run.step for run in runs)
        parts[-1] += f"; {100 * done // sum(run.steps or 0 for run in runs)}% of their steps done"
    left = time_left_text(status.seconds_left, status.is_lower_bound)
    text = f"Runs: {', '.join(parts)}{left and f'; {left}'}."
    return text + " The search may add more." * status.adds_runs


def time_left_text(seconds: float | None, is_lower_bound: bool) -> str:
    if seconds is None or seconds < 1:
        return ""
    return f"{'at least' if is_lower_bound else 'about'} {duration(seconds)} left"
