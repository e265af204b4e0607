"""Trains a failed run again, with the same seed and batches, under each plausible remedy."""

import argparse
import json
import logging
import re
import sys
from pathlib import Path

from repro.cli.options import add_margin
from repro.errors import UserError
from repro.files.writing import json_safe
from repro.report.cures import cure_view
from repro.store.cure_results import write_cure_result
from repro.store.records import Record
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
    add("overrides", nargs="*", default=[], help="run.KEY=VALUE, or data.path=PATH if it has moved")
    add("--json", action="store_true", help="print one object, with the best trial first")
    add("--budget", type=seconds, metavar="TIME", help="train for at most 90s, 10m, 2h, ...")
    add("--max-runs", type=count, metavar="N", help="train at most so many runs")
    add("--dry-run", action="store_true", help="list the runs and their cost, and train none")
    add("--rescue", action="store_true", help="change things in mid-run, to see how late they help")
    add("--at", type=count, action="append", default=[], metavar="STEP", help="rescue from here")
    add("--config-dir", "-cd", type=Path, help="as for `repro train`, if the run needed it")
    add_margin(parser)
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> None:
    args = parse(arguments)
    from repro.cure import budget, experiment, trials
    from repro.cure.case import read_case
    from repro.sweep.conclusion import raise_failures

    if args.config_dir:
        if not args.config_dir.is_dir():
            raise UserError(f"--config-dir {args.config_dir} is not a folder.")
        sys.path.append(str(args.config_dir.absolute()))
    case = read_case(args.run.expanduser(), args.margin, args.overrides)
    kind = "rescue" if args.rescue or args.at else "cure"
    if case.is_healthy:
        _print(experiment.nothing_to_cure(case, kind), args.json)
        return
    plan = trials.plan_rescue(case, args.at) if kind == "rescue" else trials.plan_cure(case)
    chosen = budget.choose_trials(plan, args.budget, args.max_runs)
    if args.dry_run:
        for trial in chosen:
            change = " ".join(trial.remedy.overrides)
            log.info("from step %d, %s  %s", trial.from_step, trial.remedy.purpose, change)
    else:
        with budget.stopping_after(args.budget):
            experiment.train_trials(chosen)
    result = experiment.summarise(case, kind, plan)
    if not args.dry_run:
        write_cure_result(case.folder, result)
        log.info("`repro report` on the sweep will show this on the run.")
    if args.json or not args.dry_run:
        _print(result, args.json)
    if not args.dry_run:
        raise_failures(
            [trial.cell for trial in chosen if trial.cell.folder.result().status == "failed"]
        )


def _print(result: Record, as_json: bool) -> None:
    print(json.dumps(json_safe(result), indent=1) if as_json else describe(result))


def describe(result: Record) -> str:
    view, cause = cure_view(result), result["cause"] and f", {result['cause']}"
    heading = f"{result['name']}: {result['verdict']}{cause}, final loss {result['final_loss']:.3f}"
    parts = [heading], table(view["table"]).splitlines(), view["notes"], [view["conclusion"]]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
