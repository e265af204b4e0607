"""Markdown tables, and the marked places in the docs that show generated ones."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from repro.curves.study import Study
from repro.report import tables
from repro.store.run_folder import Record

BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
Blocks = dict[str, str]
"""Markdown by name, for the marked places in the README and docs."""


def table(rows: Sequence[Sequence[object]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware(origin: Record) -> str:
    return (
        f"{origin['cpu']}, {origin['system']}, Python {origin['python']}, torch {origin['torch']}"
    )


def study_tables(study: Study) -> str:
    parts = [
        f"## {panel.title}\n\n{table(tables.panel_table(panel))}\n\n"
        f"{table(tables.difference_table(panel))}"
        for panel in study.panels
    ]
    return "\n\n".join([tables.legend(study), *parts, *study.notes])


def fill_blocks(path: Path, blocks: Mapping[str, str]) -> None:
    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0]

    path.write_text(BLOCK.sub(fill, path.read_text(encoding="utf-8")), encoding="utf-8")
