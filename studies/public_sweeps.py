"""Scores the forecast on two public sweeps, which you download. Their page says from where."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from repro.curves.axes import Place, place
from repro.curves.curve import Curve
from repro.curves.power_law import Interval, Point
from repro.curves.study import Study, load_study
from repro.curves.trends import best_point, usable_point
from repro.forecast.prediction import SettingForecast, forecast_settings
from repro.importers.results_table import TableOptions
from studies.publishing import Blocks, fill_blocks, markdown_table, read_csv, write_csv

STEP_LAW_COLUMNS = {"size": "N", "tokens": "D", "batch": "bs", "final_loss": "smooth loss"}
# A name such as wor40A-16M-13p1B-100k-bs64-lr10-baseline-g0e+00-s1, whose LR is in units of 1e-4.
CENTERING_NAME = re.compile(r"-(?P<size>\d+M)-.*-lr(?P<lr>\d+)-(?P<norm>[^-]+)-")
# These tables have no verdicts, so a run counts as diverged if it ends this far above its best.
DIVERGED_NATS = 0.5

Chosen = Callable[[Place], bool]
Splits = dict[str, tuple[Chosen, Chosen]]
"""Which curves are fitted, and which are predicted."""
STEP_LAW: Splits = {
    "Step Law, largest size": (lambda at: at["size"] < 1e9, lambda at: at["size"] > 1e9),
    "Step Law, longest": (lambda at: at["tokens"] <= 11.4e9, lambda at: at["tokens"] >= 80e9),
    "Step Law, largest batch": (lambda at: at["batch"] <= 512, lambda at: at["batch"] == 2048),
}
CENTERING: Splits = {
    "centering, from 4 sizes": (lambda at: at["size"] < 2e8, lambda at: at["size"] > 2e8),
    "centering, from 3 sizes": (lambda at: at["size"] < 1e8, lambda at: at["size"] > 1e8),
}


@dataclass(frozen=True)
class Trial:
    real: Curve
    forecast: SettingForecast

    @property
    def first_diverged(self) -> float | None:
        best, means = self.real.best_lr or 0.0, self.real.means
        return min(
            (lr for lr in means if lr > best and means[lr] > means[best] + DIVERGED_NATS),
            default=None,
        )


def centering_study(path: Path) -> Study:
    rows = [
        name.groupdict() | {"lr": int(name["lr"]) / 1e4, "final_loss": row["test_loss"]}
        for row in read_csv(path)
        if (name := CENTERING_NAME.search(row["name"]))
    ]
    with TemporaryDirectory() as folder:
        write_csv(Path(folder, "runs.csv"), rows)
        return load_study([Path(folder, "runs.csv")])


def trials(study: Study, is_fitted: Chosen, is_target: Chosen) -> Iterator[Trial]:
    fitted = replace(study, panels=[p for p in study.panels if is_fitted(place(p.curves[0]))])
    for real in (curve for curve in study.curves if is_target(place(curve))):
        found = forecast_settings(fitted, place(real))
        yield Trial(real, next(f for f in found if f.labels["norm"] == real.labels["norm"]))


def regret(curve: Curve, lr: float) -> float | None:
    """Returns the loss at an LR, interpolated in log LR, minus the best. None outside the grid."""
    if not curve.lrs[0] <= lr <= curve.lrs[-1]:
        return None
    losses = [curve.means[each] for each in curve.lrs]
    return float(np.interp(np.log(lr), np.log(curve.lrs), losses)) - min(losses)


def regrets(pairs: Sequence[tuple[Curve, float]]) -> str:
    lost = [nats for pair in pairs if (nats := regret(*pair)) is not None]
    outside = f" ({len(pairs) - len(lost)} off the grid)" * (len(lost) < len(pairs))
    return f"{median(lost):.3f}, {max(lost):.3f}{outside}" if lost else outside.strip()


def safety(found: Sequence[Trial]) -> list[str]:
    safe = [(trial, lr) for trial in found if (lr := trial.forecast.safe_lr)]
    failing = [(lr, first) for trial, lr in safe if (first := trial.first_diverged)]
    edges = [(lr, t.real.edge.lr) for t, lr in safe if t.real.edge and not t.real.edge.at_least]
    best = [(t.real, t.forecast.best.lr.value, lr) for t, lr in safe if t.forecast.best.lr]
    return [
        f"{len(safe)} of {len(found)}",
        f"{sum(lr >= first for lr, first in failing)} of {len(failing)}",
        f"{sum(lr > edge for lr, edge in edges)} of {len(edges)}",
        regrets([(curve, lr) for curve, lr, _ in best]),
        regrets([(curve, min(lr, limit)) for curve, lr, limit in best]),
    ]


def accuracy(pairs: Sequence[tuple[Interval | None, Point]]) -> list[str]:
    """Scores the targets that have a forecast, and whose real value is no bound."""
    if not (known := [(lr, np.exp(real.log)) for lr, real in pairs if lr and not real.bound]):
        return ["", ""]
    ratios = [lr.value / real for lr, real in known]
    return [
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{sum(lr.low <= real <= lr.high for lr, real in known)} of {len(known)}",
    ]


def blocks(step_law: Path, centering: Path) -> Blocks:
    safe = [["target", "answered", "at or above a diverged LR", "above the edge",
             "regret at the best LR", "regret within the safe LR"]]  # fmt: skip
    close = [["target", "best LR: forecast / real", "covered", "edge: forecast / real", "covered"]]
    for study, splits in (
        (load_study([step_law], options=TableOptions(STEP_LAW_COLUMNS)), STEP_LAW),
        (centering_study(centering), CENTERING),
    ):
        for name, split in splits.items():
            found = list(trials(study, *split))
            safe.append([name, *safety(found)])
            close.append(
                [
                    name,
                    *accuracy([(t.forecast.best.lr, best_point(t.real)) for t in found]),
                    *accuracy([(t.forecast.usable.lr, usable_point(t.real)) for t in found]),
                ]
            )
    return {"public-safety": markdown_table(safe), "public-accuracy": markdown_table(close)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m studies.public_sweeps", description=__doc__)
    parser.add_argument("step_law", type=Path, help="dense_lr_bs_loss.csv")
    parser.add_argument("centering", type=Path, help="loss_overview.csv")
    tables = blocks(**vars(parser.parse_args()))
    fill_blocks(tables)
    print(*tables.values(), sep="\n\n")
