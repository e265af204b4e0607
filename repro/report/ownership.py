"""Puts a report's files in a folder, and replaces nothing there that a report did not write."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from filelock import FileLock

from repro.errors import UserError
from repro.files.writing import read_json, refuse_links_out, replacing, write_json
from repro.report.tables import CSV_MARK, MARKDOWN_MARK, SUMMARY_FORMAT, TEX_MARK

log = logging.getLogger(__name__)

MANIFEST, MANIFEST_FORMAT = ".report.json", 1
PAGE = "index.html"
DIGESTS_IN_PAGE = re.compile(rb"<!-- repro-files 1 (\{[^<>]*\}) -->\n")
FIGURE_DPI = 160
FIGURE = re.compile(
    r"(lr_(sensitivity|transfer)|all_sizes|sensitivity_(vs_size|sides)|attention(_\d+)?)\.(png|pdf)"
)
ANY_FILE = re.compile(rf"summary\.(json|csv|md|tex)|runs\.csv|index\.html|{FIGURE.pattern}")
SUMMARY_KEYS = (b"format", b"margin", b"curves", b"differences", b"panel")
TABLE_STARTS = {
    "runs.csv": "norm,lr,seed,status,verdict,cause,final_loss,init_loss,max_attn_logit,",
    "summary.csv": CSV_MARK,
    "summary.md": MARKDOWN_MARK,
    "summary.tex": TEX_MARK,
}
PNG_RESOLUTION = b"pHYs" + round(FIGURE_DPI / 0.0254).to_bytes(4, "big")


def with_digests(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Ends the page with every file's digest, since `cp report/*` leaves the manifest behind."""
    if PAGE not in files:
        return dict(files)
    digests = json.dumps({name: _digest(content) for name, content in files.items()})
    return {**files, PAGE: files[PAGE] + f"<!-- repro-files 1 {digests} -->\n".encode()}


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files`, and removes an earlier report's other files, which would pass for new."""
    refuse_links_out(folder, lock := folder / ".report.lock")
    with FileLock(lock):
        found = _read_files(folder)
        unchanged = _unchanged(folder, found)
        unproven = _recognised(folder, found) if unchanged is None else []
        ours = {name: _digest(found[name]) for name in unchanged or unproven}
        taken = [n for n in files if n not in ours and os.path.lexists(folder / n)]
        if taken:
            raise UserError(
                f"{folder} holds {', '.join(taken)}, which no report wrote or which changed since. "
                "Nothing was replaced. Move them, or choose another folder with `repro report "
                "--out DIR`."
            )
        _set_aside(folder, {n: found[n] for n in unproven if found[n] != files.get(n)})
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


def _unchanged(folder: Path, found: Mapping[str, bytes]) -> list[str] | None:
    """Names the files that are still as a report left them. None if no digests were kept."""
    if manifest := read_json(folder / MANIFEST, MANIFEST_FORMAT):
        listed = manifest.get("files", {})
        return [name for name, content in found.items() if _digest(content) in listed.get(name, ())]
    if comment := DIGESTS_IN_PAGE.search(found.get(PAGE, b"")):
        found = {**found, PAGE: found[PAGE].replace(comment[0], b"")}
        return [n for n, x in found.items() if f'"{n}": "{_digest(x)}"'.encode() in comment[1]]
    return None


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


def _recognised(folder: Path, found: Mapping[str, bytes]) -> list[str]:
    """Tells a report's files by their content, for a folder that has no digests."""
    if not all(b'"%s":' % key in found.get("summary.json", b"") for key in SUMMARY_KEYS):
        return []
    summary = read_json(folder / "summary.json", SUMMARY_FORMAT) or {}
    panels = len({curve["panel"] for curve in summary.get("curves", ())})
    several = [
        "all_sizes",
        "sensitivity_vs_size",
        *(["lr_transfer"] if summary.get("transfer") else []),
        *(f"attention_{number + 1}" for number in range(panels)),
    ]
    stems = {"lr_sensitivity", "sensitivity_sides", *(several if panels > 1 else ["attention"])}

    def is_ours(name: str, content: bytes) -> bool:
        stem, _, kind = name.partition(".")
        if kind == "png":
            return stem in stems and b"Matplotlib" in content and PNG_RESOLUTION in content
        if kind == "pdf":
            return stem in stems and b"Matplotlib" in content and b"/CreationDate" not in content
        if kind == "html":
            return b'<meta name="repro-report-format"' in content[:1000]
        return kind == "json" or content.startswith(TABLE_STARTS[name].encode())

    return [name for name, content in found.items() if is_ours(name, content)]
