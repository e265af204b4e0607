"""Finds the best and the largest usable LR of each setting of a sweep, by training."""

import argparse
from contextlib import nullcontext
from dataclasses import asdict

from repro.cli import train
from repro.cli.json_output import print_json, stdout_to_stderr
from repro.cli.options import positive


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro search", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for `repro train -m`. Any optim.lr is ignored")
    add("--tolerance", type=positive, help="the factor to which an LR is found (default 1.2)")
    add("--margin", type=positive, help="nats above the best loss that are usable (default 0.2)")
    add("--runs", type=int, metavar="N", help="the most runs to train, over all settings")
    add("--json", action="store_true", help="print one list, an object a setting")
    add("--config-dir", "-cd", help="a folder with more configs")
    add("--multirun", "-m", action="store_true", help="implied")
    args = parser.parse_intermixed_args(arguments)

    options = {name: getattr(args, name) for name in ("tolerance", "margin", "runs")}
    command = ["-m", "hydra/sweeper=search", *args.overrides]
    command += [
        f"hydra.sweeper.{key}={value}" for key, value in options.items() if value is not None
    ]
    command += ["--config-dir", args.config_dir] if args.config_dir else []
    with stdout_to_stderr() if args.json else nullcontext():
        answers = train.main(command)
    if args.json:
        print_json([asdict(answer) for answer in answers])
