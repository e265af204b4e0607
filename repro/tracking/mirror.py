"""The mirror process: follows run folders, and copies what appears in them to wandb.

It reads its order as one line of JSON. When its input closes, it sends the rest and exits.
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path

from repro.analysis.runs import read_folder
from repro.analysis.study import Study, make_study
from repro.config.schema import WandbConfig
from repro.store.run_folder import RunFolder
from repro.store.wandb_files import RECEIPT_FORMAT
from repro.tracking.client import finish_run, start_run
from repro.tracking.follower import EXIT_CODES, RESULT_KEYS, FinalVerdict, Follower
from repro.tracking.verdicts import LiveVerdicts, verdict_fields

__all__ = ["EXIT_CODES", "RECEIPT_FORMAT", "RESULT_KEYS", "Follower", "send_report", "start_run"]

POLL_SECONDS = 2.0


def send_report(
    out_dir: Path, config: WandbConfig, study: Study | None = None, force: bool = False
) -> None:
    """The tables and figures."""
    import wandb

    from repro.report.ownership import FIGURE
    from repro.report.tables import panel_table, run_rows

    study = study or make_study(*read_folder(out_dir))
    runs = run_rows(study)
    header = panel_table(study.panels[0])[0]
    curves = [[panel.title, *row] for panel in study.panels for row in panel_table(panel)[1:]]
    content = {
        "curves": wandb.Table(["panel", *header], curves),
        "runs": wandb.Table(
            list(runs[0]), [list(row.values()) for row in runs], allow_mixed_types=True
        ),
    }
    for path in sorted((out_dir / "report").glob("*.png")):
        if FIGURE.fullmatch(path.name):
            content[f"figures/{path.stem}"] = wandb.Image(str(path))
    run = start_run(out_dir, config, "summary", "summary", force)
    run.log(content)
    finish_run(run)


def poll_all(followers: Sequence[Follower], last_call: bool, verdicts: FinalVerdict) -> int:
    """Returns how many failed. Those are left for `repro sync`."""
    failures = 0
    for follower in followers:
        try:
            if not follower.done:
                follower.poll(last_call, verdicts)
        except Exception:
            traceback.print_exc()
            follower.done, failures = True, failures + 1
    return failures


def main() -> int:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    order = json.loads(sys.stdin.readline())
    out_dir, force, live = Path(order["out_dir"]), order.get("force", False), not order["report"]
    followers = [
        Follower(RunFolder(Path(path)), WandbConfig(**config), force, live)
        for path, config in order["runs"]
    ]
    if not live:
        study = make_study(*read_folder(out_dir))
        final = verdict_fields(study.runs)
        failures = poll_all(followers, True, lambda folder: final.get(folder.path.name, {}))
        send_report(out_dir, WandbConfig(**order["report"]), study, force)
        return min(failures, 1)

    closed = threading.Event()

    def await_end() -> None:
        sys.stdin.read()
        closed.set()

    threading.Thread(target=await_end, daemon=True).start()
    verdicts = LiveVerdicts(out_dir, [follower.folder for follower in followers])
    failures = 0
    while not closed.wait(POLL_SECONDS):
        failures += poll_all(followers, False, verdicts)
    verdicts.in_training.clear()
    return min(failures + poll_all(followers, True, verdicts), 1)


if __name__ == "__main__":
    sys.exit(main())
