"""The mirror process: follows run folders, and copies what appears in them to wandb.

It reads its order as one line of JSON. When its input closes, it sends the rest and exits.
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from repro.analysis.runs import Run, read_folder, verdict_fields
from repro.config.schema import WandbConfig
from repro.curves.grouping import CurveIndex
from repro.curves.study import DEFAULT_MARGIN, Study, make_study
from repro.store.records import Record
from repro.store.run_folder import RunFolder, find_runs
from repro.tracking.follower import FinalVerdict, Follower, finish_run, start_run

POLL_SECONDS = 2.0


def send_report(
    out_dir: Path, config: WandbConfig, study: Study | None = None, force: bool = False
) -> None:
    """Sends the report's tables and figures, as a wandb run of their own."""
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


class LiveVerdicts:
    """Judges a finished run as the report will, once the runs at lower LRs have finished too.

    It waits for them because an offline wandb run cannot be amended once it is closed.
    """

    def __init__(self, out_dir: Path, in_training: Iterable[RunFolder]) -> None:
        self.in_training, self._index = set(in_training), CurveIndex(find_runs(out_dir))

    def __call__(self, folder: RunFolder) -> Record | None:
        lower = self._index.at_lower_lrs(folder)
        if any(f in self.in_training and not f.result().is_finished for f in lower):
            return None
        return _fields_of(self._index.judge(folder, DEFAULT_MARGIN, []))


def _fields_of(run: Run | None) -> Record:
    return verdict_fields(run.verdict, run.cause, run.evidence) if run and run.verdict else {}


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
        judged = study.by_folder
        failures = poll_all(followers, True, lambda folder: _fields_of(judged.get(folder)))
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
