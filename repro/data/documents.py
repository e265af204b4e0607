"""Streams the documents of one file, in any of the text formats."""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.lines import are_lines, group_lines, sample_rows
from repro.errors import UserError
from repro.files.reading import (
    bounded_lines,
    check_record_size,
    format_suffix,
    open_bytes,
    open_text,
    parse_json_lines,
)
from repro.files.tables import column_key, read_table

ENCODING_OPTION = "data.encoding="
PIECE_CHARACTERS = 2**16

COLUMN_HINT = "Name the text column with data.column=..."
CHAT_COLUMNS = ("messages", "conversations", "conversation")

MAX_DEPTH = 500
DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool


def read_file(path: Path, data: DataConfig) -> Iterator[Piece]:
    reader = RECORD_READERS.get(format_suffix(path))
    if reader is not None:
        rows = reader(path, data)
        sample, failure = _sample(rows)
        if are_lines(sample):
            for group in group_lines(chain(sample, rows), str):
                yield from document_of_lines(group)
        else:
            for text in chain(sample, rows):
                yield from document(text)
        if failure:
            raise failure
        return
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        yield from _pieces(iter(lambda: stream.read(PIECE_CHARACTERS), ""), path)


def _sample(rows: Iterator[str]) -> tuple[list[str], UserError | None]:
    """Holds back a bad row's error, since `data.max_tokens` may end the reading before it."""
    failure = None

    def until_failure() -> Iterator[str]:
        nonlocal failure
        try:
            for row in rows:  # noqa: UP028 (`yield from` would close `rows` with this generator)
                yield row
        except UserError as error:
            failure = error

    return sample_rows(until_failure()), failure


def document_of_lines(lines: Iterable[str]) -> Iterator[Piece]:
    def chunks() -> Iterator[str]:
        held, size = [], 0
        for line in lines:
            held.append(line.rstrip("\r\n") + "\n")
            if (size := size + len(held[-1])) >= PIECE_CHARACTERS:
                yield "".join(held)
                held, size = [], 0
        yield "".join(held)

    return _pieces(chunks(), "A document")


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
        quoted=data.quoted,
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


def record_text(record: Any, column: str, where: str) -> str:
    """Returns the text of one record: a string, a column, or a chat."""
    value = record
    if isinstance(record, dict):
        value = record[find_column(list(record), column, where)]
        if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
            value = "\n".join(_turn_text(turn, where) for turn in value)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, but found {reprlib.repr(value)}. {COLUMN_HINT}")
    check_record_size(len(value), where)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text holds half of a surrogate pair. Remove it.") from None
    return value


def find_column(names: list[str], column: str, where: str) -> str:
    if column in names:
        return column
    matches = [name for name in names if column_key(name) == column_key(column)]
    if not matches and column == "text":
        matches = [name for name in names if name in CHAT_COLUMNS]
    if len(matches) != 1:
        listed = ", ".join(names)[:400]
        raise UserError(f"{where} has no column {column!r}, only: {listed}. {COLUMN_HINT}")
    return matches[0]


def _turn_text(turn: dict[str, Any], where: str) -> str:
    """Returns the text of a message in OpenAI's layout or ShareGPT's.

    Images and tool calls have none.
    """
    role, content = (turn.get("role"), turn.get("content"))
    if role is None:
        role, content = turn.get("from"), turn.get("value")
    parts = content if isinstance(content, list) else [content]
    texts = [(part.get("text") if isinstance(part, dict) else part) or "" for part in parts]
    is_other_layout = "content" not in turn and "value" not in turn and "tool_calls" not in turn
    if is_other_layout or not all(isinstance(text, str) for text in [role, *texts]):
        raise UserError(
            f"{where}: expected text, or messages with a role and a content, but found "
            f"{reprlib.repr(turn)}. {COLUMN_HINT}"
        )
    return f"{role}: " + "\n".join(filter(None, texts))


def _json_lines(path: Path, data: DataConfig) -> Iterator[str]:
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        for number, record in parse_json_lines(bounded_lines(stream, path), path):
            yield record_text(record, data.column, f"{path}, line {number}")


def _json(path: Path, data: DataConfig) -> Iterator[str]:
    import ijson

    prefix, number = f"{data.json_key}.item" if data.json_key else _find_records(path, data), 0
    for number, record in enumerate(ijson.items(ijson.parse(_json_events(path, data)), prefix), 1):
        yield record_text(record, data.column, f"{path}, record {number}")
    if data.json_key and not number:
        raise UserError(f"{path} has no list of records under data.json_key={data.json_key}.")


def _find_records(path: Path, data: DataConfig) -> str:
    """Returns ijson's prefix for the records: at the top, in a list there, or under one key."""
    import ijson

    column, key, found = column_key(data.column), "", {}
    for prefix, event, value in ijson.parse(_json_events(path, data)):
        if not prefix and event == "start_array":
            return "item"
        if not prefix and event == "map_key":
            key = value
        elif prefix == key and column_key(key) == column and not event.endswith("array"):
            return ""  # a record that has the column may also hold a list
        elif prefix == f"{key}.item":
            name = value if event == "map_key" else key if event == "string" else ""
            if column_key(name) == column or (event == "map_key" and name in CHAT_COLUMNS):
                found[key] = prefix
    if len(found) > 1:
        raise UserError(
            f"{path} holds several lists of records: {', '.join(found)[:400]}. Choose one with "
            "data.json_key=..."
        )
    return next(iter(found.values()), "")


def _json_events(path: Path, data: DataConfig) -> Iterator[tuple[str, Any]]:
    """Yields ijson's events. Depth is limited, since its prefixes take memory by its square."""
    import ijson

    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        chunks, depth = ijson.from_iter(iter(lambda: stream.read(2**20).encode(), b"")), 0
        try:
            for event, value in ijson.basic_parse(chunks, multiple_values=True):
                if (depth := depth + DEPTH_CHANGES.get(event, 0)) > MAX_DEPTH:
                    raise UserError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.")
                yield event, value
        except UnicodeError:
            raise
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"{path} is not valid JSON: {reason}") from error


RECORD_READERS: dict[str, Callable[[Path, DataConfig], Iterator[str]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _columnar,
    ".arrow": _columnar,
}
