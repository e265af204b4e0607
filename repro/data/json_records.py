"""Streams the records of JSON and JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repro.config.schema import DataConfig
from repro.data.decoding import ENCODING_OPTION, bounded_lines, check_record_size, open_text
from repro.data.delimited import column_key
from repro.data.records import CHAT_COLUMNS, record_text
from repro.errors import UserError

MAX_DEPTH = 500
TOO_DEEP = f"is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it."
STEP = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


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
