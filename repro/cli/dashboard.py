"""Creates a wandb workspace with charts of the losses, attention logits and verdicts of runs."""

import argparse
import os

from repro.errors import UserError
from repro.tracking.launch import DEFAULT_PROJECT, is_switched_off
from repro.tracking.workspace import build_workspace


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("repro dashboard", description=__doc__)
    project, entity = os.environ.get("WANDB_PROJECT"), os.environ.get("WANDB_ENTITY")
    parser.add_argument(
        "--project", default=project or DEFAULT_PROJECT, help="default: $WANDB_PROJECT, or repro"
    )
    parser.add_argument("--entity", default=entity, help="default: $WANDB_ENTITY, or yours")
    parser.add_argument("--group", help="show one sweep: the name of its out_dir")
    parser.add_argument("--dry-run", action="store_true", help="list the panels and send nothing")
    args = parser.parse_args(arguments)

    workspace = build_workspace(args.entity or "", args.project, args.group)
    if args.dry_run:
        for section in workspace.sections:
            print(f"{section.name}: {', '.join(panel.title for panel in section.panels)}")
        return
    if is_switched_off():
        raise UserError("WANDB_MODE=disabled, so nothing was sent. Unset it to save the workspace.")
    import wandb

    try:
        workspace.entity = args.entity or wandb.Api(timeout=20).default_entity
        workspace.save()
    except Exception as error:
        raise UserError(
            f"wandb did not take the workspace ({error}). Run `wandb login`, and check that the "
            f"project {args.project} exists: `repro sync` creates it."
        ) from error
    print(workspace.url)
