"""A table's column of numbers, as people and spreadsheets write them."""

import math
import re
from pathlib import Path

from repro.data.delimited import Row
from repro.errors import UserError

NOT_FINITE = {"nan", "inf", "infinity", "∞", "diverged", "#num!"}
ABSENT = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)


def read_numbers(path: Path, rows: list[Row], column: str) -> list[float | None]:
    """A column may use decimal points or decimal commas, but not both: 1,234 could be either."""
    values: list[float | None] = []
    first_with: dict[str, str] = {}
    for row in rows:
        cell = row.cells.get(column, "")
        text = cell.strip().lower().replace("\u2212", "-").lstrip("'")
        where = f"{path}, line {row.line}: {column} is {cell!r}"
        if text in ABSENT or text.lstrip("+-") in NOT_FINITE:
            values.append(None if text in ABSENT else math.nan)
            continue
        if marks := re.findall(r"[.,]", text):
            decimal = marks[-1]
            if other := first_with.get("," if decimal == "." else "."):
                raise UserError(f"{where}, but {other}. Use one decimal mark throughout.")
            first_with.setdefault(decimal, f"line {row.line} has {cell!r}")
            text = re.sub(rf"(?<=\d)[^\d{decimal}e+-](?=\d{{3}}\D)", "", text).replace(",", ".")
        if not NUMBER.fullmatch(text):
            raise UserError(f"{where}, which is not a number. Mend or remove that line.")
        values.append(float(text))
    return values
