"""Sends a sweep folder's runs and report to wandb. Runs that it already has are skipped."""

import argparse
from pathlib import Path

from repro.config.schema import WandbConfig
from repro.curves.study import load_study
from repro.errors import UserError
from repro.report.build import write_report
from repro.store.run_folder import find_runs
from repro.tracking.launch import send


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro sync", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep's out_dir")
    parser.add_argument("--mode", choices=["online", "offline"], default="online")
    parser.add_argument("--project", default=WandbConfig.project)
    parser.add_argument("--entity")
    parser.add_argument("--group", help="default: the folder's name")
    parser.add_argument(
        "--force", action="store_true", help="ignore the receipts, as after deleting runs in wandb"
    )
    args = parser.parse_args(arguments)

    folder = args.folder.resolve()
    if not (folder / "runs").is_dir():
        raise UserError(f"{args.folder} has no runs/ folder. Name a sweep's out_dir.")
    write_report(load_study([folder]), folder / "report")
    runs = [run for run in find_runs(folder) if run.header()]
    config = WandbConfig(args.mode, args.project, args.entity, args.group)
    if not send(folder, runs, config, None, args.force):
        raise UserError(
            "wandb refused some runs. Check the connection, `wandb login` and that you may write "
            "to the project. The same command tries again."
        )
    holder = "wandb" if args.mode == "online" else folder / "wandb"
    print(f"{holder} has the report and {len(runs)} run(s).")
