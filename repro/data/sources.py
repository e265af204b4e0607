"""Lists and reads the local sources of documents: Python's own code, or the user's files."""

import hashlib
import logging
import os
import site
import sysconfig
import tokenize
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from repro.config.schema import DataConfig
from repro.data.discovery import find_files, walk
from repro.data.documents import Piece, document, read_file
from repro.errors import UserError

log = logging.getLogger(__name__)

NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
# Larger modules are generated tables.
MAX_MODULE_BYTES = 2**19


def source_files(data: DataConfig, outputs: Sequence[Path] = ()) -> list[Path]:
    """Returns the local files behind a corpus, in reading order. Empty for a remote data set."""
    if data.source in ("stdlib", "packages"):
        return python_files(data)
    path = Path(str(data.path)).expanduser()
    if data.source == "hub":
        return walk(path) if path.is_dir() else []
    return _find("data.path", str(data.path), outputs)


def validation_files(data: DataConfig, outputs: Sequence[Path] = ()) -> list[Path]:
    return _find("data.val_path", data.val_path, outputs) if data.val_path else []


def _find(key: str, path: str, outputs: Sequence[Path]) -> list[Path]:
    if not (files := find_files(Path(path).expanduser(), outputs)):
        raise UserError(f"{key}={path} matches no text file. Check the path.")
    return files


def content_digest(files: list[Path]) -> str:
    """Hashes the files' contents, since a quick edit may not change their times."""
    total = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        total.update(os.fsencode(path.name))
    return total.hexdigest()


def read_pieces(data: DataConfig, files: list[Path]) -> Iterator[Piece]:
    if data.source == "files":
        return _read_files(data, files)
    return (piece for text in read_python(files) for piece in document(text))


def _read_files(data: DataConfig, files: list[Path]) -> Iterator[Piece]:
    for path in files:
        piece = None
        for piece in read_file(path, data):
            yield piece
        if piece is None and len(files) > 1:
            log.warning("%s holds no text.", path)


def python_files(data: DataConfig) -> list[Path]:
    if data.source == "stdlib":
        files = sorted(_modules(sysconfig.get_path("stdlib")))
    else:
        files = list(_package_files(data))
    if not files:
        raise UserError("This Python ships no source files. Use data=files data.path=...")
    return files


def read_python(files: list[Path]) -> Iterator[str]:
    for path in files:
        # Some packages ship samples of broken encodings.
        with suppress(SyntaxError, UnicodeError), tokenize.open(path) as source:
            yield source.read()


def _package_files(data: DataConfig) -> Iterator[Path]:
    """Yields modules by the hash of their names, so that any `max_tokens` samples all packages."""
    found = {
        path.relative_to(root).as_posix(): path
        for root in [*site.getsitepackages(), site.getusersitepackages()]
        for path in _modules(root)
    }
    # Files past the last token would only slow the cache's key.
    room = (data.max_tokens or float("inf")) * (2 if data.tokenizer == "bytes" else 8)
    for name in sorted(found, key=lambda name: (zlib.crc32(os.fsencode(name)), name)):
        # An upgrade of repro must not change the corpus under a sweep.
        is_ours = name.startswith(("repro/", "hydra_plugins/repro_", "__editable__"))
        if not is_ours and found[name].is_file():
            size = found[name].stat().st_size
            if size <= MAX_MODULE_BYTES:
                yield found[name]
                room -= size
        if room <= 0:
            return


def _modules(root: str) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        # The build's own records hold local paths, which would differ between installations.
        subfolders[:] = [d for d in subfolders if d not in NOT_STDLIB and "-" not in d]
        yield from (Path(folder, n) for n in names if n.endswith(".py") and "_sysconfig" not in n)
