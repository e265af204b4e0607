"""`repro train`: a Hydra app, with checks before it and the report after it."""

import re

from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode

from repro.api.sweeps import run_sweep
from repro.cli import own_command
from repro.config import compose
from repro.config.overrides import quote_path
from repro.errors import UserError
from repro.sweep.hydra_app import run_one, show_only

HELP = f"""\
usage: repro train [-m] [KEY=VALUE ...] [--config-dir DIR] [-- COMMAND]

Trains one run, or with -m a sweep over every combination of the comma-separated values.
A sweep ends with a table, advice and a report. Repeat a command to resume it.

  repro train norm=layernorm optim.lr=0.01
  repro train -m norm=none,layernorm optim.lr=0.003,0.03,0.3 seed=0,1 out_dir=outputs/mine
  repro train -m experiment=quick

{own_command.HELP}
`norm` chooses the attention's normalisation, `model` the size, `arch` the design, and `experiment`
a ready-made sweep. --config-dir adds your own configs and code. `repro status OUT_DIR` shows the
progress from another terminal. All the choices and settings follow.
"""


def main(arguments: list[str]) -> None:
    arguments = [quote_path(argument) for argument in arguments]
    parser = get_args_parser()
    parser.prog = "repro train"
    args = parser.parse_intermixed_args(arguments)
    if args.config_name or args.config_path or args.experimental_rerun:
        raise UserError("Name your own config with --config-dir DIR and experiment=NAME.")
    loader = compose.make_loader(args.config_dir)
    if args.help:
        print(f"{HELP}\n{_choices(loader)}\n")
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        show_only(args, parser)
        return

    master = compose.compose(loader, args.overrides, multirun=True)
    if args.multirun or master.hydra.mode == RunMode.MULTIRUN:
        run_sweep(args.overrides, config_dir=args.config_dir, verbose=True)
    else:
        run_one(loader, args.overrides)


def _choices(loader: ConfigLoader) -> str:
    """Leaves out the experiments that only test a published claim."""
    return "\n".join(
        f"{group}: "
        + ", ".join(x for x in loader.get_group_options(group) if not re.match(r"claim\d", x))
        for group in sorted({*loader.list_groups("")} - {"hydra", "base", "__pycache__"})
    )
