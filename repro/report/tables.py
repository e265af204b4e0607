"""The report's numbers: summary.json, runs.csv, and the table that a sweep prints."""

from collections import Counter
from itertools import islice
from typing import Any

from repro.curves.advice import advice, for_a_larger_model, panel_advice
from repro.curves.choice import choose
from repro.curves.curve import Curve
from repro.curves.study import Panel, Study
from repro.files.writing import json_safe
from repro.importers.results_table import LABEL_PREFIX
from repro.report import transfer
from repro.text import paragraphs, printable, table

SUMMARY_FORMAT = 1
# How the summary tables start, which tells them from a user's files.
MARKDOWN_MARK = f"<!-- repro summary table, format {SUMMARY_FORMAT} -->"
TEX_MARK = f"% repro summary table, format {SUMMARY_FORMAT}"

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
        "larger_model": for_a_larger_model(study) or None,
        "transfer": transfer.records(study),
        "notes": study.notes,
    }


def _advice_summary(panel: Panel) -> dict[str, Any]:
    choice = choose(panel)
    winner, leaders = (choice.winner, choice.leaders) if choice else (None, [])
    lrs, noise = [option.lr for option in leaders], panel.curves[0].noise
    return {
        "panel": panel.title,
        "curve": winner and winner.curve.name,
        "lr": lrs[0] if len(set(lrs)) == 1 else None,
        "leaders": [option.curve.name for option in leaders],
        "leader_lrs": lrs,
        "assumed_noise": noise.level,
        "text": " ".join(panel_advice(panel)),
    }


def _curve_summary(curve: Curve, panel: Panel) -> dict[str, Any]:
    usable, sensitivity, best = curve.edge, curve.sensitivity, curve.best_loss
    span = curve.usable_span
    low, high = curve.sides or (None, None)
    gaps = islice(curve.gaps(), MAX_MISSING_LISTED)
    return {
        "labels": curve.labels,
        "name": curve.name,
        "label": curve.title,
        "panel": panel.title,
        "size": curve.size,
        "active_size": curve.active_size,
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
        "max_usable_lr_interval": usable and (usable.low, usable.high),
        "max_usable_lr_range": curve.edge_range,
        "margin": curve.margin,
        "usable_decades": span and span.decades,
        "usable_decades_at_least": span and span.at_least,
        "ranked": curve in panel.ranked,
        "points": [{"lr": lr, "losses": losses} for lr, losses in curve.points.items()],
    }


def curve_rows(study: Study) -> list[dict[str, Any]]:
    """Returns the rows of summary.csv: summary.json's numbers for each curve, one to a cell."""
    return [_curve_row(curve, panel) for panel in study.panels for curve in panel.curves]


def _curve_row(curve: Curve, panel: Panel) -> dict[str, Any]:
    own = json_safe(_curve_summary(curve, panel))

    def cells(*keys: str) -> dict[str, Any]:
        return {key: own[key] for key in keys}

    def spread(key: str, kind: str) -> dict[str, Any]:
        low, high = own[f"{key}_{kind}"] or (None, None)
        return {key: own[key], f"{key}_{kind}_min": low, f"{key}_{kind}_max": high}

    unstable, finished, at_risk = _run_counts(curve)
    row = {
        "panel": panel.title,
        "curve": curve.name,
        **cells("label", "size", "active_size"),
        "norm": curve.labels["norm"],
        **spread("sensitivity", "interval"),
        **spread("sensitivity_low", "interval"),
        **spread("sensitivity_high", "interval"),
        **cells("best_lr", "best_lr_on_edge"),
        **spread("best_loss", "interval"),
        **spread("max_usable_lr", "interval"),
        **spread("max_usable_lr", "range"),
        **cells("max_usable_lr_at_least", "usable_decades", "usable_decades_at_least"),
        "unstable_runs": unstable,
        "at_risk_runs": at_risk,
        "finished_runs": finished,
        "missing_runs": curve.missing_count,
        "seed_count": len(curve.whole_seeds),
        "lr_count": len(curve.lrs),
        "lr_min": curve.lrs[0],
        "lr_max": curve.lrs[-1],
        "ranked": own["ranked"],
        "margin": curve.margin,
    }
    return _with_labels(row, curve)


def _with_labels(row: dict[str, Any], curve: Curve) -> dict[str, Any]:
    labels = {key: value for key, value in curve.labels.items() if key != "norm"}
    return row | {LABEL_PREFIX * (key in row) + key: value for key, value in labels.items()}


