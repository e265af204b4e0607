"""Tests the verdict that an LR transfers, on three widths with and without muParam."""

from repro.curves.axes import AXES, group_settings, setting_labels
from repro.curves.study import load_study
from repro.curves.trends import Trend
from repro.report.figures import render_figures
from repro.report.tables import run_rows
from studies.publishing import Blocks, markdown_table, origin_block, write_csv
from studies.sweeps import RESULTS, cells_of, study_of

NAME = "transfer"
VERDICTS = {True: "transfers", False: "does not transfer", None: "unknown"}


def blocks() -> Blocks:
    study = load_study([RESULTS / NAME / "runs.csv"])
    widths = sorted({curve.labels["model.width"] for curve in study.curves})
    rows = [["muParam", *(f"best LR at width {w}" for w in widths), "exponent", "verdict"]]
    for curves in group_settings(study.curves, AXES):
        swept = {curve.labels["model.width"]: curve for curve in curves if curve.is_swept}
        trend = Trend.of_best(swept.values())
        lrs = dict(zip(swept, map(str, trend.points), strict=True))
        rows.append(
            [
                "with" if setting_labels(curves, AXES)["optim.mup_base_width"] else "without",
                *(lrs.get(width, "not trained") for width in widths),
                str(trend.exponent("size") or "-"),
                VERDICTS[trend.transfers("size")],
            ]
        )
    return {NAME: markdown_table(rows)}


def from_runs() -> Blocks:
    figures = render_figures(load_study([RESULTS / NAME / "runs.csv"]))
    for name in ("lr_transfer.png", "lr_sensitivity.png"):
        (RESULTS / NAME / name).write_bytes(figures[name])
    return blocks()


def publish() -> Blocks:
    (RESULTS / NAME).mkdir(exist_ok=True)
    write_csv(RESULTS / NAME / "runs.csv", run_rows(study_of(NAME)))
    return from_runs() | origin_block(NAME, cells_of(NAME))
