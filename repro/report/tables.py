"""The report's numbers: summary.json, runs.csv, and the table that a sweep prints."""

from collections import Counter
from itertools import islice
from typing import Any

from repro.analysis.verdict import UNSTABLE
from repro.curves.advice import panel_advice
from repro.curves.choice import choose
from repro.curves.curve import Curve
from repro.curves.study import Panel, Study
from repro.importers.results_table import LABEL_PREFIX
from repro.report import transfer
from repro.text import printable, table

SUMMARY_FORMAT = 1
PANEL_HEADER = (
    "variant", "sensitivity", "low side", "high side", "best LR", "best loss", "largest usable LR",
    "usable decades", "unstable runs",
)  # fmt: skip
MAX_MISSING_LISTED = 100


def summary(study: Study) -> dict[str, Any]:
    """Returns the contents of summary.json."""
    return {
        "format": SUMMARY_FORMAT,
        "margin": study.margin,
        "runs": dict(Counter({run.folder or id(run): run.status for run in study.runs}.values())),
        "curves": [_curve_summary(c, panel) for panel in study.panels for c in panel.curves],
        "differences": [
            {
                "panel": panel.title,
                "curve": difference.curve.name,
                "baseline": difference.baseline.name,
                "lrs": difference.lrs,
                "seeds": difference.seeds,
                "sensitivity": difference.sensitivity.mean,
                "sensitivity_interval": difference.sensitivity.interval,
                "best_loss": difference.best_loss.mean,
                "best_loss_interval": difference.best_loss.interval,
            }
            for panel in study.panels
            for difference in panel.differences
        ],
        "advice": [_advice_summary(panel) for panel in study.panels],
        "transfer": transfer.records(study),
        "notes": study.notes,
    }


def _advice_summary(panel: Panel) -> dict[str, Any]:
    choice = choose(panel)
    winner = choice.winner if choice else None
    return {
        "panel": panel.title,
        "curve": winner and winner.curve.name,
        "lr": winner and winner.lr,
        "leaders": [option.curve.name for option in choice.leaders] if choice else [],
        "text": " ".join(panel_advice(panel)),
    }


def _curve_summary(curve: Curve, panel: Panel) -> dict[str, Any]:
    usable, sensitivity, best = curve.usable_lr(panel.ceiling), curve.sensitivity, curve.best_loss
    span = curve.usable_span(panel.margin)
    low, high = curve.sides or (None, None)
    gaps = islice(curve.gaps(), MAX_MISSING_LISTED)
    return {
        "labels": curve.labels,
        "name": curve.name,
        "panel": panel.title,
        "size": curve.size,
        "complete": not curve.missing_count,
        "missing": [{"lr": lr, "seed": seed} for lr, seed in gaps],
        "missing_count": curve.missing_count,
        "seeds": list(curve.whole_seeds),
        "sensitivity": sensitivity and sensitivity.mean,
        "sensitivity_interval": sensitivity and sensitivity.interval,
        "sensitivity_low": low and low.mean,
        "sensitivity_low_interval": low and low.interval,
        "sensitivity_high": high and high.mean,
        "sensitivity_high_interval": high and high.interval,
        "sensitivity_lrs": sensitivity and curve.lrs,
        "sensitivity_own_grid": sensitivity and sensitivity.mean,
        "best_lr": curve.best_lr,
        "best_lr_on_edge": curve.best_on_edge,
        "best_loss": best and best.mean,
        "best_loss_interval": best and best.interval,
        "max_usable_lr": usable and usable.lr,
        "max_usable_lr_at_least": usable and usable.at_least,
        "max_usable_lr_range": curve.usable_lr_range(panel.ceiling),
        "usable_decades": span and span.decades,
        "usable_decades_at_least": span and span.at_least,
        "ranked": curve in panel.ranked,
        "points": [{"lr": lr, "losses": losses} for lr, losses in curve.points.items()],
    }


