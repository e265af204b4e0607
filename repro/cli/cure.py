"""Trains a failed run again, with the same seed and batches, under each plausible remedy."""

import argparse
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from repro.analysis.statements import ending, statement
from repro.cli.json_output import print_json, stdout_to_stderr
from repro.cli.options import add_margin
from repro.report.cures import cure_view, in_words
from repro.store.cure_results import write_cure_result
from repro.store.records import Record
from repro.sweep.cells import Cell
from repro.text import as_notes, paragraphs, table

if TYPE_CHECKING:
    from repro.cure.case import Case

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
    add("run", type=Path, metavar="RUN", help="the run's folder, in OUT_DIR/runs")
    add(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY=VALUE",
        help="how to train, such as run.device=cpu; or data.path and data.val_path, if they moved",
    )
    add("--json", action="store_true", help="print a JSON object, with the best trial first")
    add("--budget", type=seconds, metavar="TIME", help="the most time to train, such as 90s or 2h")
    add("--max-runs", type=count, metavar="N", help="the most runs to train")
    add("--dry-run", action="store_true", help="list the runs and their cost, and train none")
    add(
        "--rescue",
        action="store_true",
        help="apply the remedies in mid-run, to see how late the run could have been saved",
    )
    add(
        "--at",
        type=count,
        action="append",
        default=[],
        metavar="STEP",
        help="a step to rescue from; may be repeated, and implies --rescue",
    )
    add(
        "--config-dir",
        "-cd",
        type=Path,
        metavar="DIR",
        help="the folder of your own model or variant, if the run has one. Its code is run",
    )
    add_margin(parser)
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> None:
    args = parse(arguments)
    from repro.cure.case import read_case
    from repro.sweep.conclusion import raise_failures

    with stdout_to_stderr() if args.json else nullcontext():
        case = read_case(args.run.expanduser(), args.margin, args.overrides, args.config_dir)
        result, trained = _cure(case, args)
    if args.json:
        print_json(result)
    elif not args.dry_run or "untried" not in result:  # a healthy run has no trials to list
        print(describe(result, case))
    raise_failures([cell for cell in trained if cell.folder.result().status == "failed"])


def _cure(case: "Case", args: argparse.Namespace) -> tuple[Record, list[Cell]]:
    """Returns the result, and the cells that were trained for it."""
    from repro.cure import budget, experiment, trials

    kind = "rescue" if args.rescue or args.at else "cure"
    if case.is_healthy:
        return experiment.nothing_to_cure(case, kind), []
    plan = trials.plan_rescue(case, args.at) if kind == "rescue" else trials.plan_cure(case)
    chosen = budget.choose_trials(plan, args.budget, args.max_runs)
    if args.dry_run:
        rows = [
            (trial.from_step, in_words(trial.remedy.purpose), " ".join(trial.remedy.overrides))
            for trial in chosen
        ]
        print(table([("from step", "tries", "overrides"), *rows]) if rows else "All are trained.")
        return experiment.summarise(case, kind, plan), []
    with budget.stopping_after(args.budget):
        experiment.train_trials(chosen)
    result = experiment.summarise(case, kind, plan)
    write_cure_result(case.folder, result)
    return result, [trial.cell for trial in chosen]


def describe(result: Record, case: "Case") -> str:
    """Lays out the run, its trials and the conclusion, and then the notes."""
    run, view = case.run, cure_view(result)
    heading = f"{case.name_of(case.folder)}: {ending(run.final_loss, statement(run, run.risk))}"
    stored = ["`repro report` on the sweep shows these trials on the run's page."]
    stored *= bool(result["trials"])
    notes = as_notes([*view["notes"], *stored])
    return paragraphs(heading, table(view["table"]), view["conclusion"], notes)
