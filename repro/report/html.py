"""The report as one page that needs no network. Its text travels as JSON and never as markup."""

import json
from importlib import resources
from statistics import fmean
from typing import Any

import numpy as np

from repro.analysis.curves import Curve
from repro.analysis.runs import Run
from repro.analysis.study import Study, size_label
from repro.report import findings, tables
from repro.report.style import Style, curve_styles
from repro.report.traces import read_trace
from repro.store.files import strict


def render_page(study: Study) -> str:
    from plotly.offline import get_plotlyjs

    files = resources.files("repro.report") / "page"
    data = json.dumps(strict(_page_data(study)), separators=(",", ":")).replace("<", "\\u003c")
    parts = {
        "style": (files / "report.css").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        "data": data,
        "script": (files / "report.js").read_text(encoding="utf-8"),
    }
    return (files / "index.html").read_text(encoding="utf-8").format(**parts)


def _page_data(study: Study) -> dict[str, Any]:
    styles, lrs = curve_styles(study), study.size_lrs
    finished = sum(run.status == "finished" for run in study.runs)
    return {
        "progress": f"{finished} of {len(study.runs)} runs have finished. {tables.legend(study)}",
        "notes": study.notes,
        "causes": findings.CAUSE_WORDS,
        "panels": [
            {
                "title": panel.title,
                "recommendation": findings.recommendation(panel),
                "troubles": findings.troubles(panel),
                "table": tables.panel_table(panel),
                "differences": tables.difference_table(panel),
                "curves": [_curve(curve, styles[curve]) for curve in panel.curves],
            }
            for panel in study.panels
        ],
        "sizeLines": [
            {
                **_look(line[0][1], styles[line[0][1]]),
                "points": [
                    {"size": size, "label": size_label(size), **vars(curve.sensitivity_on(lrs))}
                    for size, curve in line
                ],
            }
            for line in study.size_lines
        ],
    }


def _look(curve: Curve, style: Style) -> dict[str, str]:
    return {
        "name": curve.name,
        "colour": style.colour,
        "dash": style.dash[1],
        "marker": style.marker[1],
    }


def _curve(curve: Curve, style: Style) -> dict[str, Any]:
    worst = curve.worst_verdicts
    return {
        **_look(curve, style),
        "points": [
            {
                "lr": lr,
                "mean": fmean(each),
                "low": min(each),
                "high": max(each),
                "mark": worst.get(lr),
            }
            for lr, each in curve.points.items()
        ],
        "runs": [_run(run) for run in curve.runs],
    }


def _run(run: Run) -> dict[str, Any]:
    trace = read_trace(run)
    return {
        "name": run.name,
        "lr": run.lr,
        "seed": run.seed,
        "verdict": run.verdict.name if run.verdict else run.status,
        "finished": run.verdict is not None,
        "reason": run.verdict and run.verdict.reason,
        "step": run.verdict and run.verdict.step,
        "loss": run.final_loss,
        "cause": run.cause,
        "evidence": [
            {"cause": item.cause, "text": str(item), "cure": item.cure, "step": item.step}
            for item in run.evidence
        ],
        "trace": trace and {name: _rounded(array) for name, array in vars(trace).items()},
    }


def _rounded(array: np.ndarray) -> Any:
    """Four digits keep the page small."""
    if array.dtype.kind == "i":
        return array.tolist()
    return np.reshape([float(f"{x:.4g}") for x in array.ravel().tolist()], array.shape).tolist()
