"""Scores the forecast on Step Law's dense runs (arXiv 2503.04715), which you download."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from repro.curves.axes import Place, place
from repro.curves.curve import Curve
from repro.curves.power_law import Interval, Point
from repro.curves.study import Study, load_study
from repro.curves.trends import Trend, best_point, usable_point
from repro.forecast.prediction import forecast_settings, predict
from repro.importers.results_table import TableOptions
from studies.publishing import Blocks, fill_blocks, markdown_table

COLUMNS = {"size": "N", "tokens": "D", "batch": "bs", "final_loss": "smooth loss"}
MARGINS = (0.2, 0.02)
Chosen = Callable[[Place], bool]
# Which curves are fitted, and which are predicted.
SPLITS: dict[str, tuple[Chosen, Chosen]] = {
    "largest size": (lambda at: at["size"] < 1e9, lambda at: at["size"] > 1e9),
    "longest budgets": (lambda at: at["tokens"] <= 11.4e9, lambda at: at["tokens"] >= 80e9),
    "largest batch": (lambda at: at["batch"] <= 512, lambda at: at["batch"] == 2048),
}
Answers = list[tuple[Interval | None, Interval | None]]
"""The best and the largest usable LR of each target."""


def joint(fitted: Study, targets: Sequence[Curve]) -> Answers:
    """Returns what the command says, or for a batch that it refuses, what its fit would."""
    answers: Answers = []
    grid = {run.lr for run in fitted.runs}
    for at in map(place, targets):
        (found,) = forecast_settings(fitted, at)
        best, usable = found.best.lr, found.usable.lr
        if found.reach["batch"] > 1:
            best, usable = (predict(p.trend, at, grid).lr for p in (found.best, found.usable))
            best = best.at_most(usable) if best and usable else best
        answers.append((best, usable))
    return answers


def size_alone(fitted: Study, targets: Sequence[Curve]) -> Answers:
    """Fits the same curves as if their tokens and batch made no difference."""
    grid = {run.lr for run in fitted.runs}
    best, usable = (
        Trend([replace(point, at={"size": point.at["size"]}) for point in trend.points])
        for trend in (Trend.of_best(fitted.curves), Trend.of_usable(fitted.curves, fitted.margin))
    )
    return [(predict(best, place(c), grid).lr, predict(usable, place(c), grid).lr) for c in targets]


def trials(study: Study) -> Iterator[tuple[list[str], list[Curve], Answers]]:
    for name, (is_fitted, is_target) in SPLITS.items():
        fitted = replace(study, panels=[p for p in study.panels if is_fitted(place(p.curves[0]))])
        targets = [curve for curve in study.curves if is_target(place(curve))]
        for title, method in (("all three", joint), ("size alone", size_alone)):
            yield [name, title], targets, method(fitted, targets)


def regret(curve: Curve, lr: float) -> float | None:
    """Returns the loss at an LR, interpolated in log LR, minus the best. None outside the grid."""
    if not curve.lrs[0] <= lr <= curve.lrs[-1]:
        return None
    losses = [curve.means[each] for each in curve.lrs]
    return float(np.interp(np.log(lr), np.log(curve.lrs), losses)) - min(losses)


def scores(pairs: Sequence[tuple[Interval | None, Point]]) -> list[str]:
    """Scores the targets whose real value is no bound."""
    known = [(lr, real.lr) for lr, real in pairs if not real.bound]
    if not (answered := [(lr, real) for lr, real in known if lr]):
        return [f"0 of {len(known)}", "", "", "", ""]
    ratios = [lr.value / real for lr, real in answered]
    return [
        f"{len(answered)} of {len(known)}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        str(sum(lr.low <= real <= lr.high for lr, real in answered)),
        str(sum(real < lr.low for lr, real in answered)),
        f"{median(lr.high / lr.value for lr, _ in answered):.1f}",
    ]


def blocks(path: Path) -> Blocks:
    header = ["answered", "forecast / real", "covered", "real below low", "high / forecast"]
    best = [["target", "fit", *header, "regret: median, worst"]]
    edge = [["target", "fit", "margin", *header]]
    for margin in MARGINS:
        for names, targets, answers in trials(load_study([path], margin, TableOptions(COLUMNS))):
            rows = list(zip(targets, answers, strict=True))
            pairs = [(lr, usable_point(curve, margin)) for curve, (_, lr) in rows]
            edge.append([*names, f"{margin:g}", *scores(pairs)])
            if margin == MARGINS[0]:
                each = [regret(curve, lr.value) for curve, (lr, _) in rows if lr]
                lost = [nats for nats in each if nats is not None]
                text = f"{median(lost):.4f}, {max(lost):.4f} ({len(lost)} of {len(rows)})"
                best.append([*names, *scores([(a[0], best_point(c)) for c, a in rows]), text])
    return {"step-law-best": markdown_table(best), "step-law-edge": markdown_table(edge)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m studies.step_law", description=__doc__)
    parser.add_argument("file", type=Path, help="dense_lr_bs_loss.csv")
    tables = blocks(parser.parse_args().file)
    fill_blocks(tables)
    print(*tables.values(), sep="\n\n")
