"""Trains a failed run again, with the same seed and batches, under each plausible remedy."""

import argparse
import logging
import re
from contextlib import nullcontext
from pathlib import Path

from repro.cli.json_output import print_json, stdout_to_stderr
from repro.cli.options import add_margin
from repro.report.cures import cure_view
from repro.store.cure_results import write_cure_result
from repro.store.records import Record
from repro.sweep.cells import Cell
from repro.text import table

log = logging.getLogger(__name__)

UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(s|m|min|h)", text)
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is no time such as 90s, 10m or 2h")
    return float(found[1]) * UNITS[found[2]]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("repro cure", description=__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a folder in OUT_DIR/runs")
    add(
        "overrides",
        nargs="*",
        default=[],
        help="run.KEY=VALUE, or data.path and data.val_path if they moved",
    )
    add("--json", action="store_true", help="print one object, with the best trial first")
    add("--budget", type=seconds, metavar="TIME", help="train for at most 90s, 10m, 2h, ...")
    add("--max-runs", type=count, metavar="N", help="train at most so many runs")
    add("--dry-run", action="store_true", help="list the runs and their cost, and train none")
    add("--rescue", action="store_true", help="change things in mid-run, to see how late they help")
    add("--at", type=count, action="append", default=[], metavar="STEP", help="rescue from here")
    add("--config-dir", "-cd", type=Path, help="lets the run's own code run, from here")
    add_margin(parser)
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> None:
    args = parse(arguments)
    from repro.sweep.conclusion import raise_failures

    with stdout_to_stderr() if args.json else nullcontext():
        result, trained = _cure(args)
    if args.json:
        print_json(result)
    elif not args.dry_run or "untried" not in result:  # a healthy run has no trials to list
        print(describe(result))
    raise_failures([cell for cell in trained if cell.folder.result().status == "failed"])


def _cure(args: argparse.Namespace) -> tuple[Record, list[Cell]]:
    """Returns the result, and the cells that were trained for it."""
    from repro.cure import budget, experiment, trials
    from repro.cure.case import read_case

    case = read_case(args.run.expanduser(), args.margin, args.overrides, args.config_dir)
    kind = "rescue" if args.rescue or args.at else "cure"
    if case.is_healthy:
        return experiment.nothing_to_cure(case, kind), []
    plan = trials.plan_rescue(case, args.at) if kind == "rescue" else trials.plan_cure(case)
    chosen = budget.choose_trials(plan, args.budget, args.max_runs)
    if args.dry_run:
        for trial in chosen:
            change = " ".join(trial.remedy.overrides)
            log.info("from step %d, %s  %s", trial.from_step, trial.remedy.purpose, change)
        return experiment.summarise(case, kind, plan), []
    with budget.stopping_after(args.budget):
        experiment.train_trials(chosen)
    result = experiment.summarise(case, kind, plan)
    write_cure_result(case.folder, result)
    log.info("`repro report` on the sweep will show this on the run.")
    return result, [trial.cell for trial in chosen]


def describe(result: Record) -> str:
    view, cause = cure_view(result), result["cause"] and f", {result['cause']}"
    heading = f"{result['name']}: {result['verdict']}{cause}, final loss {result['final_loss']:.3f}"
    parts = [heading], table(view["table"]).splitlines(), view["notes"], [view["conclusion"]]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
