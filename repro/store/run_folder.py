"""Reads and writes one run's files, as nothing outside this package does. See docs/formats.md."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, count, islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from pydantic import TypeAdapter, ValidationError

from repro.errors import UserError, first_line
from repro.files.reading import parse_json_lines
from repro.files.writing import children, json_safe, read_json, replacing, write_json, write_text
from repro.store.head_maps import append_maps, read_maps, rewind_maps
from repro.store.records import Header, Logs, Record, Result
from repro.store.upgrades.runs import is_before_0_4, upgrade_header
from repro.store.wandb_files import forget_wandb

RUN_FORMAT = 1
CONFIG, HEADER, RESULT = "config.yaml", "run.json", "result.json"
METRICS = "metrics.jsonl"
PROBES = "attention.jsonl"
LOGS = (METRICS, PROBES)
HEAD_MAPS = "heads.bin"

_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (Header, Result)}

T = TypeVar("T")


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which need not exist yet."""

    path: Path

    def write_config(self, config: Record) -> None:
        write_text(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False))

    def config(self) -> Record:
        try:
            return dict(yaml.safe_load((self.path / CONFIG).read_bytes()))
        except (FileNotFoundError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.path / CONFIG} is missing or damaged ({first_line(error)}). Restore it, "
                "or train the run again in a new out_dir."
            ) from error

    def is_before_0_4(self) -> bool:
        try:
            return is_before_0_4(self.config())
        except UserError:  # a run that was killed before it wrote its config
            return False

    def write_header(self, header: Header) -> None:
        facts = header.facts.as_json()
        write_json(self.path / HEADER, {"format": RUN_FORMAT, **vars(header), "facts": facts})

    def header(self) -> Header | None:
        """Returns None if run.json is missing or damaged."""
        stored = read_json(self.path / HEADER, RUN_FORMAT) or {}
        settings = stored.get("settings")
        if not isinstance(settings, dict) or not {"norm.name", "optim.lr", "seed"} <= {*settings}:
            return None
        return _parse(Header, upgrade_header(stored))

    def write_result(self, result: Result) -> None:
        write_json(self.path / RESULT, {"format": RUN_FORMAT, **result.as_json()})

    def result(self) -> Result:
        """Returns an `unfinished` result if result.json is missing or damaged."""
        stored = read_json(self.path / RESULT, RUN_FORMAT) or {}
        if name := stored.get("verdict"):
            step, reason, notes = (stored.get(key) for key in ("verdict_step", "reason", "notes"))
            stored["verdict"] = {"name": name, "step": step, "reason": reason, "notes": notes or ()}
        return _parse(Result, stored) or Result()

    def logs(self) -> Logs:
        if (header := self.header()) is None:
            raise FileNotFoundError(f"{self.path / HEADER} is missing or damaged")
        return Logs(header, self.read(METRICS), self.read(PROBES), self.head_maps())

    def siblings(self) -> list["RunFolder"]:
        """Returns the runs that lie beside this one, and this one."""
        found = [self]
        with suppress(PermissionError):
            found += [f for f in find_runs(self.path.parent) if f.path.parent == self.path.parent]
        return sorted(set(found), key=lambda folder: folder.path)

    @property
    def lock_path(self) -> Path:
        return self.path / ".lock"

    @property
    def traceback_path(self) -> Path:
        return self.path / "traceback.txt"

    def append(self, log: str, records: Iterable[Record], after: int | None = None) -> int:
        """Returns the log's new size. Pass it as `after` to drop what a failed write left since."""
        lines = [json.dumps(_shorten(json_safe(r)), separators=(",", ":")) + "\n" for r in records]
        with (self.path / log).open("ab") as stream:
            if after is not None and stream.tell() > after:
                stream.truncate(after)
                stream.seek(after)
            stream.write("".join(lines).encode())
            return stream.tell()

    def read(self, log: str) -> list[Record]:
        return self.read_from(log, 0)[0]

    def read_from(self, log: str, offset: int) -> tuple[list[Record], int]:
        """Returns the records up to the first torn or damaged line, and the offset after them."""
        records, ends = self._read_with_ends(log, offset)
        return records, ends[-1]

    def read_ends(self, log: str, size: int, first: int = 0) -> list[Record]:
        """Returns a log's `first` records, and those in its last `size` bytes: at least one."""
        records: list[Record] = []
        with suppress(FileNotFoundError, UnicodeError, UserError):
            with (self.path / log).open("rb") as stream:
                head = [line for line in islice(stream, first) if line.endswith(b"\n")]
                start, end = sum(map(len, head)), stream.seek(0, os.SEEK_END)
                while True:
                    at = stream.seek(max(start, end - size))
                    # The read may begin within a line, and the last one may be half written.
                    tail = stream.read(end - at).split(b"\n")[at > start : -1]
                    if tail or at == start:
                        break
                    size *= 4
            for _, record in parse_json_lines(map(bytes.decode, head + tail), log):
                records.append(record)
        return records

    def _read_with_ends(self, log: str, offset: int) -> tuple[list[Record], list[int]]:
        """Returns the whole records, and the offsets before the first and after each."""
        records, ends = [], [offset]
        with suppress(FileNotFoundError, UnicodeError, UserError):
            with (self.path / log).open("rb") as stream:
                stream.seek(offset)
                lines = [line for line in stream if line.endswith(b"\n")]
            line_ends = list(accumulate(map(len, lines), initial=offset))
            for number, record in parse_json_lines(map(bytes.decode, lines), log):
                records.append(record)
                ends.append(line_ends[number])
        return records, ends

    def log_state(self, log: str) -> tuple[int, int] | None:
        """Returns a log's size and the time of its last change, or None if it does not exist."""
        with suppress(FileNotFoundError):
            status = (self.path / log).stat()
            return status.st_size, status.st_mtime_ns
        return None

    def changed_at(self, file: str) -> float:
        """Returns the Unix time of a file's last change, or 0 if it does not exist."""
        return state[1] / 1e9 if (state := self.log_state(file)) else 0.0

    def log_bytes(self) -> int:
        return sum(state[0] for log in (*LOGS, HEAD_MAPS) if (state := self.log_state(log)))

    def append_head_maps(self, maps: np.ndarray) -> None:
        append_maps(self.path / HEAD_MAPS, maps)

    def head_maps(self) -> np.ndarray | None:
        return read_maps(self.path / HEAD_MAPS)

    def sync_logs(self) -> dict[str, int]:
        """Flushes the logs to disk, and returns their sizes."""
        sizes = {}
        for log in (*LOGS, HEAD_MAPS) if (self.path / HEAD_MAPS).exists() else LOGS:
            with (self.path / log).open("ab") as stream:
                os.fsync(stream.fileno())
                sizes[log] = stream.tell()
        return sizes

    def rewind(self, sizes: dict[str, int], step: int = 0) -> None:
        """Cuts the logs back to a checkpoint's, and forgets how the last attempt ended."""
        for path in (
            self.path / RESULT,
            self.traceback_path,
            *self.path.glob(".check*.tmp"),
        ):
            path.unlink(missing_ok=True)
        for log in LOGS:
            with (self.path / log).open("ab") as stream:
                stream.truncate(sizes.get(log, 0))
        rewind_maps(self.path / HEAD_MAPS, step)

    def set_aside(self, from_step: float = math.inf) -> Path | None:
        """Moves the records from that step on, and any after a damaged line, into a new subfolder.

        A finished run's result moves too. Returns the subfolder, or None if no whole line moved.
        """
        sizes, tails = {}, {}
        for log in LOGS:
            records, ends = self._read_with_ends(log, 0)
            kept = list(takewhile(lambda record: record["step"] < from_step, records))
            sizes[log], path = ends[len(kept)], self.path / log
            tails[log] = path.read_bytes()[sizes[log] :] if path.exists() else b""
        has_lines, is_finished = b"\n" in b"".join(tails.values()), self.result().is_finished
        paths = (self.path / f"superseded-{number}" for number in count(1))
        target = next(path for path in paths if not path.exists())
        if has_lines or is_finished:
            target.mkdir()
            try:
                for log, tail in tails.items():
                    with replacing(target / log) as stream:
                        stream.write(tail)
                if is_finished:
                    (self.path / RESULT).rename(target / RESULT)
            except OSError:
                shutil.rmtree(target)  # only copies so far
                raise
        if has_lines:  # the logs no longer continue those that were sent to wandb
            forget_wandb(self.path)
        self.rewind(sizes)
        return target if has_lines else None


