"""Streams the documents of one file, in any of the text formats."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.errors import UserError
from repro.files.reading import (
    ENCODING_OPTION,
    bounded_lines,
    check_record_size,
    format_suffix,
    open_bytes,
    open_text,
)
from repro.files.tables import column_key, read_table

PIECE_CHARACTERS = 2**16

COLUMN_HINT = "Name the text column with data.column=..."
CHAT_COLUMNS = ("messages", "conversations", "conversation")

MAX_DEPTH = 500
TOO_DEEP = f"is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it."
STEP = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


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


def record_text(record: Any, column: str, where: str) -> str:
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
    """Of a message in OpenAI's layout or ShareGPT's. Images and tool calls have no text."""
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


def read_json_lines(path: Path, data: DataConfig) -> Iterator[str]:
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        for number, line in enumerate(bounded_lines(stream, path), start=1):
            # Joining files leaves their BOMs at the starts of lines.
            if line := line.lstrip("\ufeff").strip():
                where = f"{path}, line {number}"
                try:
                    record = json.loads(line)
                except RecursionError:
                    raise UserError(f"{where} {TOO_DEEP}") from None
                except ValueError as error:
                    raise UserError(
                        f"{where} is not valid JSON ({getattr(error, 'msg', error)}). Mend or "
                        "remove that line."
                    ) from error
                yield record_text(record, data.column, where)


def read_json(path: Path, data: DataConfig) -> Iterator[str]:
    import ijson

    wanted = data.json_key or _list_key(path, data)
    builder, size, number, key, level = ijson.ObjectBuilder(), 0, 0, None, 0
    for depth, event, value in _events(path, data):
        if depth == 0 and not event.startswith("end"):
            # Records lie under the key, in a list at the top, or at the top.
            key, level = None, 1 if event == "start_array" else 0 if wanted is None else 2
        elif depth == 1 and event in ("map_key", "start_map"):
            key = value  # None for a map, which lists no records
        if depth < level or (wanted is not None and key != wanted):
            continue
        builder.event(event, value)
        size += len(value) if isinstance(value, str) else 1
        check_record_size(size, path)
        if depth == level and not event.startswith("start"):
            number += 1
            yield record_text(builder.value, data.column, f"{path}, record {number}")
            builder, size = ijson.ObjectBuilder(), 0
    if wanted is not None and not number:
        raise UserError(f"{path} has no list of records under data.json_key={wanted}.")


def _list_key(path: Path, data: DataConfig) -> str | None:
    """The key that a file's records are listed under. None if they lie at the top."""
    column, key, found = column_key(data.column), "", {}
    for depth, event, value in _events(path, data):
        if depth == 0 and event == "start_array":
            return None
        if event == "map_key" and depth == 1:
            key, is_column, is_list = value, column_key(value) == column, False
        elif depth == 1 and not event.startswith("end"):
            is_list = event == "start_array"
            if is_column and not is_list:
                return None  # a record that has the column may also hold a list
        elif depth > 1 and is_list and key not in found:
            is_text = depth == 2 and event == "string" and is_column
            is_field = depth == 3 and event == "map_key"
            if is_text or (is_field and (column_key(value) == column or value in CHAT_COLUMNS)):
                found[key] = True
    if len(found) > 1:
        raise UserError(
            f"{path} holds several lists of records: {', '.join(found)[:400]}. Choose one with "
            "data.json_key=..."
        )
    return next(iter(found), None)


def _events(path: Path, data: DataConfig) -> Iterator[tuple[int, str, Any]]:
    """The parser's events, each with the number of containers around it."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    depth, unparsed, chunk = 0, 0, " "
    with open_text(path, data.encoding, ENCODING_OPTION) as stream:
        while chunk:
            # The parser rescans an unfinished string with each chunk, so chunks grow with it.
            chunk = stream.read(max(2**16, unparsed // 2))
            try:
                parser.send(chunk.encode()) if chunk else parser.close()
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                reason = " ".join(str(error).split())[:200]
                raise UserError(f"{path} is not valid JSON: {reason}") from error
            unparsed = 0 if events else unparsed + len(chunk)
            check_record_size(unparsed, path)
            for event, value in events:
                before, depth = depth, depth + STEP.get(event, 0)
                if depth > MAX_DEPTH:
                    raise UserError(f"{path} {TOO_DEEP}")
                yield min(before, depth), event, value
            events.clear()


RECORD_READERS: dict[str, Callable[[Path, DataConfig], Iterator[str]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _columnar,
    ".arrow": _columnar,
}