def _run_counts(curve: Curve) -> tuple[int, int, int]:
    """Counts the runs that were unstable, that finished, and that are at risk."""
    finished = [run for run in curve.runs if run.verdict]
    return (
        sum(run.is_unstable for run in finished),
        len(finished),
        sum(run.at_risk for run in curve.runs),
    )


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
                    "verdict": run.verdict and run.verdict.name.value,
                    "cause": run.cause.value,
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
                rows.append(_with_labels(row, curve))
    return rows


def panel_table(panel: Panel) -> list[list[str]]:
    """Returns a header and a row for each curve. ± is a 95% interval over seeds."""
    rows = [list(PANEL_HEADER)]
    grids = Counter(tuple(curve.lrs) for curve in panel.ranked)
    for curve in panel.curves:
        unknown = "-" if curve.whole_seeds else "incomplete"
        usable = str(curve.edge or "none") if curve.is_swept else unknown
        if curve.edge and not curve.edge.at_least:
            usable += f" ({curve.edge.interval})"
        sensitivity = f"{curve.sensitivity:.3f}" if curve.sensitivity else unknown
        sides = [f"{side.mean:.3f}" for side in curve.sides] if curve.sides else ["-", "-"]
        if curve.all_diverged:  # its 0 would look like the best
            sensitivity, sides, usable = "all diverged", ["-", "-"], "none"
        elif curve.sensitivity and grids[tuple(curve.lrs)] <= grids.total() / 2:
            sensitivity += " (own grid)"
        unstable, finished, at_risk = _run_counts(curve)
        rows.append(
            [
                curve.title + " (incomplete)" * bool(curve.missing_count),
                sensitivity,
                *sides,
                f"{curve.best_lr:g}" if curve.best_lr else "-",
                f"{curve.best_loss:.3f}" if curve.best_loss else "-",
                usable,
                str(curve.usable_span or "-"),
                f"{unstable} of {finished}" + (f", {at_risk} at risk" if at_risk else ""),
            ]
        )
    return rows


def reader_table(panel: Panel, study: Study) -> list[list[str]]:
    """Returns `panel_table`, with the active parameters if the study has a mixture of experts."""
    rows = panel_table(panel)
    if not any(curve.active_size for curve in study.curves):
        return rows
    active = [f"{c.active_size or c.size:,} of {c.size:,}" if c.size else "-" for c in panel.curves]
    cells = ["active parameters", *active]
    return [[name, cell, *rest] for (name, *rest), cell in zip(rows, cells, strict=True)]


def difference_table(panel: Panel) -> list[list[str]]:
    return [["variant", "baseline", "sensitivity", "best loss", "paired seeds"]] + [
        [
            d.curve.title,
            d.baseline.title,
            f"{d.sensitivity:+.3f}",
            f"{d.best_loss:+.3f}",
            str(d.seeds),
        ]
        for d in panel.differences
    ]


def printed(study: Study) -> str:
    parts = [f"{printable(p.title)}\n{table(reader_table(p, study))}".strip() for p in study.panels]
    if lines := transfer.sentences(transfer.transfers(study)):
        parts.append("\n".join(map(printable, [*lines, transfer.EXPONENT])))
    return paragraphs(*parts, "\n".join(map(printable, advice(study))))


def legend(study: Study) -> str:
    """Explains the table's columns, and those of its marks that occur."""
    curves, near = study.curves, f"within {study.margin:.2g} nats of"
    marks = {
        "A run at risk is stable so far, but shows a lasting sign such as collapsed heads.": any(
            run.at_risk for run in study.runs
        ),
        "A lower bound means that the range reaches an end of the LR grid.": any(
            span.at_least for c in curves if (span := c.usable_span)
        ),
        "Sensitivities on different LR grids cannot be compared.": (
            len({tuple(curve.lrs) for curve in curves if curve.sensitivity}) > 1
        ),
        "Active parameters are those that one token uses.": any(c.active_size for c in curves),
    }
    columns = (
        "Sensitivity is how far the final loss lies above a variant's best, averaged over its "
        "learning rates (LRs). The low side is the part from LRs below the best, and the high side "
        f"from those above. An LR is usable if its loss is {near} the variant's own best, and "
        "usable decades counts the factors of 10 in LR that are. ± and brackets give 95% "
        "intervals. An unstable run spiked, diverged, never learned, or ended clearly worse than "
        "at a lower LR."
    )
    return " ".join([columns, *(text for text, occurs in marks.items() if occurs)])
