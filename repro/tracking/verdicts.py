"""The report's verdicts, for runs whose wandb run is about to close."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from repro.analysis.runs import Run, read_run
from repro.analysis.study import make_study
from repro.config.identity import digest
from repro.store.run_folder import Record, RunFolder, find_runs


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
