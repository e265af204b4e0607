"""Regenerates results/, and the figures that the README and docs quote from it. Resumable."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

from repro.analysis.forecast import early_logit
from repro.analysis.study import Study, size_label
from repro.commands.cli import show_logs
from repro.errors import Interrupted, RunsFailed, UserError
from repro.report import tables
from repro.report.build import write_report
from repro.store.csv_output import write_csv
from repro.store.files import write_text
from repro.store.run_folder import Record
from repro.sweep.cells import Cell
from studies import (
    benchmark,
    benchmark_tables,
    claims,
    cures,
    diagnosis,
    diagnosis_tables,
    forecasts,
    natural_failures,
    normed_failures,
)
from studies.markdown import fill_blocks, hardware, study_tables, table
from studies.sweeps import RESULTS, ROOT, cells_of, study_of

BENCHMARK_FILE = RESULTS / "benchmark" / "benchmark.json"
Blocks = dict[str, str]
"""Markdown by name, for the marked places in the README and docs."""


@cache
def benchmark_results() -> Record:
    """Measured only if missing, because it needs a quiet machine."""
    known = json.loads(BENCHMARK_FILE.read_bytes()) if BENCHMARK_FILE.exists() else {}
    if missing := [part for part in benchmark.PARTS if part not in known]:
        benchmark.main(["--out", str(BENCHMARK_FILE), "--parts", *missing])
    return dict(json.loads(BENCHMARK_FILE.read_bytes()))


run_trials = cache(diagnosis.run_trials)


def write_page(
    name: str, title: str, body: str, experiments: Sequence[str], more: Sequence[Cell] = ()
) -> None:
    cells = {cell.folder: cell for cell in [*more, *(c for e in experiments for c in cells_of(e))]}
    origins = [(folder.result() or {})["provenance"] for folder in cells]
    commits = ", ".join(sorted({f"`{origin['commit']}`" for origin in origins}))
    machines = "; ".join(
        sorted({f"{hardware(origin)}, on the {origin['device']}" for origin in origins})
    )
    facts = [
        f"- Command: `scripts/results {name}`",
        *(f"- Sweep: `repro train -m experiment={e}`" for e in experiments if len(experiments) < 4),
        f"- Runs: {len(cells)}, trained at commit {commits}",
        f"- Hardware: {machines}",
    ]
    figures = [f"![{path.stem}]({path.name})" for path in sorted((RESULTS / name).glob("*.png"))]
    write_text(
        RESULTS / name / "README.md",
        "\n\n".join([f"# {title}", "\n".join(facts), body, *figures]) + "\n",
    )


def report(name: str, *experiments: str) -> Study:
    study = study_of(*experiments)
    write_report(study, RESULTS / name, with_page=False)
    return study


def lr_sensitivity() -> Blocks:
    experiments = ("lr_sensitivity", "lr_sensitivity_2.4m")
    study = report("lr_sensitivity", *experiments)
    write_page(
        "lr_sensitivity", "LR sensitivity by variant and size", study_tables(study), experiments
    )
    rows = [
        [
            "parameters",
            "seeds",
            "sensitivity, `none`",
            "sensitivity, `layernorm`",
            "largest usable LR, `none`",
            "largest usable LR, `layernorm`",
        ]
    ]
    for panel in study.panels:
        pair = [claims.pick(panel.curves, norm=norm) for norm in ("none", "layernorm")]
        rows.append(
            [
                size_label(panel.size or 0),
                str(len(pair[0].whole_seeds)),
                *(f"{curve.sensitivity:.3f}" for curve in pair),
                *(str(curve.usable_lr(panel.ceiling)) for curve in pair),
            ]
        )
    return {"headline": table(rows)}


def prose() -> Blocks:
    body = (
        "The text is the GNU Collaborative International Dictionary of English (GPL), from "
        "Debian's dict-gcide package, under a BPE of 2,048 tokens. Its last 5% is the validation "
        "set.\n\n"
    )
    write_page(
        "prose",
        "English with a subword tokenizer",
        body + study_tables(report("prose", "prose")),
        ["prose"],
    )
    return {}


def league() -> Blocks:
    study = report("league", "league")
    (panel,) = study.panels
    header, *rows = tables.panel_table(panel)
    variants = benchmark_results()["variants"]
    ranked = sorted(
        zip(panel.curves, rows, strict=True),
        key=lambda pair: fmean(pair[0].sensitivities().values()),
    )
    lines = [[*header, "cost per step"]] + [
        [
            *row,
            ""
            if curve.name == "none"
            else f"{benchmark_tables.overhead(variants, 'compiled', curve.name):+.1f}%",
        ]
        for curve, row in ranked
    ]
    body = (
        f"{panel.title}. {tables.legend(study)} The cost is that of a compiled step against "
        f"`none`, from the [benchmark](../../docs/performance.md).\n\n{table(lines)}\n\n"
        f"{table(tables.difference_table(panel))}"
    )
    write_page("league", "Every variant", "\n\n".join([body, *study.notes]), ["league"])
    return {}


def diagnosis_benchmark() -> Blocks:
    (RESULTS / "diagnosis").mkdir(exist_ok=True)
    blocks: Blocks = {}
    cells: list[Cell] = []
    for file, run, render in (
        ("natural.csv", natural_failures.run_trials, diagnosis_tables.natural),
        ("trials.csv", run_trials, diagnosis_tables.planted),
        ("normed.csv", normed_failures.run_trials, diagnosis_tables.normed),
    ):
        rows, trained = run()
        write_csv(RESULTS / "diagnosis" / file, rows)
        blocks |= render(rows)
        cells += trained
    body = (
        "Every run is a row of natural.csv (failures that arise by themselves), trials.csv "
        "(planted faults) or normed.csv (cures tried on normed runs). The method and tables are in "
        "[the manual](../../docs/diagnosis.md)."
    )
    write_page("diagnosis", "The diagnosis benchmark", body, [], cells)
    return blocks


def cure_benchmark() -> Blocks:
    rows, cells = cures.run_trials()
    (RESULTS / "cures").mkdir(exist_ok=True)
    write_csv(RESULTS / "cures" / "trials.csv", rows)
    body = (
        "Each row of trials.csv is one remedy on one failed run. The method and tables are in "
        "[the manual](../../docs/cures.md)."
    )
    write_page("cures", "Cures tried on the natural failures", body, [], cells)
    return cures.render(rows)


def material() -> claims.Material:
    return claims.Material(study_of, benchmark_results, lambda: run_trials()[0])


def forecast() -> Blocks:
    predicted, truth, large = claims.forecast_and_truth(
        report("forecast", "claim09_forecast"), material()
    )
    rows = [["LR", "predicted early max logit", "real", "verdict"]] + [
        [
            f"{run.lr:g}",
            str(predicted.early_logit[run.lr]),
            f"{early_logit(run):.2g}",
            run.verdict.name,
        ]
        for run in large.runs
        if run.verdict
    ]
    text = (
        f"Fitted on {', '.join(map(size_label, predicted.fitted_sizes))} without a norm, the "
        f"largest safe LR predicted for {size_label(predicted.size)} is {predicted.safe_lr}. The "
        f"real sweep gives {truth}, so the prediction is {predicted.safe_lr.value / truth.lr:.2f} "
        "times the real value."
    )
    body = (
        "The sweep that the logit forecast is fitted on. Its error is in [the "
        "manual](../../docs/forecast.md)."
    )
    write_page("forecast", "The forecast", body, ["claim09_forecast"])
    return {"forecast": f"{text}\n\n{table(rows)}"}


def forecast_errors() -> Blocks:
    forecasts.FOLDER.mkdir(exist_ok=True)
    experiments = []
    for name in forecasts.NEW_SETTINGS:
        pair = [f"forecast_{name}", f"forecast_{name}_0.8m"]
        write_csv(forecasts.FOLDER / f"{name}.csv", tables.run_rows(study_of(*pair)))
        experiments += pair
    (forecasts.FOLDER / "fits.png").write_bytes(forecasts.figure())
    body = (
        "Settings that the forecast was not designed on. NAME.csv holds the runs of "
        "`experiment=forecast_NAME` and `forecast_NAME_0.8m`. The prose is the GNU Collaborative "
        "International Dictionary of English (GPL). The errors are in [the "
        "manual](../../docs/forecast.md)."
    )
    write_page("forecast_errors", "The forecast on new settings", body, experiments)
    return forecasts.blocks()


def scorecard() -> Blocks:
    folder = RESULTS / "claims"
    folder.mkdir(exist_ok=True)
    rows, runs = [], []
    for number, claim in enumerate(claims.CLAIMS, start=1):
        study = study_of(claim.experiment)
        outcome, figures = claim.test(study, material())
        rows.append(
            {
                "": number,
                "claim": claim.statement,
                "test": claim.rule,
                "our figures": figures,
                "outcome": outcome,
                "experiment": claim.experiment,
            }
        )
        shown = ("panel", "curve", "lr", "seed", "verdict", "cause", "final_loss", "max_attn_logit")
        runs += [
            {"claim": number, **{key: row[key] for key in shown}} for row in tables.run_rows(study)
        ]
    write_csv(folder / "scorecard.csv", [{"number": row.pop(""), **row} for row in map(dict, rows)])
    write_csv(folder / "runs.csv", runs)
    body = (
        "Claims 1 to 11 are those of Wortsman et al. (arXiv 2309.14322); the last three are "
        "commonly made. ± and brackets are 95% intervals over paired seeds. studies/claims.py "
        "holds each test, and `repro train -m experiment=NAME` runs an experiment. An outcome "
        "whose interval ends near its threshold, as those of claims 2, 5 and 6 do, can change with "
        "a machine's rounding.\n\n" + table([list(rows[0]), *(list(row.values()) for row in rows)])
    )
    write_page(
        "claims", "Scorecard of the 14 claims", body, [claim.experiment for claim in claims.CLAIMS]
    )
    counts = Counter(row["outcome"] for row in rows)
    outcomes = (claims.REPRODUCED, claims.NOT_REPRODUCED, claims.INCONCLUSIVE)
    return {
        "claims": f"Of the {len(rows)} claims: {', '.join(f'{counts[o]} {o}' for o in outcomes)}."
    }


def performance() -> Blocks:
    results = benchmark_results()
    write_text(
        BENCHMARK_FILE.with_name("README.md"),
        "# Benchmark\n\n- Command: `scripts/benchmark --nanogpt DIR --out "
        "results/benchmark/benchmark.json`\n\nbenchmark.json holds every timing. The method, "
        "hardware and tables are in [the manual](../../docs/performance.md).\n",
    )
    return {f"benchmark-{part}": text for part, text in benchmark_tables.render(results).items()}


PARTS: dict[str, Callable[[], Blocks]] = {
    "benchmark": performance,
    "lr_sensitivity": lr_sensitivity,
    "prose": prose,
    "league": league,
    "diagnosis": diagnosis_benchmark,
    "cures": cure_benchmark,
    "forecast": forecast,
    "forecast_errors": forecast_errors,
    "claims": scorecard,
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("scripts/results", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {', '.join(PARTS)}")
    names = parser.parse_args(arguments).parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    show_logs()
    try:
        for name in names:
            blocks = PARTS[name]()
            for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
                fill_blocks(page, blocks)
    except (UserError, RunsFailed) as error:
        sys.exit(f"error: {error}")
    except Interrupted:
        sys.exit("Interrupted. The same command resumes.")


if __name__ == "__main__":
    main(sys.argv[1:])
