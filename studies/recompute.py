"""Computes the published tables and claims again from their stored runs, with no training.

The figures of attention need the runs' logs, so they stay as they are.
"""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from repro.curves.study import Study, load_study
from repro.report.build import write_report
from repro.report.figures import render_figures
from repro.report.ownership import MANIFEST, replace_files
from studies import comparisons, forecasts, scorecard, searches, transfer
from studies.claims import CLAIMS
from studies.publishing import fill_blocks, write_csv, write_readme
from studies.sweeps import RESULTS

# These tests read only final losses. The others read logs or timings, which are not published.
CLAIMS_FROM_LOSSES = (1, 4, 5, 6, 7, 8, 12, 15)


class Stored:
    """Stands in for training, in the pages of `comparisons`."""

    def report(self, name: str, *sweeps: str) -> Study:
        folder = RESULTS / name
        study = load_study([folder / "runs.csv"])
        kept = [folder / "runs.csv", *folder.glob("attention*")]
        with TemporaryDirectory() as fresh:
            write_report(study, Path(fresh), with_page=False)
            made = [path for path in Path(fresh).iterdir() if not path.name.startswith(".")]
            replace_files(folder, {path.name: path.read_bytes() for path in (*made, *kept)})
        return study

    def write_page(self, name: str, title: str, body: str, sweeps: Sequence[str]) -> None:
        head = (RESULTS / name / "README.md").read_text(encoding="utf-8").split("\n\n")[1]
        write_readme(name, title, re.findall(r"^- (.*)", head, re.MULTILINE)[1:], body)
