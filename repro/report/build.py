"""Writes a report's files."""

import json
import logging
from pathlib import Path

from repro.curves.study import Study
from repro.errors import UserError
from repro.files.writing import csv_text, ensure_writable, json_safe, refuse_links_out
from repro.report import tables
from repro.report.ownership import replace_files, with_digests
from repro.report.tables import printed

log = logging.getLogger(__name__)

FIX = "Choose another folder with `repro report --out DIR`."


def write_report(study: Study, folder: Path, with_page: bool = True) -> Path:
    """Returns the file to open. A machine without the plotting libraries still gets the tables."""
    if folder.name == "report" and folder.is_symlink():  # the default, which no user named
        refuse_links_out(folder.parent, folder)
    ensure_writable(folder, FIX)
    texts = {
        "summary.json": json.dumps(json_safe(tables.summary(study)), indent=1) + "\n",
        "runs.csv": csv_text(tables.run_rows(study)),
    }
    figures = {}
    try:
        from repro.report.figures import render_figures
        from repro.report.html import render_page

        figures = render_figures(study)
        if with_page:
            texts["index.html"] = render_page(study)
    except ModuleNotFoundError as error:
        log.warning("%s is not installed, so the report lacks its figures or page.", error.name)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | figures
    try:
        replace_files(folder, with_digests(files))
    except OSError as error:
        raise UserError(f"Cannot write the report in {folder}: {error.strerror}. {FIX}") from error
    return folder / ("index.html" if "index.html" in files else "summary.json")


def publish(study: Study, out: Path) -> None:
    print(f"\n{printed(study)}\n", flush=True)
    print(f"Report: {write_report(study, out)}")
