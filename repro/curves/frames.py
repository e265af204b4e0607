"""Loads a sweep as tidy pandas frames, and a run's head maps as arrays."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repro.analysis.runs import Run, read_folder
from repro.curves.study import make_study
from repro.errors import UserError
from repro.importers.results_table import LABEL_PREFIX
from repro.store.metric_names import ROUTER_SIGNALS, flatten_probe
from repro.store.records import Record
from repro.store.run_folder import HEAD_MAPS, RunFolder

if TYPE_CHECKING:
    from pandas import DataFrame

KEYS = ["run", "norm", "lr", "seed"]


@dataclass(frozen=True, eq=False)
class Frames:
    """The frames of one sweep. It unpacks as `runs, steps, heads`.

    Each starts with the columns in KEYS. A number that was not finite is NaN.
    """

    runs: "DataFrame"
    """A row for each run: its folder, outcome and settings."""
    steps: "DataFrame"
    """A row for each run and step. Steps with a probe also hold any routers' signals."""
    heads: "DataFrame"
    """A row for each run, probe, layer and head."""
    layers: "DataFrame"
    """A row for each run, probe and layer."""

    def __getitem__(self, index: int) -> "DataFrame":
        return (self.runs, self.steps, self.heads)[index]

    def __iter__(self) -> Iterator["DataFrame"]:
        return (self[index] for index in range(3))


def load_runs(folder: str | os.PathLike[str], margin: float | None = None) -> Frames:
    """Loads a sweep's runs, steps, heads and layers.

    The verdicts are the report's. Its notes, such as on a damaged run, are in `runs.attrs`.
    """
    import pandas as pd

    study = make_study(*read_folder(Path(folder).expanduser()), margin)
    runs, steps, heads, layers = [], [], [], []
    for curve in study.curves:
        for run in curve.runs:
            keys = dict(zip(KEYS, (run.name, curve.labels["norm"], run.lr, run.seed), strict=True))
            own = {**keys, "curve": curve.name, **_outcome(run)}
            runs.append(own | {LABEL_PREFIX * (k in own) + k: v for k, v in run.settings.items()})
            logs = run.logs
            assert logs is not None
            routers = {probe["step"]: _of_routers(probe) for probe in logs.probes}
            steps += [keys | _renamed(row) | routers.get(row["step"], {}) for row in logs.metrics]
            heads += [
                {**keys, **row} for probe in logs.probes for row in _by(probe, "layer", "head")
            ]
            layers += [keys | row for probe in logs.probes for row in _by(probe, "layer")]
    frames = Frames(
        *(
            pd.DataFrame(rows) if rows else pd.DataFrame(columns=KEYS)
            for rows in (runs, steps, heads, layers)
        )
    )
    frames.runs.attrs["notes"] = study.notes
    return frames


def load_head_maps(run: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Loads `step`, and `max_logit`, `entropy` and `saturated` as [step, layer, head]."""
    if (maps := RunFolder(Path(run).expanduser()).head_maps()) is None:
        raise UserError(
            f"{run} has no readable {HEAD_MAPS}. Name the folder of one run that trained on a GPU "
            "or with probe.each_step=true."
        )
    names = maps.dtype.names or ()
    return {name: maps[name].astype(int if name == "step" else np.float32) for name in names}


def _outcome(run: Run) -> Record:
    return {
        "path": run.folder and str(run.folder.path),
        "size": run.facts.size,
        "active_size": run.facts.active_size,
        "status": run.status,
        "verdict": run.verdict and run.verdict.name.value,
        "at_risk": run.at_risk,
        "verdict_step": run.verdict and run.verdict.step,
        "cause": run.cause.value,
        "init_loss": run.init_loss,
        "final_loss": run.final_loss,
        "max_attn_logit": run.max_attn_logit,
        "min_attn_entropy": run.min_attn_entropy,
    }


def _renamed(row: Record) -> Record:
    return {"step_lr" if k == "lr" else k: np.nan if v is None else v for k, v in row.items()}


def _of_routers(probe: Record) -> Record:
    return flatten_probe({name: probe[name] for name in ROUTER_SIGNALS if name in probe})


def _by(probe: Record, *axes: str) -> Iterator[Record]:
    """Yields a row for each place in the probe's signals that have just these axes."""
    arrays = {name: np.array(v, dtype=float) for name, v in probe.items() if isinstance(v, list)}
    arrays = {k: x for k, x in arrays.items() if x.ndim == len(axes) and k not in ROUTER_SIGNALS}
    for place in np.ndindex(min(x.shape for x in arrays.values())) if arrays else ():
        values = {name: array[place] for name, array in arrays.items()}
        yield {"step": probe["step"], **dict(zip(axes, place, strict=True)), **values}
