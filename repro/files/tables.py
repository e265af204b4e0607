"""Reads delimited tables as spreadsheets save them."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from operator import eq
from pathlib import Path

from repro.errors import UserError
from repro.files.reading import MAX_RECORD_CHARACTERS, read_lines

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
MAX_TITLE_LINES = 50
QUOTE_HINT = "Set data.quoted=false if quotes are only text in this file, or else data.quoted=true."

NOT_FINITE = {"nan", "inf", "infinity", "∞", "diverged", "#num!"}
SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "average", "mean"}
ABSENT = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """The wanted columns that the table has."""
    is_short: bool
    """Whether the line had fewer cells than the header. The missing ones read as empty."""
    others: dict[str, str] = field(default_factory=dict)
    """With `keep_others`, the remaining columns, by name. A name's repeats end in .1, .2..."""


def column_key(name: str) -> str:
    """Normalises a name, so that "final_loss", "Final Loss" and " final-loss " are equal."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def read_table(
    path: Path,
    columns: Mapping[str, str],
    required: Sequence[str],
    encoding: str | None,
    encoding_option: str,
    column_hint: str,
    keep_others: bool = False,
    max_rows: int | None = None,
    quoted: bool | None = True,
    is_log: bool = False,
) -> Iterator[Row]:
    """Yields the non-blank rows. `columns` maps the caller's names to the header's.

    `quoted` is as `data.quoted`: None refuses a tab-separated file that reads in two ways.
    """
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    read = partial(read_lines, path, encoding, encoding_option, is_log)
    lines = read()
    head = list(islice(lines, MAX_TITLE_LINES))
    needed = [columns[name] for name in required]
    skipped, delimiter, header = _find_header(path, head, needed, column_hint)
    keys = [column_key(cell) for cell in header]
    width = _width(keys)
    for name in columns.values():
        if keys.count(column_key(name)) > 1:
            raise UserError(f"{path} has more than one column named {name!r}. Rename one.")
    index = {o: keys.index(column_key(n)) for o, n in columns.items() if column_key(n) in keys}
    rest = [i for i, key in enumerate(keys) if keep_others and key and i not in index.values()]
    names = _numbered([cell.strip() for cell in header])
    # A writer that puts a space after each delimiter does so in the header too.
    parts = head[skipped].rstrip(delimiter + "\n").split(delimiter)
    reader = csv.reader(
        chain(head[skipped + 1 :], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=len(header) > 1 and all(part.startswith(" ") for part in parts[1:]),
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
    )
    line, rows = skipped + 2, 0
    may_be_unquoted = quoted is None and delimiter == "\t" and width > 1
    try:
        for cells in reader:
            if not cells:
                line += 1
                continue
            filled = _width(cells)
            if filled > width:
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                    f"Put quotes around cells that contain {delimiter!r}."
                )
            if may_be_unquoted and _is_many_rows(cells, width):
                body = islice(read(), skipped, None)
                may_be_unquoted = all(_is_row(row, width) for row in body if row.strip())
                if may_be_unquoted:
                    raise UserError(
                        f"{path}, line {line}: the quotes here may enclose a cell of several "
                        f"lines, or be text in several rows. {QUOTE_HINT}"
                    )
            is_header = width > 1 and len(cells) == len(keys)
            if filled and not (is_header and all(map(eq, map(column_key, cells), keys))):
                rows += 1
                if max_rows is not None and rows > max_rows:
                    raise UserError(
                        f"{path} has more than {max_rows:,} rows, which is the limit. Keep "
                        "only the rows that you need."
                    )
                padded = cells + [""] * (width - len(cells))
                found = {own: padded[i] for own, i in index.items()}
                others = {names[i]: padded[i] for i in rest}
                yield Row(line, found, len(cells) < width, others)
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        hint = f" {QUOTE_HINT}" if quoted is None else ""
        raise UserError(f"{path}, line {line}: {error}. Check the quotes there.{hint}") from error


def is_summary_label(cell: str) -> bool:
    return cell.strip(" :").lower() in SUMMARY_LABELS


def _numbered(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return numbered


def _width(cells: list[str]) -> int:
    """Counts the cells, without the empty ones that spreadsheets pad a row with."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _is_many_rows(cells: list[str], width: int) -> bool:
    """Tells whether each line of a record would be a whole row, were its quotes only text."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(_is_row(line, width) for line in lines)


def _is_row(line: str, width: int) -> bool:
    return line.count("\t") >= width - 1 and 0 < _width(line.split("\t")) <= width


def _find_header(
    path: Path, head: list[str], needed: list[str], hint: str
) -> tuple[int, str, list[str]]:
    """Returns the number of lines above the header, its delimiter and its cells."""
    wanted = {column_key(name) for name in needed}
    splits = [
        (number, delimiter, _split(line, delimiter))
        for number, line in enumerate(head)
        for delimiter in DELIMITERS
    ]

    def matches(split: tuple[int, str, list[str]]) -> int:
        return len(wanted & {column_key(cell) for cell in split[2]})

    headers = [split for split in splits if matches(split) == len(wanted)]
    if headers:
        on_first_line = [split for split in headers if split[0] == headers[0][0]]
        number, delimiter, cells = max(on_first_line, key=lambda split: len(split[2]))
        # One name alone may be a cell of the data, under the true header.
        above = [c for n, d, c in splits if n < number and d == delimiter and len(wanted) == 1]
        if rival := next((c for c in above if _width(c) >= _width(cells)), None):
            raise UserError(
                f"{path} has no column {needed[0]!r}. Its header seems to be: "
                f"{', '.join(rival)[:400]}. {hint} If line {number + 1} is the header, remove "
                "the lines above it."
            )
        return number, delimiter if len(cells) > 1 else NO_DELIMITER, cells
    filled = [split for split in splits if any(split[2])]
    if not filled:
        raise UserError(f"{path} is empty.")
    cells = max(filled, key=lambda split: (matches(split), -split[0], len(split[2])))[2]
    missing = [name for name in needed if column_key(name) not in map(column_key, cells)]
    raise UserError(
        f"{path} has no column {', '.join(map(repr, missing))}. Its header seems to be: "
        f"{', '.join(cells)[:400]}. {hint}"
    )


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: 2**20]], delimiter=delimiter, skipinitialspace=True), [])


def read_numbers(path: Path, rows: list[Row], column: str) -> list[float | None]:
    """Reads a column of numbers.

    It may use decimal points or commas but not both, as 1,234 could be either.
    """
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
        try:
            values.append(float(text))
        except ValueError:
            raise UserError(f"{where}, which is not a number. Mend or remove that line.") from None
    return values
