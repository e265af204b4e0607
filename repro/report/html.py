"""The report as one page that needs no network. Its text travels as JSON and never as markup."""

import json
import re
from collections import Counter
from importlib import resources
from typing import Any

import numpy as np

from repro.analysis.causes import CAUSES, cause_words
from repro.analysis.next_step import next_step
from repro.analysis.runs import Run
from repro.analysis.symptoms import collapsed_heads
from repro.curves import advice
from repro.curves.curve import Curve
from repro.curves.grouping import MAX_LRS_OF_A_GRID
from repro.curves.study import Panel, Study
from repro.files.writing import json_safe
from repro.report import tables, transfer
from repro.report.cures import cure_view
from repro.report.style import (
    PARTS,
    VARIANT_WORDS,
    Style,
    curve_styles,
    drawn_points,
    line_looks,
    loss_label,
)
from repro.report.traces import read_expert_load, read_scalars, read_trace
from repro.store.cure_results import read_cure_results
from repro.store.outcome import CauseName
from repro.text import size_label

SCRIPTS = ("elements.js", "plots.js", "run.js", "transfer.js", "report.js")


def render_page(study: Study) -> str:
    from plotly.offline import get_plotlyjs

    files = resources.files("repro.report") / "page"
    data = json.dumps(json_safe(_page_data(study)), separators=(",", ":")).replace("<", "\\u003c")
    parts = {
        "style": (files / "report.css").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        "data": data,
        "script": "\n".join((files / name).read_text(encoding="utf-8") for name in SCRIPTS),
        "margin": f"{study.margin:.2g}",
    }
    return (files / "index.html").read_text(encoding="utf-8").format(**parts)


def _page_data(study: Study) -> dict[str, Any]:
    styles, lrs, addresses = curve_styles(study), study.size_lrs, _addresses(study)
    finished = sum(run.is_finished for run in study.runs)
    return {
        "progress": f"{finished:,} of {len(study.runs):,} runs have finished.",
        "advice": advice.advice(study),
        "advisedPanel": advice.advised_panel(study),
        "tally": advice.tally(study.runs),
        "notes": study.notes,
        "legend": tables.legend(study),
        "causes": {name: cause_words(name) for name in CauseName},
        "causeLetters": {name: cause.letter for name, cause in CAUSES.items()},
        "variants": _variants(study),
        "parts": PARTS,
        "transfer": transfer.page_data(study),
        "panels": [_panel(panel, study, styles, addresses) for panel in study.panels],
        "sizeLines": [
            {
                **_look(*look),
                "points": [
                    {
                        "size": size,
                        "label": size_label(size),
                        "parts": [vars(part) for part in curve.parts_on(lrs)],
                    }
                    for size, curve in line
                ],
            }
            for line, look in zip(study.size_lines, line_looks(study, styles), strict=True)
        ],
    }


def _addresses(study: Study) -> dict[int, str]:
    """Gives each run an address, by id(), that outlasts a refresh or a sorting of its table."""
    seen: Counter[str] = Counter()
    addresses = {}
    for panel in study.panels:
        for curve in panel.curves:
            for run in curve.runs:
                name = run.name
                if run.origin == "table" and re.fullmatch(r"line \d+", name):
                    seed = "" if run.seed == "" else f"seed {run.seed}"
                    name = ", ".join(
                        filter(None, [panel.title, curve.name, f"LR {run.lr:g}", seed])
                    )
                seen[name] += 1
                addresses[id(run)] = name if seen[name] == 1 else f"{name}/{seen[name]}"
    return addresses


def _variants(study: Study) -> dict[str, str]:
    """Explains our own variants. In anyone else's runs, a name may mean something else."""
    words = {}
    for curve in study.curves:
        run, norm = curve.runs[0], curve.labels["norm"]
        if norm in VARIANT_WORDS and (run.origin == "trainer" or run.is_from_report):
            words[curve.user_label or norm] = VARIANT_WORDS[norm]
    return words


def _panel(
    panel: Panel, study: Study, styles: dict[Curve, Style], addresses: dict[int, str]
) -> dict[str, Any]:
    return {
        "title": panel.title,
        "lossLabel": loss_label(panel.curves),
        "budget": advice.budget(panel),
        "tally": advice.tally([run for curve in panel.curves for run in curve.runs]),
        "table": tables.reader_table(panel, study),
        "differences": tables.difference_table(panel),
        "curves": [_curve(curve, styles[curve], addresses) for curve in panel.curves],
    }


def _look(name: str, style: Style) -> dict[str, str]:
    return {
        "name": name,
        "colour": style.colour,
        "dash": style.dash[1],
        "marker": style.marker[1],
    }


def _curve(curve: Curve, style: Style, addresses: dict[int, str]) -> dict[str, Any]:
    worst = curve.worst_verdicts
    return {
        **_look(curve.title, style),
        "isCloud": len(curve.lrs) > MAX_LRS_OF_A_GRID,
        "isCut": max(map(max, curve.points.values()), default=0.0) > style.top,
        "bestLr": curve.best_lr,
        "points": [
            {"lr": lr, "mean": mean, "low": low, "high": high, "mark": worst.get(lr)}
            for lr, (low, mean, high) in drawn_points(curve, style).items()
        ],
        "runs": [{"id": addresses[id(run)], **_run(run)} for run in curve.runs],
        "failures": [
            {"heading": heading, "runs": [addresses[id(run)] for run in runs]}
            for heading, runs in advice.failures(curve)
        ],
    }


def _run(run: Run) -> dict[str, Any]:
    size = size_label(run.facts.size or 0)
    trace, load, active = read_trace(run), read_expert_load(run), run.facts.active_size
    step = next_step(run, run.origin, run.folder.path if run.folder else run.source)
    return {
        "name": run.name,
        "lr": run.lr,
        "seed": run.seed,
        "verdict": run.verdict.name if run.verdict else run.status,
        "finished": run.verdict is not None,
        "reason": run.verdict and run.verdict.reason,
        "step": run.verdict and run.verdict.step,
        "notes": run.verdict.notes if run.verdict else (),
        "loss": run.final_loss,
        "cause": run.cause,
        "risk": run.risk,
        "evidence": [
            {
                "cause": item.cause,
                "text": str(item),
                "isBlamed": not item.doubt,
                "step": item.step,
            }
            for item in run.evidence
        ],
        "next": step._asdict() if step else None,
        "cures": [*map(cure_view, read_cure_results(run.folder))] if run.folder else [],
        "error": run.folder.result().error if run.folder and run.status == "failed" else None,
        "inTable": run.origin == "table",
        "collapsed": collapsed_heads(logs) if (logs := run.logs) else "",
        "trace": trace and {name: _rounded(array) for name, array in vars(trace).items()},
        "scalars": {name: [*map(_rounded, pair)] for name, pair in read_scalars(run).items()},
        "expertLoad": load and [*map(_rounded, load)],
        "active": active and f"A token uses {size_label(active)} of its {size} parameters.",
    }


def _rounded(array: np.ndarray) -> Any:
    """Rounds to four digits, which keeps the page small."""
    if array.dtype.kind == "i":
        return array.tolist()
    return np.reshape([float(f"{x:.4g}") for x in array.ravel().tolist()], array.shape).tolist()
