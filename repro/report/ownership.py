"""Puts a report's files in a folder, and replaces nothing there that a report did not write."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from filelock import FileLock

from repro.errors import UserError
from repro.files.writing import read_json, refuse_links_out, replacing, write_json
from repro.report.tables import SUMMARY_FORMAT

log = logging.getLogger(__name__)

MANIFEST, MANIFEST_FORMAT = ".report.json", 1
FIGURE_DPI = 160
FIGURE = re.compile(
    r"(lr_(sensitivity|transfer)|all_sizes|sensitivity_(vs_size|sides)|attention(_\d+)?)\.(png|pdf)"
)
ANY_FILE = re.compile(rf"summary\.(json|csv|md|tex)|runs\.csv|index\.html|{FIGURE.pattern}")
SUMMARY_KEYS = {"format", "margin", "curves", "differences"}


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files`, and removes an earlier report's other files, which would pass for new."""
    refuse_links_out(folder, lock := folder / ".report.lock")
    with FileLock(lock):
        found = _read_files(folder)
        names, is_unedited = _ours(folder, found, files)
        ours = {name: _digest(found[name]) for name in names}
        taken = [n for n in files if n not in ours and os.path.lexists(folder / n)]
        if taken:
            raise UserError(
                f"{folder} holds {', '.join(taken)}, which no report wrote or which changed since. "
                "Nothing was replaced. Move them, or choose another folder with `repro report "
                "--out DIR`."
            )
        if not is_unedited:
            _set_aside(
                folder, {name: found[name] for name in names if found[name] != files.get(name)}
            )
        new = {name: _digest(content) for name, content in files.items()}
        # Both versions are listed first, so that a kill half way leaves no file disowned.
        _write_manifest(folder, ours, new)
        for name, content in files.items():
            with replacing(folder / name) as stream:
                stream.write(content)
        for name in ours.keys() - files.keys():
            (folder / name).unlink(missing_ok=True)
        _write_manifest(folder, new)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write_manifest(folder: Path, *versions: Mapping[str, str]) -> None:
    names = sorted({name for version in versions for name in version})
    files = {name: [version[name] for version in versions if name in version] for name in names}
    write_json(folder / MANIFEST, {"format": MANIFEST_FORMAT, "files": files})


def _read_files(folder: Path) -> dict[str, bytes]:
    paths = [path for path in folder.iterdir() if ANY_FILE.fullmatch(path.name)]
    return {p.name: p.read_bytes() for p in paths if p.is_file() and not p.is_symlink()}


def _ours(folder: Path, found: Mapping[str, bytes], new: Iterable[str]) -> tuple[list[str], bool]:
    """Names the files that a report wrote, and tells whether they are known to be unedited.

    A report that was copied without its manifest shows by its summary.json. Only the files that
    the `new` ones replace then count.
    """
    if manifest := read_json(folder / MANIFEST, MANIFEST_FORMAT):
        listed = manifest.get("files", {})
        return [name for name, x in found.items() if _digest(x) in listed.get(name, ())], True
    summary = read_json(folder / "summary.json", SUMMARY_FORMAT) or {}
    return sorted(found.keys() & new) if summary.keys() >= SUMMARY_KEYS else [], False


def _set_aside(folder: Path, files: Mapping[str, bytes]) -> None:
    """Keeps a copy of files that a report wrote, but that someone may have edited since."""
    if not files:
        return
    paths = (folder / f"superseded-{number}" for number in count(1))
    target = next(path for path in paths if not os.path.lexists(path))
    target.mkdir()
    for name, content in files.items():
        with replacing(target / name) as stream:
            stream.write(content)
    log.warning("The earlier report may hold edits of yours, so it is kept in %s.", target)
