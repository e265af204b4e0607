"""The mirror process: follows run folders, and copies what appears in them to wandb.

It reads its order as one line of JSON. When its input closes, it sends the rest and exits.
"""

import json
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from repro.analysis.runs import Run, read_folder, read_run
from repro.config.identity import digest
from repro.config.schema import WandbConfig
from repro.curves.study import Study, make_study
from repro.store.run_folder import Record, RunFolder, find_runs
from repro.tracking.client import finish_run, start_run
from repro.tracking.follower import FinalVerdict, Follower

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


def verdict_fields(runs: Iterable[Run]) -> dict[str, Record]:
    """By the run's name, as in result.json."""
    return {
        run.name: {
            "verdict": run.verdict.name,
            "verdict_step": run.verdict.step,
            "reason": run.verdict.reason,
            "cause": run.cause,
        }
        for run in runs
        if run.verdict
    }


class LiveVerdicts:
    """`degraded` takes the runs at lower LRs, and an offline run cannot be amended once closed.

    So a run waits for those of them that are `in_training`.
    """

    def __init__(self, out_dir: Path, in_training: Iterable[RunFolder]) -> None:
        self.in_training = set(in_training)
        self._lower: dict[RunFolder, list[RunFolder]] = {}
        curves = defaultdict(list)
        for folder in find_runs(out_dir):
            if header := folder.header():
                settings = header["settings"]
                curves[digest(settings | {"optim.lr": None})].append((settings["optim.lr"], folder))
        for curve in curves.values():
            for lr, folder in curve:
                self._lower[folder] = [other for its_lr, other in curve if its_lr < lr]

    def __call__(self, folder: RunFolder) -> Record | None:
        lower = self._lower.get(folder, [])
        if any(f in self.in_training and f.status() != "finished" for f in lower):
            return None
        # The end of an earlier sweep has settled this, with the whole folder at hand.
        if not lower or (folder.result() or {}).get("verdict") == "degraded":
            return {}
        study = make_study([read_run(each, "", []) for each in (*lower, folder)])
        return verdict_fields(study.runs).get(folder.path.name, {})
