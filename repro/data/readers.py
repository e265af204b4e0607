"""Streams the documents of one file, in any of the text formats."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.decoding import COMPRESSION_SUFFIXES, format_suffix, open_bytes, open_text
from repro.data.tables import column_key, read_table
from repro.errors import UserError

PIECE_CHARACTERS = 2**16
ENCODING_OPTION = "data.encoding="
COLUMN_HINT = "Name the text column with data.column=..."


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
        yield from _pieces(iter(lambda: stream.read(PIECE_CHARACTERS), ""))


def document(text: str) -> Iterator[Piece]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    size = PIECE_CHARACTERS
    return _pieces(text[start : start + size] for start in range(0, len(text), size))


def _pieces(chunks: Iterable[str]) -> Iterator[Piece]:
    """Drops the white space around a document, and cuts it where tokenizers would anyway."""
    held, started = "", False
    for chunk in chunks:
        held += chunk
        if not started:
            held = held.lstrip().lstrip("\ufeff")
        while len(held.rstrip()) > PIECE_CHARACTERS:
            cut = held.rfind(" ", 1, PIECE_CHARACTERS)
            cut = len(held[: cut if cut > 0 else PIECE_CHARACTERS].rstrip()) or PIECE_CHARACTERS
            yield Piece(held[:cut], False)
            held, started = held[cut:], True
    if held.strip():
        yield Piece(held.rstrip(), True)


def record_text(record: Any, column: str, where: str) -> str:
    value = record
    if isinstance(record, dict):
        name = column if column in record else _find_column(list(record), column, where)
        value = record[name]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, but found {str(value)[:40]}. {COLUMN_HINT}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text holds half of a surrogate pair. Remove it.") from None
    return value


def _find_column(names: list[str], column: str, where: str) -> str:
    matches = [name for name in names if column_key(name) == column_key(column)]
    if len(matches) != 1:
        listed = ", ".join(names)[:400]
        raise UserError(f"{where} has no column {column!r}, only: {listed}. {COLUMN_HINT}")
    return matches[0]


def _json_lines(path: Path, data: DataConfig) -> Iterator[str]:
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        for number, line in enumerate(stream, start=1):
            # Joining files leaves their BOMs at the starts of lines.
            if line := line.lstrip("\ufeff").strip():
                where = f"{path}, line {number}"
                try:
                    record = json.loads(line)
                except json.JSONDecodeError as error:
                    raise UserError(
                        f"{where} is not valid JSON ({error.msg}). Mend or remove that line."
                    ) from error
                yield record_text(record, data.column, where)


class _AsUtf8:
    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def read(self, size: int) -> bytes:
        return self.stream.read(size).encode()


def _json(path: Path, data: DataConfig) -> Iterator[str]:
    import ijson

    number = 0
    try:
        with open_text(path, data.encoding, ENCODING_OPTION) as stream:
            events = ijson.parse(_AsUtf8(stream), multiple_values=True, use_float=True)
            prefix = _records_prefix(islice(events, 10_000), data.column)
        with open_text(path, data.encoding, ENCODING_OPTION) as stream:
            records = ijson.items(_AsUtf8(stream), prefix, multiple_values=True, use_float=True)
            for number, record in enumerate(records, start=1):
                yield record_text(record, data.column, f"{path}, record {number}")
    except ijson.JSONError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not valid JSON after record {number}: {reason}") from error


def _records_prefix(events: Iterable[tuple[str, str, Any]], column: str) -> str:
    """Where the records lie: at the top, in a list, or in a list under one key."""
    for prefix, event, value in events:
        if event == "start_array" and (prefix == "" or column_key(prefix) == column_key(column)):
            return f"{prefix}.item".lstrip(".")
        in_wrapped_list = prefix.count(".") == 1 and prefix.endswith(".item")
        if event == "map_key" and in_wrapped_list and column_key(value) == column_key(column):
            wrapped = prefix
            # A record that has the column itself may also hold such a list.
            later = (p for p, _, _ in events if column_key(p) == column_key(column))
            return "" if next(later, None) else wrapped
        if prefix and column_key(prefix) == column_key(column):
            break
    return ""


def _delimited(path: Path, data: DataConfig) -> Iterator[str]:
    columns = {"text": data.column}
    for row in read_table(
        path, columns, ["text"], data.encoding, ENCODING_OPTION, COLUMN_HINT, max_rows=None
    ):
        if row.is_short:
            raise UserError(
                f"{path}, line {row.line} has fewer cells than the header. Mend or remove it."
            )
        yield row.cells["text"]


def _parquet(path: Path, data: DataConfig) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as stream:
            source = stream if path.suffix.lower() in COMPRESSION_SUFFIXES else path
            table = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            name = (
                data.column if data.column in names else _find_column(names, data.column, str(path))
            )
            for batch in table.iter_batches(256, columns=[name], use_threads=False):
                for value in batch.column(0).to_pylist():
                    yield record_text(value, name, f"{path}, column {name!r}")
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from error


RECORD_READERS: dict[str, Callable[[Path, DataConfig], Iterator[str]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
}
