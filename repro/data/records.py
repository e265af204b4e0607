"""The text of one record: a string, a column, or a chat."""

import reprlib
from typing import Any

from repro.data.decoding import check_record_size
from repro.data.delimited import column_key
from repro.errors import UserError

COLUMN_HINT = "Name the text column with data.column=..."
CHAT_COLUMNS = ("messages", "conversations", "conversation")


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
