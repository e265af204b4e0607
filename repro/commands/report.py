"""Builds the report from sweep folders, or from CSV files of anyone's results."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from repro.analysis.results_table import OPTIONAL, REQUIRED, TableOptions, read_results
from repro.analysis.runs import read_folder
from repro.analysis.study import DEFAULT_MARGIN, Study, make_study
from repro.errors import UserError
from repro.report.build import write_report
from repro.report.tables import printed


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, but is {text}")
    return float(text)


def add_margin(parser: argparse.ArgumentParser) -> None:
    meaning = "nats above the best loss that count as clearly worse (default %(default)s)"
    parser.add_argument("--margin", type=positive, default=DEFAULT_MARGIN, help=meaning)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    csv = parser.add_argument_group("for CSV files", "An empty NAME ignores an optional column.")
    for name in (*REQUIRED, *OPTIONAL):
        flag = f"--{name.replace('_', '-')}-column"
        csv.add_argument(flag, dest=f"{name}_column", metavar="NAME", help=f"default: {name}")
    csv.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="NAME",
        help="a column that also tells curves apart",
    )
    csv.add_argument("--init-loss", type=positive, help="for rows that have none")
    csv.add_argument(
        "--repeats", action="store_true", help="rows that repeat a cell are further seeds"
    )
    csv.add_argument("--encoding", help="if it is neither UTF-8 nor UTF-16")


def table_options(args: argparse.Namespace, panel_by: Sequence[str] = ()) -> TableOptions:
    named = {name: getattr(args, f"{name}_column") for name in (*REQUIRED, *OPTIONAL)}
    columns = {name: column for name, column in named.items() if column is not None}
    return TableOptions(columns, args.by, args.init_loss, args.repeats, args.encoding, panel_by)


def load_study(
    sources: Sequence[Path], margin: float = DEFAULT_MARGIN, options: TableOptions | None = None
) -> Study:
    options = options or TableOptions()
    runs, notes = [], []
    for source in {path.resolve(): path for path in sources}.values():
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        found = read_folder(source) if source.is_dir() else read_results(source, options)
        runs += found[0]
        notes += found[1]
    return make_study(runs, notes, margin, options.panel_by)


def publish(study: Study, out: Path) -> None:
    print(f"\n{printed(study)}\n", flush=True)
    print(f"Report: {write_report(study, out)}")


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
