"""Reads `-- COMMAND`, by which a sweep runs the user's own program."""

import argparse

from repro.errors import UserError

TAKE_A_COMMAND = ("train", "search", "plan")
HELP = """\
After `--` comes a program of your own to run in place of repro's trainer, as in
`-- python train.py --lr={lr} --seed={seed} --out={out}`. +args.NAME=A,B sweeps {NAME}. The loss is
read from what it prints, and --pattern, --loss-column and --step-column say how, as for `diagnose`.
"""


def as_overrides(arguments: list[str]) -> list[str]:
    """Turns the command, and the options for reading its loss, into Hydra's overrides."""
    from repro.config.overrides import command_overrides

    if "--" not in arguments:
        return arguments
    at = arguments.index("--")
    if not arguments[at + 1 :]:
        raise UserError("No command follows `--`. Add one, such as python train.py --lr={lr}.")
    parser = argparse.ArgumentParser("repro", add_help=False, allow_abbrev=False)
    for flag in ("--pattern", "--loss-column", "--step-column"):
        parser.add_argument(flag)
    options, others = parser.parse_known_args(arguments[:at])
    return [*others, *command_overrides(arguments[at + 1 :], **vars(options))]
