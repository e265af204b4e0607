"""Streams the documents of one file, in any of the text formats."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from repro.config.schema import DataConfig
from repro.data.decoding import (
    ENCODING_OPTION,
    check_record_size,
    format_suffix,
    open_bytes,
    open_text,
)
from repro.data.delimited import read_table
from repro.data.json_records import read_json, read_json_lines
from repro.data.records import COLUMN_HINT, find_column, record_text
from repro.errors import UserError

PIECE_CHARACTERS = 2**16


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool


def read_file(path: Path, data: DataConfig) -> Iterator[Piece]:
    reader = RECORD_READERS.get(format_suffix(path))
    if reader is not None:
        for text in reader(path, data):
            yield from document(text)
        return
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        yield from _pieces(iter(lambda: stream.read(PIECE_CHARACTERS), ""), path)


def document(text: str) -> Iterator[Piece]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    size = PIECE_CHARACTERS
    return _pieces((text[at : at + size] for at in range(0, len(text), size)), "A document")


def _pieces(chunks: Iterable[str], where: object) -> Iterator[Piece]:
    """Drops the white space around a document, and cuts it where tokenizers would anyway."""
    held, started, gap = "", False, []
    for chunk in chunks:
        gap.append(chunk)
        if chunk.isspace():  # it is kept only if text follows
            check_record_size(len(gap) * PIECE_CHARACTERS, where)
            continue
        held, gap = held + "".join(gap), []
        if not started:
            held = held.lstrip().lstrip("\ufeff")
        at, end = 0, len(held.rstrip())
        while end - at > PIECE_CHARACTERS:
            window = held[at : at + PIECE_CHARACTERS]
            cut = window.rfind(" ", 1)
            text = (window[:cut] if cut > 0 else window).rstrip() or window
            yield Piece(text, False)
            at, started = at + len(text), True
        held = held[at:]
    if held.strip():
        yield Piece(held.rstrip(), True)


def _delimited(path: Path, data: DataConfig) -> Iterator[str]:
    rows = read_table(
        path, {"text": data.column}, ["text"], data.encoding, ENCODING_OPTION, COLUMN_HINT,
        max_rows=None, quoted=data.quoted,
    )  # fmt: skip
    for row in rows:
        if row.is_short:
            raise UserError(
                f"{path}, line {row.line} has fewer cells than the header. Mend or remove it."
            )
        yield row.cells["text"]


def _columnar(path: Path, data: DataConfig) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    kind = format_suffix(path)[1:].title()
    try:
        with open_bytes(path) as stream:
            if kind == "Parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                name = find_column(table.schema_arrow.names, data.column, str(path))
                batches = table.iter_batches(256, columns=[name], use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(stream)
                name = find_column(batches.schema.names, data.column, str(path))
            for batch in batches:
                for value in batch.column(name).to_pylist():
                    yield record_text({name: value}, name, f"{path}, column {name!r}")
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole {kind} file: {error}") from error


RECORD_READERS: dict[str, Callable[[Path, DataConfig], Iterator[str]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _columnar,
    ".arrow": _columnar,
}
