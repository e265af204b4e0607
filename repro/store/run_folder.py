"""One run's files. docs/formats.md describes them."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from repro.files.writing import children, read_json, strict, write_json, write_text
from repro.store.head_maps import append_maps, read_maps, rewind_maps

RUN_FORMAT = 1
METRICS = "metrics.jsonl"
PROBES = "attention.jsonl"
LOGS = (METRICS, PROBES)
HEAD_MAPS = "heads.bin"

Record = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def register(self, config: Record, header: Record) -> None:
        """Declares a run, so that a report can tell that it is missing. Keeps an existing one."""
        if self.header() is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self.write_config(config)
            self.write_header(header)

    def write_config(self, config: Record) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False))

    def write_header(self, header: Record) -> None:
        write_json(self.path / "run.json", {"format": RUN_FORMAT, **header})

    def write_result(self, result: Record) -> None:
        write_json(self.path / "result.json", {"format": RUN_FORMAT, **result})

    def header(self) -> Record | None:
        return read_json(self.path / "run.json", RUN_FORMAT)

    def result(self) -> Record | None:
        return read_json(self.path / "result.json", RUN_FORMAT)

    def status(self) -> str:
        """`unfinished` covers runs that are waiting, running or were killed outright."""
        return str((self.result() or {}).get("status", "unfinished"))

    @property
    def traceback_path(self) -> Path:
        return self.path / "traceback.txt"

    def append(self, log: str, records: Iterable[Record]) -> None:
        lines = [json.dumps(_shorten(strict(r)), separators=(",", ":")) + "\n" for r in records]
        with (self.path / log).open("a", encoding="utf-8", newline="\n") as stream:
            stream.writelines(lines)

    def read(self, log: str) -> list[Record]:
        return self.read_from(log, 0)[0]

    def read_from(self, log: str, offset: int) -> tuple[list[Record], int]:
        """The records up to the first torn or damaged line, and the offset after them."""
        records = []
        try:
            with (self.path / log).open("rb") as stream:
                stream.seek(offset)
                for line in stream:
                    if not line.endswith(b"\n"):
                        break
                    records.append(json.loads(line))
                    offset += len(line)
        except (FileNotFoundError, ValueError):
            pass
        return records, offset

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
        """Back to a checkpoint's logs, with no trace of how the last attempt ended."""
        for path in (
            self.path / "result.json",
            self.traceback_path,
            *self.path.glob(".check*.tmp"),
        ):
            path.unlink(missing_ok=True)
        for log in LOGS:
            with (self.path / log).open("ab") as stream:
                stream.truncate(sizes.get(log, 0))
        rewind_maps(self.path / HEAD_MAPS, step)


def find_runs(source: Path) -> list[RunFolder]:
    """The runs of a sweep folder, of its runs/ folder, or the one run that `source` is.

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
        return bool(has_our_name) or (path / "run.json").exists()
    return False


def _has_logs(path: Path) -> bool:
    return any((path / name).exists() for name in ("result.json", *LOGS))


def _shorten(value: Any) -> Any:
    """Nine digits tell any two fp32 numbers apart."""
    if isinstance(value, float):
        return float(f"{value:.9g}")
    if isinstance(value, dict):
        return {key: _shorten(item) for key, item in value.items()}
    return [_shorten(item) for item in value] if isinstance(value, list) else value
