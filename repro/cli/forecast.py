"""Predicts the best and the largest usable LR of a run, from sweeps of cheaper ones."""

import argparse
import json
import logging
from pathlib import Path

from repro.cli.options import add_margin, add_noise, add_table_options, table_options
from repro.curves.axes import AXES, SHAPE
from repro.curves.study import load_study
from repro.files.writing import json_safe
from repro.forecast import tables
from repro.forecast.figure import write_figure
from repro.forecast.prediction import check_answered, forecast_settings
from repro.text import parse_size, printable

log = logging.getLogger(__name__)

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def count(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a count such as 124M or 1.3e9, but is {text}")
    return size


def figure_path(text: str) -> Path:
    if Path(text).suffix.lower() not in FIGURE_SUFFIXES or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"must name a {' or '.join(FIGURE_SUFFIXES)} file")
    return Path(text)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro forecast", description=__doc__)
    meaning = "a sweep folder, or a CSV file with a size, tokens or batch column"
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help=meaning)
    meaning = "parameters, such as 2.4m, counted as in SOURCE: a sweep omits embedding and head"
    parser.add_argument("--size", type=count, help=meaning)
    for axis in SHAPE:
        parser.add_argument(f"--{axis}", type=count, help=f"the model's {axis}, in place of --size")
    parser.add_argument("--tokens", type=count, help="training tokens, such as 100b")
    meaning = "the batch size, counted as in SOURCE: a sweep counts sequences"
    parser.add_argument("--batch", type=count, help=meaning)
    parser.add_argument(
        "--detail", action="store_true", help="print the fit's points and exponents"
    )
    meaning = "also fit the early attention logit, as Wortsman et al. do"
    parser.add_argument("--logit-fit", action="store_true", help=meaning)
    parser.add_argument("--json", action="store_true", help="print an object for each setting")
    meaning = "draw the fit in this PNG, PDF or SVG file"
    parser.add_argument("--figure", type=figure_path, metavar="FILE", help=meaning)
    add_margin(parser)
    add_noise(parser)
    add_table_options(parser)
    args = parser.parse_intermixed_args(arguments)

    asked = {axis: value for axis in (*AXES, *SHAPE) if (value := getattr(args, axis))}
    if not asked:
        parser.error("describe the run to forecast, with --size, --tokens or --batch")
    if args.json and args.logit_fit:
        parser.error("the logit fit has no JSON: leave out --json or --logit-fit")
    study = load_study(args.sources, args.margin, table_options(args), noise=args.noise)
    forecasts = forecast_settings(study, asked)
    if args.json:
        print(json.dumps(json_safe([tables.record(f) for f in forecasts]), indent=1))
        for note in study.reading_notes:
            log.warning("%s", printable(note))
    else:
        print(tables.printed(forecasts, study, args.detail, args.logit_fit))
    if args.figure:
        write_figure(forecasts, args.figure)
        log.info("Figure: %s", args.figure)
    elif not (args.json or args.detail):
        print("note: --detail prints the fit, and --figure fit.png draws it.")
    check_answered(forecasts)
