"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable, Sequence

from repro.config.compose import clear_errors, compose, expand, make_loader
from repro.config.grid import count_cells
from repro.config.overrides import quote_path
from repro.config.schema import Config
from repro.curves.study import DEFAULT_MARGIN
from repro.importers.results_table import OPTIONAL, REQUIRED, TableOptions


def read_sweep(
    command: str,
    description: str,
    arguments: list[str],
    on_count: Callable[[int], None] = lambda count: None,
) -> list[Config]:
    """Parses the arguments of a command that takes a sweep, and returns the sweep's configs."""
    parser = argparse.ArgumentParser(f"repro {command}", description=description)
    parser.add_argument("overrides", nargs="*", help="as for `repro train -m`")
    parser.add_argument("--config-dir", "-cd", help="a folder with more configs")
    parser.add_argument("--multirun", "-m", action="store_true", help="implied")
    args = parser.parse_intermixed_args(arguments)
    loader, overrides = make_loader(args.config_dir), [quote_path(item) for item in args.overrides]
    with clear_errors():
        on_count(count_cells(loader, compose(loader, overrides, multirun=True)))
    return expand(loader, overrides)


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
    csv.add_argument(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column that differs between seeds or repeats, but is no setting",
    )
    csv.add_argument("--encoding", help="if it is not UTF-8, and has no byte-order mark")


def table_options(args: argparse.Namespace, panel_by: Sequence[str] = ()) -> TableOptions:
    named = {name: getattr(args, f"{name}_column") for name in (*REQUIRED, *OPTIONAL)}
    columns = {name: column for name, column in named.items() if column is not None}
    return TableOptions(
        columns, args.by, args.init_loss, args.repeats, args.encoding, panel_by, args.ignore_column
    )
