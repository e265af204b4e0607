"""Builds the report from sweep folders, loss logs, or CSV files of anyone's results."""

import argparse
from pathlib import Path

from repro.cli.diagnose import add_log_options, log_options
from repro.cli.options import add_margin, add_noise, add_table_options, table_options
from repro.curves.labels import named
from repro.curves.study import load_study
from repro.errors import UserError
from repro.report.build import publish
from repro.report.style import FigureChoice
from repro.text import printable


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro report", description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument(
        "--out", type=Path, help="default: SOURCE/report for one folder, else ./report"
    )
    add_margin(parser)
    add_noise(parser)
    parser.add_argument(
        "--panel-by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column or setting whose values each get a panel, as those of `size` do",
    )
    paper = parser.add_argument_group("for a paper", "NAME is a curve's name in the table.")
    meaning = "show this curve as LABEL in the figures, the tables and the page; can be repeated"
    paper.add_argument("--label", action="append", default=[], metavar="NAME=LABEL", help=meaning)
    meaning = "draw only these curves in the PNG and PDF figures; no number changes"
    paper.add_argument("--only", action="append", default=[], metavar="NAME", help=meaning)
    paper.add_argument("--title", type=printable, help="the figures' title; '' gives none")
    add_table_options(parser)
    add_log_options(parser)
    args = parser.parse_intermixed_args(arguments)

    options = table_options(args, args.panel_by)
    one_folder = len(args.sources) == 1 and args.sources[0].is_dir()
    out = args.out or (args.sources[0] if one_folder else Path()) / "report"
    if (out / "runs.csv").resolve() in [source.resolve() for source in args.sources]:
        raise UserError(f"The report would overwrite {out / 'runs.csv'}. Choose another --out.")
    study = load_study(
        args.sources, args.margin, options, args.label, args.noise, log_options(args)
    )
    publish(study, out, FigureChoice(named(study.curves, args.only), args.title))
