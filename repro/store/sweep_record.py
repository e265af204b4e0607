"""The record of a sweep: each command that asked for runs in its folder. See docs/formats.md."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from repro.config.lengths import WARMUP_STEPS
from repro.files.writing import read_json, write_json
from repro.iterables import group
from repro.store.records import Header, Ties
from repro.store.run_folder import RunFolder

SWEEP, SWEEP_LOCK, SWEEP_FORMAT = "sweep.json", ".sweep.lock", 1


@dataclass(frozen=True)
class Request:
    """How a command asked for one run, where the run's values do not show it."""

    ties: Ties | None = None
    """None if they are not known."""
    warmup_steps: int | None = None


@dataclass(frozen=True)
class Command:
    """One command, however often it was repeated."""

    overrides: list[str]
    is_search: bool = False
    axes: dict[str, list[Any]] = field(default_factory=dict)
    """The values of each setting that varies between its runs."""
    runs: dict[str, Request] = field(default_factory=dict)
    """By the names of their folders."""


_ADAPTER = TypeAdapter(list[Command])


def read_commands(out_dir: Path) -> list[Command]:
    """Returns none if the record is missing or damaged. Each run.json then speaks for itself."""
    with suppress(ValidationError, PermissionError):
        stored = read_json(out_dir / SWEEP, SWEEP_FORMAT) or {}
        return _ADAPTER.validate_python(stored.get("commands"))
    return []


def add_command(out_dir: Path, command: Command) -> None:
    """Records a command. One that is there already, as in a search's later round, gains runs."""
    with FileLock(out_dir / SWEEP_LOCK):
        before = read_commands(out_dir)
        alike = group([*before, command], lambda own: (*own.overrides, own.is_search))
        after = [_joined(same[0], same[-1]) for same in alike]
        if after != before:
            _write(out_dir, after)


def forget_runs(out_dir: Path, names: Container[str]) -> None:
    """Takes runs off the record, and any command that is left with none."""
    with FileLock(out_dir / SWEEP_LOCK):
        commands = [
            replace(own, runs={name: run for name, run in own.runs.items() if name not in names})
            for own in read_commands(out_dir)
        ]
        _write(out_dir, [command for command in commands if command.runs])


def _write(out_dir: Path, commands: Iterable[Command]) -> None:
    write_json(out_dir / SWEEP, {"format": SWEEP_FORMAT, "commands": [*map(asdict, commands)]})


def _joined(first: Command, last: Command) -> Command:
    axes = {key: list(values) for key, values in first.axes.items()}
    for key, values in last.axes.items():
        known = axes.setdefault(key, [])
        known += [value for value in values if value not in known]
    return replace(first, axes=axes, runs=first.runs | last.runs)


def read_headers(folders: Iterable[RunFolder]) -> dict[RunFolder, Header | None]:
    """Returns each run's header, with what later commands of its sweep have said of it."""
    headers = {folder: folder.header() for folder in folders}
    for beside in group(headers, lambda folder: folder.path.parent):
        runs, by_name = beside[0].path.parent, {run.path.name: headers[run] for run in beside}
        for command in read_commands(runs.parent) if runs.name == "runs" else ():
            for name, request in command.runs.items():
                if header := by_name.get(name):
                    _add_request(header, request, command.is_search)
    return headers


def _add_request(header: Header, request: Request, is_search: bool) -> None:
    header.in_search &= is_search
    # Two sweeps can ask for the same values in different ways. The run then lies on both curves.
    if header.lr_ties and request.ties is not None and request.ties not in header.lr_ties:
        header.lr_ties.append(request.ties)
    if request.warmup_steps is not None:
        header.settings.setdefault(WARMUP_STEPS, request.warmup_steps)
