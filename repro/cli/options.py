"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable, Sequence

from repro.analysis.margin import DEFAULT_MARGIN
from repro.cli import own_command
from repro.config.compose import clear_errors, compose, expand, make_loader
from repro.config.grid import count_cells
from repro.config.overrides import quote_path
from repro.config.schema import Config
from repro.curves.noise import ASSUMED_NOISE
from repro.importers.results_table import BLANKS, OPTIONAL, REQUIRED, TableOptions

ENCODING_HELP = "the text encoding, such as cp1252, of a file that is not UTF-8"
COLUMN_WORDS = {
    "lr": "the peak learning rate",
    "final_loss": "the loss at the end of training",
    "norm": "the variant or setting that a run belongs to",
    "init_loss": "the loss before training, at which a diverged run is counted",
    "seed": "the seed",
    "status": "whether the run finished",
    "size": "the model's size",
    "tokens": "the number of training tokens",
    "batch": "the batch size",
}


def read_sweep(
    command: str,
    description: str,
    arguments: list[str],
    on_count: Callable[[int], None] = lambda count: None,
) -> list[Config]:
    """Parses the arguments of a command that takes a sweep, and returns the sweep's configs."""
    parser = argparse.ArgumentParser(f"repro {command}", description=description)
    add_sweep(parser)
    args = parser.parse_intermixed_args(arguments)
    loader, overrides = make_loader(args.config_dir), [quote_path(item) for item in args.overrides]
    with clear_errors():
        on_count(count_cells(loader, compose(loader, overrides, multirun=True)))
    return expand(loader, overrides)


def add_sweep(parser: argparse.ArgumentParser) -> None:
    add, parser.epilog = parser.add_argument, own_command.HELP
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="the sweep, as for `repro train -m`: for example model=0.3m norm=none,layernorm",
    )
    add("--config-dir", "-cd", metavar="DIR", help="a folder with your own configs and code")
    add("--multirun", "-m", action="store_true", help="accepted, and changes nothing")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, but is {text}")
    return float(text)


def add_margin(parser: argparse.ArgumentParser) -> None:
    meaning = (
        f"a final loss this far above the best counts as clearly worse (default {DEFAULT_MARGIN}, "
        "or half of what training gains if that is less)"
    )
    parser.add_argument("--margin", type=positive, metavar="NATS", help=meaning)


def add_noise(parser: argparse.ArgumentParser) -> None:
    meaning = (
        "for a sweep with one seed: the standard deviation over seeds of the final loss at the "
        f"best LR (default {ASSUMED_NOISE}, as in small models)"
    )
    parser.add_argument("--noise", type=positive, metavar="NATS", help=meaning)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    csv = parser.add_argument_group(
        "for CSV files",
        "Name your own columns. The LR and the final loss are required. '' ignores a column.",
    )
    for name in (*REQUIRED, *OPTIONAL):
        flag = f"--{name.replace('_', '-')}-column"
        csv.add_argument(
            flag,
            dest=f"{name}_column",
            metavar="NAME",
            help=f"{COLUMN_WORDS[name]} (default: {name})",
        )
    csv.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="NAME",
        help="a further column whose values each get their own loss-against-LR curve",
    )
    csv.add_argument(
        "--init-loss",
        type=positive,
        metavar="LOSS",
        help="the loss before training, where a row has none",
    )
    csv.add_argument(
        "--repeats",
        action="store_true",
        help="read rows with the same settings and LR as further seeds",
    )
    csv.add_argument(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column that varies but is not a setting, such as a run's name or its time",
    )
    csv.add_argument("--blank", choices=BLANKS, help="what became of a run whose loss is empty")
    csv.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)


def table_options(args: argparse.Namespace, panel_by: Sequence[str] = ()) -> TableOptions:
    named = {name: getattr(args, f"{name}_column") for name in (*REQUIRED, *OPTIONAL)}
    columns = {name: column for name, column in named.items() if column is not None}
    return TableOptions(
        columns,
        args.by,
        args.init_loss,
        args.repeats,
        args.encoding,
        panel_by,
        args.ignore_column,
        args.blank,
    )
