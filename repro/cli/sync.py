"""Sends a sweep folder's runs and report to wandb. Runs that it already has are skipped."""

import argparse
from pathlib import Path

from repro.config.schema import WandbConfig
from repro.curves.study import load_study
from repro.errors import UserError
from repro.report.build import write_report
from repro.store.run_folder import METRICS, find_runs
from repro.sweep.registration import check_links
from repro.text import counted
from repro.tracking.client import files_root
from repro.tracking.launch import is_switched_off, send

EARLIER = "where the sweep was sent"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro sync", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep's out_dir")
    parser.add_argument(
        "--mode",
        choices=["online", "offline"],
        default="online",
        help="offline writes files for `wandb sync` (default: online)",
    )
    parser.add_argument("--project", help=f"default: $WANDB_PROJECT, {EARLIER}, or repro")
    parser.add_argument("--entity", help=f"default: $WANDB_ENTITY, {EARLIER}, or yours")
    parser.add_argument("--group", help=f"default: $WANDB_RUN_GROUP, {EARLIER}, or DIR's name")
    parser.add_argument(
        "--force", action="store_true", help="send every run again, as after deleting them in wandb"
    )
    args = parser.parse_args(arguments)

    folder = args.folder.resolve()
    if not (folder / "runs").is_dir():
        raise UserError(f"{args.folder} has no runs/ folder. Name a sweep's out_dir.")
    if is_switched_off():
        raise UserError("WANDB_MODE=disabled, so nothing was sent. Unset it to send this sweep.")
    check_links(folder)
    write_report(load_study([folder]), folder / "report")
    runs = [run for run in find_runs(folder) if run.header()]
    runs = [run for run in runs if run.log_state(METRICS) or run.result().status != "unfinished"]
    config = WandbConfig(args.mode, args.project, args.entity, args.group)
    if not send(folder, [(run, config) for run in runs], config, args.force):
        raise UserError(
            "wandb did not get everything. Check the connection, `wandb login` and that you may "
            "write to the project. The same command tries again."
        )
    holder = "wandb" if args.mode == "online" else files_root(folder) / "wandb"
    print(f"{holder} has the report and {counted(len(runs), 'run')}.")
