"""Writes a report's files."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repro.curves.study import Study
from repro.errors import UserError
from repro.files.writing import csv_text, ensure_writable, json_safe, refuse_links_out
from repro.report import paper_tables, tables
from repro.report.ownership import replace_files
from repro.report.style import EVERY_CURVE, FigureChoice
from repro.text import as_notes

log = logging.getLogger(__name__)

FIX = "Choose another folder with `repro report --out DIR`."


def write_report(
    study: Study, folder: Path, with_page: bool = True, choice: FigureChoice = EVERY_CURVE
) -> Path:
    """Returns the file to open. A machine without the plotting libraries still gets the tables."""
    if folder.name == "report" and folder.is_symlink():  # the default, which no user named
        refuse_links_out(folder.parent, folder)
    ensure_writable(folder, FIX)
    texts = {
        "summary.json": json.dumps(json_safe(tables.summary(study)), indent=1) + "\n",
        "runs.csv": csv_text(tables.run_rows(study)),
        "summary.csv": csv_text(tables.curve_rows(study)),
        "summary.md": paper_tables.markdown(study),
    }
    with _if_installed("summary.tex"):
        texts["summary.tex"] = paper_tables.latex(study)
    figures = {}
    with _if_installed("its figures or page"):
        from repro.report.figures import render_figures
        from repro.report.html import render_page

        figures = render_figures(study, choice)
        if with_page:
            texts["index.html"] = render_page(study)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | figures
    try:
        replace_files(folder, files)
    except OSError as error:
        raise UserError(f"Cannot write the report in {folder}: {error.strerror}. {FIX}") from error
    return folder / ("index.html" if "index.html" in files else "summary.json")


@contextmanager
def _if_installed(part: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        log.warning("%s is not installed, so the report lacks %s.", error.name, part)


def publish(study: Study, out: Path, choice: FigureChoice = EVERY_CURVE, text: str = "") -> None:
    """Prints `text` or the results, and then the notes, even if the files cannot be written."""
    print(f"\n{text or tables.printed(study)}\n", flush=True)
    try:
        print(f"Report: {write_report(study, out, choice=choice)}")
        if choice.only:
            print("The figures show the chosen curves. The tables and the page have them all.")
    finally:
        if study.notes:
            print(f"\n{as_notes(study.notes)}", flush=True)
