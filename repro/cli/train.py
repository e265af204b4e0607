"""`repro train`: a Hydra app, with checks before it and the report after it."""

import os
import sys

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from repro.config import compose
from repro.config.overrides import quote_path
from repro.search.setting import Answer
from repro.sweep.hydra_app import run_hydra, run_one, run_sweep

HELP = """\
usage: repro train [-m] [KEY=VALUE ...] [--config-dir DIR]

Trains one run, or with -m a sweep over every combination of the comma-separated values.
A sweep ends with a table, advice and a report. Repeat a command to resume it.

  repro train norm=layernorm optim.lr=0.01
  repro train -m norm=none,layernorm optim.lr=0.003,0.03,0.3 seed=0,1 out_dir=outputs/mine
  repro train -m experiment=quick

`norm` chooses the attention's normalisation, `model` the size, `arch` the design, and `experiment`
a ready-made sweep. --config-dir adds your own configs and code. `repro status OUT_DIR` shows the
progress from another terminal. All the choices and settings follow.
"""


def main(arguments: list[str]) -> list[Answer]:
    """Trains, and returns the answers if the sweep is a search."""
    arguments = [quote_path(argument) for argument in arguments]
    # Hydra would print its own tracebacks, where the command prints one message.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sys.argv[0] = "repro train"
    args = get_args_parser().parse_intermixed_args(arguments)
    # Hydra itself refuses overrides that have a flag between them.
    sys.argv[1:] = [*args.overrides, *(a for a in arguments if a not in args.overrides)]
    only_shows = args.help or args.hydra_help or args.cfg or args.info or args.shell_completion
    if args.help:
        print(HELP)
    if only_shows:
        run_hydra()
        return []

    loader = compose.make_loader(args.config_dir)
    master = compose.compose(loader, args.overrides, multirun=True)
    if args.multirun or master.hydra.mode == RunMode.MULTIRUN:
        return run_sweep(loader, master, args.overrides)
    run_one(loader, args.overrides)
    return []
