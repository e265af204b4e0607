"""Builds the report from sweep folders, or from CSV files of anyone's results."""

import argparse
from pathlib import Path

from repro.cli.options import add_margin, add_table_options, table_options
from repro.curves.study import load_study
from repro.errors import UserError
from repro.report.build import publish


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro report", description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument(
        "--out", type=Path, help="default: SOURCE/report for one folder, else ./report"
    )
    add_margin(parser)
    parser.add_argument(
        "--panel-by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column or setting whose values each get a panel, as those of `size` do",
    )
    add_table_options(parser)
    args = parser.parse_intermixed_args(arguments)

    options = table_options(args, args.panel_by)
    one_folder = len(args.sources) == 1 and args.sources[0].is_dir()
    out = args.out or (args.sources[0] if one_folder else Path()) / "report"
    if (out / "runs.csv").resolve() in [source.resolve() for source in args.sources]:
        raise UserError(f"The report would overwrite {out / 'runs.csv'}. Choose another --out.")
    publish(load_study(args.sources, args.margin, options), out)
