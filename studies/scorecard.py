"""Runs the claims' tests, and writes their outcomes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from repro.analysis.runs import Run
from repro.curves.study import Study, make_study
from repro.report import tables
from repro.store.outcome import Verdict, VerdictName
from repro.store.records import Facts, Record
from studies.claims import (
    CLAIMS,
    FEWEST_SEEDS,
    INCONCLUSIVE,
    NOT_REPRODUCED,
    REPRODUCED,
    Claim,
    with_seeds,
)
from studies.publishing import (
    Blocks,
    markdown_table,
    origin_facts,
    origins,
    read_csv,
    write_csv,
    write_readme,
)
from studies.sweeps import RESULTS, cells_of, study_of

SOURCES = {"paper": "The paper's claims", "common": "Common beliefs"}
FROM_LOSSES = (1, 4, 5, 6, 7, 8, 12, 15)
RUN_COLUMNS = ("panel", "curve", "lr", "seed", "verdict", "cause", "final_loss", "max_attn_logit")


def judge(claim: Claim, studies: Sequence[Study], variant_timings: Record) -> Record:
    outcome, figures = claim.test(*studies) if studies else claim.test(variant_timings)
    # A timing has rounds where a sweep has seeds.
    counts = [len(curve.whole_seeds) for study in studies for curve in study.curves]
    seeds = min(counts) if studies else len(variant_timings["eager"]["none"])
    return {
        "number": claim.number,
        "source": "paper" if claim.is_the_papers else "common",
        "claim": claim.statement,
        "test": claim.rule,
        "our figures": figures,
        "seeds": seeds,
        "outcome": with_seeds(outcome, seeds),
        "sweeps": "; ".join(claim.sweeps),
    }


def tally(rows: Sequence[Record]) -> str:
    def counted(source: str) -> tuple[int, str]:
        counts = Counter(row["outcome"] for row in rows if row["source"] == source)
        outcomes = REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE
        return counts.total(), ", ".join(f"{counts[o]} {o}" for o in outcomes if counts[o])

    return "Of the paper's {} claims: {}. Of {} common beliefs: {}.".format(
        *counted("paper"), *counted("common")
    )


def _kept_rows(path: Path, number_column: str, judged: Collection[int]) -> list[Record]:
    return [row for row in read_csv(path) if int(row[number_column]) not in judged]


def _stored_run(row: Record) -> Run:
    """Reads a row of runs.csv, whose panel and curve spell out the settings that vary."""
    width, depth, heads = map(int, re.findall(r"\d+", row["panel"].partition("(")[2]))
    norm, *others = row["curve"].split(", ")
    settings = {"norm.name": norm, "model.width": width, "model.depth": depth, "model.heads": heads}
    settings |= {key: yaml.safe_load(text) for key, text in (each.split("=") for each in others)}
    return Run(
        "", "", settings, float(row["lr"]), int(row["seed"]), Facts(12 * width**2 * depth),
        status="finished", final_loss=float(row["final_loss"]), lr_ties=[{}],
        verdict=Verdict(VerdictName(row["verdict"]), None, ""),
    )  # fmt: skip


def recompute() -> Blocks:
    """Judges again the claims that rest on final losses alone."""
    rows, runs = (read_csv(RESULTS / "claims" / name) for name in ("scorecard.csv", "runs.csv"))
    for claim, row in zip(CLAIMS, rows, strict=True):
        if claim.number in FROM_LOSSES:
            own = [_stored_run(run) for run in runs if int(run["claim"]) == claim.number]
            row |= judge(claim, [make_study(own)], {})
    return _write(rows)


def _section(row: Record) -> str:
    sweeps = [
        f"`repro train -m experiment={sweep}`" for sweep in row["sweeps"].split("; ") if sweep
    ]
    return (
        f"### {row['number']}. {row['claim']}\n\n"
        f"- Outcome: **{row['outcome']}**\n"
        f"- Test: {row['test']}\n"
        f"- Found, over {row['seeds']} {'seeds' if sweeps else 'rounds'}: {row['our figures']}.\n"
        f"- Runs: {' and '.join(sweeps) or 'the [benchmark](../benchmark/README.md)'}"
    )


def publish(variant_timings: Record, only: Collection[int] = ()) -> Blocks:
    """All sweeps together take hours, so `only` judges some claims and keeps the others' rows."""
    folder = RESULTS / "claims"
    folder.mkdir(exist_ok=True)
    rows = _kept_rows(folder / "scorecard.csv", "number", only) if only else []
    runs = _kept_rows(folder / "runs.csv", "claim", only) if only else []
    claims = [claim for claim in CLAIMS if not only or claim.number in only]
    commits, machines = origins(c for claim in claims for s in claim.sweeps for c in cells_of(s))
    origin = {"commits": "; ".join(sorted(commits)), "hardware": "; ".join(sorted(machines))}
    for claim in claims:
        studies = [study_of(sweep) for sweep in claim.sweeps]
        rows.append(judge(claim, studies, variant_timings) | origin)
        runs += [
            {"claim": claim.number, **{key: row[key] for key in RUN_COLUMNS}}
            for study in studies
            for row in tables.run_rows(study)
        ]
    rows.sort(key=lambda row: int(row["number"]))
    write_csv(folder / "runs.csv", sorted(runs, key=lambda run: int(run["claim"])))
    return _write(rows)


def _write(rows: list[Record]) -> Blocks:
    write_csv(RESULTS / "claims" / "scorecard.csv", rows)
    parts = [
        f"The paper is Wortsman et al. (arXiv 2309.14322). {tally(rows)}",
        f'"Reproduced" needs {FEWEST_SEEDS} seeds in every curve and a 95% interval that lies '
        'wholly on the side of the claim. "Not reproduced" means that an interval lies wholly on '
        "the other side, or that a count fails. ± and brackets are such intervals, over paired "
        "seeds or a timing's rounds. One that ends near its threshold can change with a machine's "
        "rounding. The models are far smaller than the paper's, and most train for 400 to 4,000 "
        "steps. [Each experiment's file](../../configs/experiment) gives its model and budget.",
        "Each test is in studies/claims.py, and was fixed before the runs that it judges were "
        "read. The exception is claim 13, whose bounds are the claim's own. The tests of claims 3 "
        "and 9 were written with other seeds' results in hand. `scripts/results --claims 7 8` "
        "trains and judges only those two. Claim 9 needs logits that are not published, so its "
        "figures rest on 0.3.0's edges, which lie within 10% of today's.",
        markdown_table([
            ["", "claim", "outcome"], *([r["number"], r["claim"], r["outcome"]] for r in rows)
        ]),
    ]  # fmt: skip
    for source, title in SOURCES.items():
        parts += [f"## {title}", *(_section(row) for row in rows if row["source"] == source)]
    keys = "commits", "hardware"
    every = ({each for row in rows for each in row[key].split("; ") if each} for key in keys)
    write_readme("claims", "Scorecard", origin_facts(*every), "\n\n".join(parts))
    return {}