def run_rows(study: Study) -> list[dict[str, Any]]:
    """Returns the rows of runs.csv."""
    rows = []
    for panel in study.panels:
        for curve in panel.curves:
            budget = transfer.budget_cells(curve)
            for run in curve.runs:
                row = {
                    "norm": curve.labels["norm"],
                    "lr": run.lr,
                    "seed": run.seed,
                    "status": run.status,
                    "verdict": run.verdict and run.verdict.name,
                    "cause": run.cause,
                    "final_loss": run.final_loss,
                    "init_loss": run.init_loss,
                    "max_attn_logit": run.max_attn_logit,
                    "min_attn_entropy": run.min_attn_entropy,
                    "verdict_step": run.verdict and run.verdict.step,
                    "size": curve.size,
                    "panel": panel.title,
                    "curve": curve.name,
                    "run": run.name,
                    "at_risk": run.at_risk,
                    "torch": run.torch,
                    "in_search": run.in_search,
                    **budget,
                }
                labels = {key: value for key, value in curve.labels.items() if key != "norm"}
                rows.append(row | {LABEL_PREFIX * (k in row) + k: v for k, v in labels.items()})
    return rows


def panel_table(panel: Panel) -> list[list[str]]:
    """Returns a header and a row for each curve. ± is a 95% interval over seeds."""
    rows = [list(PANEL_HEADER)]
    grids = Counter(tuple(curve.lrs) for curve in panel.ranked)
    for curve in panel.curves:
        unknown = "-" if curve.whole_seeds else "incomplete"
        usable = str(curve.usable_lr(panel.ceiling) or "none") if curve.is_swept else unknown
        if (spread := curve.usable_lr_range(panel.ceiling)) and spread[0] != spread[1]:
            usable += f" ({spread[0]:.2g} to {spread[1]:.2g})"
        sensitivity = f"{curve.sensitivity:.3f}" if curve.sensitivity else unknown
        sides = [f"{side.mean:.3f}" for side in curve.sides] if curve.sides else ["-", "-"]
        if curve.all_diverged:  # its 0 would look like the best
            sensitivity, sides, usable = "all diverged", ["-", "-"], "none"
        elif curve.sensitivity and grids[tuple(curve.lrs)] <= grids.total() / 2:
            sensitivity += " (own grid)"
        verdicts = [run.verdict.name for run in curve.runs if run.verdict]
        at_risk = sum(run.at_risk for run in curve.runs)
        is_pilot = curve.whole_seeds and curve not in panel.ranked
        rows.append(
            [
                curve.name
                + (" (pilot)" if is_pilot else " (incomplete)" * bool(curve.missing_count)),
                sensitivity,
                *sides,
                f"{curve.best_lr:g}" if curve.best_lr else "-",
                f"{curve.best_loss:.3f}" if curve.best_loss else "-",
                usable,
                str(curve.usable_span(panel.margin) or "-"),
                f"{sum(name in UNSTABLE for name in verdicts)} of {len(verdicts)}"
                + (f", {at_risk} at risk" if at_risk else ""),
            ]
        )
    return rows


def difference_table(panel: Panel) -> list[list[str]]:
    return [["variant", "minus", "sensitivity", "best loss", "paired seeds"]] + [
        [
            d.curve.name,
            d.baseline.name,
            f"{d.sensitivity:+.3f}",
            f"{d.best_loss:+.3f}",
            str(d.seeds),
        ]
        for d in panel.differences
    ]


def printed(study: Study) -> str:
    parts = []
    for panel in study.panels:
        parts.append(f"{printable(panel.title)}\n{table(panel_table(panel))}".strip())
        parts.append("\n".join(map(printable, panel_advice(panel))))
    if lines := transfer.sentences(transfer.transfers(study)):
        parts.append("\n".join(map(printable, lines)))
    parts.append(legend(study))
    notes = "\n".join(f"note: {printable(note)}" for note in study.notes)
    return "\n\n".join([*parts, notes]).strip()


def legend(study: Study) -> str:
    text = (
        f"Usable means within {study.margin:g} nats of the table's best loss. Usable decades "
        "is log10 of the range of LRs that come that near the curve's own best. The low and high "
        "sides are the parts of the sensitivity from below and above the best LR."
    )
    if any(len(curve.seed_curves) > 1 for curve in study.curves):
        text += " ± is a 95% interval over seeds; brackets give the range over seeds."
    return text
