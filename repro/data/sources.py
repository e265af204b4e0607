"""Where documents come from: Python's source, the user's files, or a Hub data set."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from repro.config.schema import DataConfig
from repro.data.finding import FOLDER_SUFFIXES as FOLDER_SUFFIXES
from repro.data.finding import find_files, walk
from repro.data.hub import HUB_TIMEOUT_SECONDS as HUB_TIMEOUT_SECONDS
from repro.data.hub import HubReader
from repro.data.python_source import NOT_STDLIB as NOT_STDLIB
from repro.data.python_source import python_files, read_python
from repro.data.readers import Piece, document, read_file
from repro.errors import UserError

log = logging.getLogger(__name__)


def source_files(data: DataConfig, outputs: Sequence[Path] = ()) -> list[Path]:
    """The local files behind a corpus, in reading order. Empty for a remote data set."""
    if data.source in ("stdlib", "packages"):
        return python_files(data)
    path = Path(str(data.path)).expanduser()
    if data.source == "hub":
        return walk(path) if path.is_dir() else []
    if not (files := find_files(path, outputs)):
        raise UserError(f"data.path={data.path} matches no text file. Check the path.")
    return files


def content_digest(files: list[Path]) -> str:
    """Of contents, not times: an edit within the clock's resolution must still be seen."""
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
    if data.source == "hub":
        return (piece for _, text in HubReader(data).records() for piece in document(text))
    return (piece for text in read_python(files) for piece in document(text))


def _read_files(data: DataConfig, files: list[Path]) -> Iterator[Piece]:
    for path in files:
        piece = None
        for piece in read_file(path, data):
            yield piece
        if piece is None and len(files) > 1:
            log.warning("%s holds no text.", path)