def find_runs(source: Path) -> list[RunFolder]:
    """Returns the runs of a sweep folder, of its runs/ folder, or the one run that `source` is.

    One that has lost its run.json is among them, with no `header`.
    """
    if _is_run(source):
        return [RunFolder(source)]
    for parent in (source / "runs", source):
        folders = children(parent)
        if any(map(_is_run, folders)):
            in_sweep = parent.name == "runs"
            return [RunFolder(f) for f in folders if _is_run(f) or (in_sweep and _has_logs(f))]
    return []


def _is_run(path: Path) -> bool:
    has_our_name = re.search(r"-lr.+-seed-?\d+-[0-9a-f]{12}$", path.name) and path.is_dir()
    with suppress(PermissionError):  # someone else's folder, such as lost+found
        return bool(has_our_name) or (path / HEADER).exists()
    return False


def _has_logs(path: Path) -> bool:
    return any((path / name).exists() for name in (RESULT, *LOGS))


def _shorten(value: Any) -> Any:
    """Rounds to nine digits, which tell any two fp32 numbers apart."""
    if isinstance(value, float):
        return float(f"{value:.9g}")
    if isinstance(value, dict):
        return {key: _shorten(item) for key, item in value.items()}
    return [_shorten(item) for item in value] if isinstance(value, list) else value


def _parse(kind: type[T], stored: Record) -> T | None:
    try:
        return _ADAPTERS[kind].validate_python(stored)
    except ValidationError:
        return None
