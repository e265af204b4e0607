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


def headline() -> Blocks:
    sweeps = HEADLINE, HEADLINE_LARGEST
    study = report("lr_sensitivity", *sweeps)
    write_page("lr_sensitivity", "LR sensitivity by size", study_tables(study), sweeps)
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


def league(variant_timings: Record) -> Blocks:
    study = report("league", "league")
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
    write_page("league", "Every variant", "\n\n".join([body, *study.notes]), ["league"])
    return {}


def designs() -> Blocks:
    body = study_tables(report("designs", "designs"))
    write_page("designs", "Llama and OLMo 2 blocks, with and without QK-norm", body, ["designs"])
    return {}


def prose() -> Blocks:
    body = (
        "The text is the GNU Collaborative International Dictionary of English (GPL), from "
        "Debian's dict-gcide package, under a BPE of 2,048 tokens. Its last 5% is the validation "
        f"set. The runs have 400 steps.\n\n{study_tables(report('prose', 'prose'))}"
    )
    write_page("prose", "English with a subword tokenizer", body, ["prose"])
    return {}
