"""Where documents come from: the standard library, the user's files, or a Hub data set."""

import glob
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repro.config.schema import DataConfig
from repro.data.decoding import format_suffix
from repro.data.python_source import NOT_STDLIB as NOT_STDLIB
from repro.data.python_source import python_files, read_python
from repro.data.readers import RECORD_READERS, Piece, document, read_file, record_text
from repro.errors import UserError

log = logging.getLogger(__name__)

FOLDER_SUFFIXES = {*RECORD_READERS, ".txt", ".text", ".md", ".rst", ".tex", ".bin"}
HUB_TIMEOUT_SECONDS = 15


def source_files(data: DataConfig) -> list[Path]:
    """The local files behind a corpus, in reading order. Empty for a remote data set."""
    if data.source in ("stdlib", "packages"):
        return python_files(data)
    path = Path(str(data.path)).expanduser()
    if data.source == "hub":
        return _walk(path) if path.is_dir() else []
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _walk(path)
        files = [file for file in found if format_suffix(file) in FOLDER_SUFFIXES]
        if others := [file.name for file in found if format_suffix(file) not in FOLDER_SUFFIXES]:
            log.warning(
                "Left out %d file(s) of other types in %s, such as %s. To read them as plain text, "
                "name them with a glob.", len(others), path, others[0],
            )  # fmt: skip
    else:
        files = _glob(path)
    if not files:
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
    if data.source == "hub":
        _check_hub(data)  # now, rather than at the first piece
        return _stream_hub(data)
    return _read_local(data, files)


def _read_local(data: DataConfig, files: list[Path]) -> Iterator[Piece]:
    if data.source == "files":
        for path in files:
            piece = None
            for piece in read_file(path, data):
                yield piece
            if piece is None and len(files) > 1:
                log.warning("%s holds no text.", path)
    else:
        for text in read_python(files):
            yield from document(text)


def _walk(root: Path) -> list[Path]:
    def is_litter(path: Path) -> bool:
        return any(
            part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(root).parts
        )

    return _ordered([path for path in root.rglob("*") if path.is_file() and not is_litter(path)])


def _glob(pattern: Path) -> list[Path]:
    # Brackets in the folders that exist are part of their names.
    base = next(parent for parent in pattern.parents if parent.is_dir())
    rest, suffix = str(pattern.relative_to(base)), pattern.suffix[1:]
    if suffix.isalnum():
        rest = rest.removesuffix(suffix) + "".join(f"[{c.lower()}{c.upper()}]" for c in suffix)
    names = glob.glob(rest, root_dir=base, recursive=True)
    return _ordered([base / name for name in names if (base / name).is_file()])


def _ordered(files: list[Path]) -> list[Path]:
    return sorted(files, key=lambda path: (str(path).casefold(), str(path)))


def _check_hub(data: DataConfig) -> None:
    """`datasets` would retry for minutes before saying that the Hub is out of reach."""
    name = os.path.expanduser(str(data.path))
    if not os.path.isdir(name):
        import huggingface_hub

        with _hub_errors(name):
            huggingface_hub.dataset_info(name, revision=data.revision, timeout=HUB_TIMEOUT_SECONDS)


def _stream_hub(data: DataConfig) -> Iterator[Piece]:
    name = os.path.expanduser(str(data.path))
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    with _hub_errors(name):
        import datasets

        stream = datasets.load_dataset(
            name, data.subset, split=data.split, revision=data.revision, streaming=True
        )
        for number, record in enumerate(stream, start=1):
            yield from document(record_text(record, data.column, f"{name}, record {number}"))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Cannot stream the data set {name} ({type(error).__name__}: {reason}). Check the "
            "connection and data.path, data.subset and data.split, or use data=stdlib or "
            "data=files, which need no network."
        ) from error
