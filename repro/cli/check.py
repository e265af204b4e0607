"""A gate for CI. It exits with 1 if a run was unstable, crashed or is missing.

With --against, runs may fail, as the highest LRs of a sweep do. It then exits with 1 only if a
curve's best loss or its largest usable LR is clearly worse than the baseline's.
"""

import argparse
from pathlib import Path

from repro.cli.options import add_margin, add_noise, add_table_options, table_options
from repro.curves.gate import failures, lost_runs, regressions
from repro.curves.study import load_study
from repro.errors import RunsFailed
from repro.text import counted, printable


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro check", description=__doc__)
    parser.add_argument("source", type=Path, metavar="DIR", help="a sweep folder, or a CSV file")
    meaning = "an earlier sweep's folder, or its report's runs.csv"
    parser.add_argument("--against", type=Path, metavar="BASELINE", help=meaning)
    add_margin(parser)
    add_noise(parser)
    add_table_options(parser)
    args = parser.parse_intermixed_args(arguments)

    source, options = args.source.expanduser(), table_options(args)
    study = load_study([source], args.margin, options)
    if args.against:
        baseline = load_study([args.against.expanduser()], args.margin, options)
        found = regressions(study, baseline, args.noise)
        passed = "No best loss and no largest usable LR is clearly worse than the baseline's."
    else:
        found = failures(study) + lost_runs(source, study)
        passed = f"{counted(len(study.runs), 'run')} finished, and none was unstable."
    print("\n".join(map(printable, found)) or passed, flush=True)
    if found:
        raise RunsFailed(f"The check found {counted(len(found), 'problem')}.")
