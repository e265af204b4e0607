"""Writes the pages of results/, and fills the marked places in the docs with generated tables."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from repro.curves.study import Study, load_study
from repro.files.writing import csv_text, write_text
from repro.report import tables
from repro.report.build import write_report
from repro.report.ownership import replace_files
from repro.store.records import Record
from repro.sweep.cells import Cell
from repro.text import table
from studies.sweeps import RESULTS, ROOT, cells_of, study_of

BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
markdown_table = partial(table, markdown=True)
Blocks = dict[str, str]
"""Markdown by name, for the marked places in the README, the manual and results/."""

MAX_SWEEPS_LISTED = 3
TERMS = "The [glossary](../../docs/glossary.md) defines the terms on this page."


def hardware(origin: Record) -> str:
    return (
        f"{origin['cpu']}, {origin['system']}, Python {origin['python']}, torch {origin['torch']}"
    )


def study_tables(study: Study) -> str:
    parts = [
        f"## {panel.title}\n\n{markdown_table(tables.panel_table(panel))}\n\n"
        f"{markdown_table(tables.difference_table(panel))}"
        for panel in study.panels
    ]
    return "\n\n".join([tables.legend(study), *parts, *study.notes])


def fill_blocks(blocks: Mapping[str, str]) -> None:
    """Writes each block wherever the README, the manual or a page of results/ marks its place."""

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0]

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *RESULTS.glob("*/README.md")]:
        page.write_text(BLOCK.sub(fill, page.read_text(encoding="utf-8")), encoding="utf-8")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_text(path, csv_text(rows))


def read_csv(path: Path) -> list[Record]:
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def origins(cells: Iterable[Cell]) -> tuple[set[str], set[str]]:
    """The commits, and the hardware, that trained these runs."""
    each = [cell.folder.result().provenance for cell in cells]
    return {o["commit"] for o in each}, {f"{hardware(o)}, on the {o['device']}" for o in each}


def origin_facts(commits: set[str], machines: set[str]) -> list[str]:
    return [
        f"Trained at commit {', '.join(f'`{commit}`' for commit in sorted(commits))}",
        f"Hardware: {'; '.join(sorted(machines))}",
    ]


def origin_block(name: str, cells: Iterable[Cell]) -> Blocks:
    """For a page whose text is written by hand: the command, commit and hardware of its runs."""
    return {f"{name}-origin": listed_facts(name, _run_facts(cells))}


def write_page(
    name: str, title: str, body: str, sweeps: Sequence[str], stored: bool = False
) -> None:
    if stored:  # the runs are the same, and so is what the page says of them
        head = (RESULTS / name / "README.md").read_text(encoding="utf-8").split("\n\n")[1]
        return write_readme(name, title, re.findall(r"^- (.*)", head, re.MULTILINE)[1:], body)
    listed = sweeps if len(sweeps) <= MAX_SWEEPS_LISTED else ()
    facts = [f"Sweep: `repro train -m experiment={sweep}`" for sweep in listed]
    write_readme(name, title, facts + _run_facts(c for s in sweeps for c in cells_of(s)), body)


def write_readme(name: str, title: str, facts: Sequence[str], body: str) -> None:
    figures = [f"![{path.stem}]({path.name})" for path in sorted((RESULTS / name).glob("*.png"))]
    text = "\n\n".join([f"# {title}", listed_facts(name, facts), TERMS, body, *figures])
    write_text(RESULTS / name / "README.md", f"{text}\n")


def _run_facts(cells: Iterable[Cell]) -> list[str]:
    distinct = {cell.folder: cell for cell in cells}
    return [f"Runs: {len(distinct)}", *origin_facts(*origins(distinct.values()))]


def listed_facts(name: str, facts: Sequence[str]) -> str:
    return "\n".join(f"- {fact}" for fact in [f"Command: `scripts/results {name}`", *facts])


def report(name: str, sweeps: Sequence[str], stored: bool = False) -> Study:
    """Trains the sweeps, or reads their `stored` table. That has no logs to draw attention from."""
    folder = RESULTS / name
    if not stored:
        write_report(study := study_of(*sweeps), folder, with_page=False)
        return study
    study = load_study([folder / "runs.csv"])
    with TemporaryDirectory() as fresh:
        write_report(study, Path(fresh), with_page=False)
        paths = *Path(fresh).glob("[!.]*"), folder / "runs.csv", *folder.glob("attention*")
        replace_files(folder, {path.name: path.read_bytes() for path in paths})
    return study
