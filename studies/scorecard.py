"""Runs the claims' tests, and writes their outcomes."""

from collections import Counter
from collections.abc import Sequence

from repro.analysis.study import Study
from repro.report import tables
from repro.store.csv_output import write_csv
from repro.store.run_folder import Record
from studies.claims import CLAIMS, Claim
from studies.markdown import Blocks, table
from studies.outcomes import FEWEST_SEEDS, INCONCLUSIVE, NOT_REPRODUCED, REPRODUCED, with_seeds
from studies.pages import write_page
from studies.sweeps import RESULTS, study_of

SOURCES = {"paper": "The paper's claims", "common": "Common claims"}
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

    return "Of the paper's {} claims: {}. Of {} common ones: {}.".format(
        *counted("paper"), *counted("common")
    )


def publish(variant_timings: Record) -> Blocks:
    folder = RESULTS / "claims"
    folder.mkdir(exist_ok=True)
    rows, runs = [], []
    for claim in CLAIMS:
        studies = [study_of(sweep) for sweep in claim.sweeps]
        rows.append(judge(claim, studies, variant_timings))
        runs += [
            {"claim": claim.number, **{key: row[key] for key in RUN_COLUMNS}}
            for study in studies
            for row in tables.run_rows(study)
        ]
    write_csv(folder / "scorecard.csv", rows)
    write_csv(folder / "runs.csv", runs)
    columns = [key for key in rows[0] if key != "source"]
    parts = [
        f"The paper is Wortsman et al. (arXiv 2309.14322). {tally(rows)}",
        f'"Reproduced" needs {FEWEST_SEEDS} seeds in every curve, and a test that was fixed before '
        "its runs were read; studies/claims.py holds each. ± and brackets are 95% intervals over "
        "paired seeds or, for a timing, over rounds. An outcome whose interval ends near its "
        "threshold can change with a machine's rounding. `repro train -m experiment=SWEEP` runs a "
        "sweep, with 400 steps unless it or its experiment says otherwise.",
    ]
    for source, title in SOURCES.items():
        own = [[row[key] for key in columns] for row in rows if row["source"] == source]
        parts.append(f"## {title}\n\n{table([columns, *own])}")
    sweeps = [sweep for claim in CLAIMS for sweep in claim.sweeps]
    write_page("claims", "Scorecard", "\n\n".join(parts), sweeps)
    return {"claims": tally(rows)}
