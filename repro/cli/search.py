"""Finds the best and the largest usable LR of each setting of a sweep, by training.

The search chooses its own LRs, so it ignores optim.lr. An LR is usable if its final loss is within
the margin of the best.
"""

import argparse
from contextlib import nullcontext
from dataclasses import asdict

from repro.api.sweeps import run_search
from repro.cli.json_output import print_json, stdout_to_stderr
from repro.cli.options import add_margin, add_noise, add_sweep, positive


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro search", description=__doc__)
    add = parser.add_argument
    add_sweep(parser)
    add(
        "--tolerance",
        type=positive,
        metavar="FACTOR",
        help="the factor within which the interval should hold the largest usable LR (default 1.2)",
    )
    add_margin(parser)
    add_noise(parser)
    add("--runs", type=int, metavar="N", help="the most runs to train, over all settings")
    add("--json", action="store_true", help="print a JSON list, with an object for each setting")
    args = parser.parse_intermixed_args(arguments)

    options = {name: getattr(args, name) for name in ("tolerance", "margin", "noise", "runs")}
    with stdout_to_stderr() if args.json else nullcontext():
        answers = run_search(args.overrides, config_dir=args.config_dir, verbose=True, **options)
    if args.json:
        print_json([asdict(answer) for answer in answers])
