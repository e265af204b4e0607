"""Tells when a data set's rows are the lines of longer texts, as WikiText's are, and joins them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import TypeVar

Row = TypeVar("Row")

SAMPLE_ROWS, SAMPLE_CHARACTERS = 1000, 2**20
# The share of rows that may break a pattern, so that one edited row does not change all others.
STRAYS = 0.02
# WikiText starts an article with " = Title = ", and a section with " = = Title = = ".
TITLE = re.compile(r"\s*= [^=].* =\s*")


def sample_rows(rows: Iterator[str]) -> list[str]:
    """Takes the first rows, and stops early if too many of them hold several lines."""
    sample, size, long = [], 0, 0
    for row in rows:
        sample.append(row)
        size, long = size + len(row), long + _has_several_lines(row)
        if len(sample) == SAMPLE_ROWS or size > SAMPLE_CHARACTERS or long > STRAYS * SAMPLE_ROWS:
            break
    return sample


def are_lines(sample: Sequence[str], *, on_one_sign: bool = False) -> bool:
    """Looks for WikiText's titles, or for two signs: rows keep their line ends, and many are blank.

    With `on_one_sign`, either of those is enough.
    """
    filled = [row for row in sample if row.strip()]
    strays = STRAYS * len(filled)
    if len(filled) < 2 or sum(map(_has_several_lines, filled)) > strays:
        return False
    after_blank = (row for last, row in pairwise(["", *sample]) if not last.strip())
    if len([*filter(TITLE.fullmatch, after_blank)]) > 1:
        return True
    keep_ends = sum(not row.endswith("\n") for row in filled) <= strays
    signs = keep_ends, len(filled) <= 0.95 * len(sample)
    return any(signs) if on_one_sign else all(signs)


def _has_several_lines(row: str) -> bool:
    return "\n" in row.strip()


def group_lines(
    rows: Iterable[Row], text_of: Callable[[Row], str | None]
) -> Iterator[Iterator[Row]]:
    """Groups rows into documents. A row whose text is None marks the end of a shard.

    A title after a blank line starts an article, which may go on in the next shard. Where there
    are no titles, a shard is one document.
    """
    count, in_article, after_blank, has_ended = 0, False, True, False

    def number(row: Row) -> int:
        nonlocal count, in_article, after_blank, has_ended
        text = text_of(row)
        is_title = after_blank and bool(TITLE.fullmatch(text or ""))
        count += is_title or has_ended
        in_article = in_article or is_title
        has_ended = text is None and not in_article
        after_blank = (after_blank or has_ended) if text is None else not text.strip()
        return count

    return (group for _, group in groupby(rows, number))
