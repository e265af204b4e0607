"""Lists, sizes, durations and tables as text."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import ROUND_FLOOR, Context
from pathlib import Path

UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}

MAX_CELL = 200


def listed(items: Sequence[str], limit: int = 10) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    separator = "; " if any(", " in item for item in items[:limit]) else ", "
    return separator.join(items[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def readable(value: float) -> str:
    """Gives three digits, but writes 2,650 and not 2.65e+03."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def rounded_down(value: float) -> float:
    """Gives two digits, so that a limit that is printed is no higher than the real one."""
    return float(Context(prec=2, rounding=ROUND_FLOOR).create_decimal(repr(value)))


def size_label(size: int) -> str:
    if size < 95_000:
        return f"{size / 1e3:.2g}k" if size >= 1000 else str(size)
    if size >= 1e12:
        return f"{size / 1e12:.3g}T"
    if size >= 1e9:
        return f"{size / 1e9:.3g}B"
    return f"{size / 1e6:.1f}M" if size < 10e6 else f"{size / 1e6:.0f}M"


def parse_size(text: str) -> int | None:
    """Reads a parameter count such as 2.4M, 1.3e9 or 124,000,000.

    Returns None for anything else.
    """
    text = text.strip().lower()
    if re.fullmatch(r"\d{1,3}([,_' ]\d{3})+|\d{1,3}(\.\d{3}){2,}", text, re.ASCII):
        text = re.sub(r"\D", "", text)
    # With three digits after it, a comma could be either kind of mark.
    number = r"(?:\d+|(?=\.\d))(?:\.\d+|,\d{1,2}|,\d{4,})?(?:e\+?\d+)?"
    if not (found := re.fullmatch(rf"({number}) ?([kmbt]?)", text, re.ASCII)):
        return None
    count = float(found[1].replace(",", ".")) * UNITS[found[2]]
    is_whole = 1 <= count < 1e18 and math.isclose(count, round(count))
    return round(count) if is_whole else None


def short_path(path: Path) -> str:
    """Writes a path from the working directory, if it lies inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def printable(text: str) -> str:
    """Replaces control characters, so that a label from a file cannot steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def table(rows: Sequence[Sequence[object]], markdown: bool = False) -> str:
    """Lays out a header and its rows, for the terminal or as Markdown."""
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if markdown:
        header, *body = [[cell.replace("|", "\\|") for cell in row] for row in cells]
        return tabulate(body, header, "github", disable_numparse=True)
    # One very long label would otherwise widen every row. A run's LR and seed end its name.
    half = MAX_CELL // 2 - 2
    cut = [[c if len(c) <= MAX_CELL else f"{c[:half]}...{c[-half:]}" for c in row] for row in cells]
    return tabulate(cut, tablefmt="plain", disable_numparse=True)


def as_notes(notes: Iterable[str]) -> str:
    """Gives each note one line, once."""
    return "\n".join(f"note: {printable(note)}" for note in dict.fromkeys(notes))


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
