"""Predicts the largest usable LR and the best LR of a size, from a sweep over smaller ones."""

import argparse
import json
import logging
from pathlib import Path

from repro.cli.options import add_margin, add_table_options, table_options
from repro.curves.study import load_study
from repro.errors import UserError
from repro.files.writing import json_safe
from repro.forecast import tables
from repro.forecast.figure import write_figure
from repro.forecast.trends import forecast_settings
from repro.text import listed, parse_size, printable

log = logging.getLogger(__name__)

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def parameter_count(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a count such as 124M or 1.3e9, but is {text}")
    return size


def figure_path(text: str) -> Path:
    if Path(text).suffix.lower() not in FIGURE_SUFFIXES or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"must name a {' or '.join(FIGURE_SUFFIXES)} file")
    return Path(text)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro forecast", description=__doc__)
    meaning = "a sweep folder, or a CSV file with a size column"
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help=meaning)
    meaning = "parameters, such as 2.4m, counted as in SOURCE: a sweep omits embedding and head"
    parser.add_argument("--size", required=True, type=parameter_count, help=meaning)
    parser.add_argument("--json", action="store_true", help="print an object for each setting")
    meaning = "draw the fit in this PNG, PDF or SVG file"
    parser.add_argument("--figure", type=figure_path, metavar="FILE", help=meaning)
    add_margin(parser)
    add_table_options(parser)
    args = parser.parse_intermixed_args(arguments)

    study = load_study(args.sources, args.margin, table_options(args))
    if not any(curve.size for curve in study.curves):
        raise UserError(
            "A forecast needs each run's size as a parameter count, such as 124M or 1.3e9. In a "
            "CSV file, call that column `size`, or name it with --size-column."
        )
    forecasts = forecast_settings(study, args.size)
    if args.json:
        print(json.dumps(json_safe([tables.record(f) for f in forecasts]), indent=1))
        for note in tables.reading_notes(study):
            log.warning("%s", printable(note))
    else:
        print(tables.printed(forecasts, study))
    if args.figure:
        write_figure(forecasts, args.figure)
        log.info("Figure: %s", args.figure)
    elif not args.json:
        print("--figure fit.png draws the fit.")
    if not any(f.usable.lr for f in forecasts):
        reasons = [f"{f.name}: {f.usable.refusal}" for f in forecasts]
        raise UserError(f"No forecast for {printable(listed(reasons, 3))}")
