"""The published LR sweeps: by size, by variant, by block design and on English."""

from statistics import fmean

from repro.report import tables
from repro.store.records import Record
from repro.text import size_label
from studies.benchmark_tables import overhead
from studies.claims import pick
from studies.publishing import Blocks, markdown_table, report, study_tables, write_page
from studies.sweeps import HEADLINE, HEADLINE_LARGEST

NORMS = ("none", "layernorm")


def headline(stored: bool = False) -> Blocks:
    sweeps = HEADLINE, HEADLINE_LARGEST
    study = report("lr_sensitivity", sweeps, stored)
    write_page("lr_sensitivity", "LR sensitivity by size", study_tables(study), sweeps, stored)
    rows = [["parameters", "seeds", "largest usable LR without QK-norm", "with QK-norm",
             "LR sensitivity without QK-norm", "with QK-norm"]]  # fmt: skip
    for panel in study.panels:
        pair = [pick(panel.curves, norm=norm) for norm in NORMS]
        rows.append(
            [
                size_label(panel.size or 0),
                str(len(pair[0].whole_seeds)),
                *(str(curve.edge) for curve in pair),
                *(f"{curve.sensitivity:.3f}" for curve in pair),
            ]
        )
    return {"headline": markdown_table(rows)}


def league(variant_timings: Record, stored: bool = False) -> Blocks:
    study = report("league", ["league"], stored)
    (panel,) = study.panels
    header, *rows = tables.panel_table(panel)
    ranked = sorted(
        zip(panel.curves, rows, strict=True),
        key=lambda pair: fmean(pair[0].sensitivities().values()),
    )
    lines = [[*header, "cost per step"]]
    for curve, row in ranked:
        cost = overhead(variant_timings, "compiled", curve.name)
        lines.append([*row, "" if curve.name == "none" else f"{cost:+.1f}%"])
    body = (
        f"{panel.title}. {tables.legend(study)} The cost is that of a compiled step in "
        f"{variant_timings['compiled_precision']} against `none`, from the "
        f"[benchmark](../benchmark/README.md).\n\n{markdown_table(lines)}\n\n"
        f"{markdown_table(tables.difference_table(panel))}"
    )
    write_page("league", "Every variant", "\n\n".join([body, *study.notes]), ["league"], stored)
    return {}


def designs(stored: bool = False) -> Blocks:
    body = study_tables(report("designs", ["designs"], stored))
    write_page(
        "designs", "Llama and OLMo 2 blocks, with and without QK-norm", body, ["designs"], stored
    )
    return {}


def prose(stored: bool = False) -> Blocks:
    body = (
        "The text is the GNU Collaborative International Dictionary of English (GPL), from "
        "Debian's dict-gcide package, under a BPE of 2,048 tokens. Its last 5% is the validation "
        "set. The runs have 400 steps."
    )
    body += f"\n\n{study_tables(report('prose', ['prose'], stored))}"
    write_page("prose", "English with a subword tokenizer", body, ["prose"], stored)
    return {}
