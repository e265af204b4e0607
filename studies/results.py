"""Regenerates results/, and the figures that the README and docs quote from it. Resumable."""

import argparse
import json
import sys
from collections.abc import Callable, Collection
from functools import cache, partial

from repro.errors import Interrupted, RunsFailed, UserError
from repro.report import tables
from repro.store.records import Record
from repro.terminal import show_logs
from studies import (
    advice_rates,
    benchmark,
    benchmark_tables,
    comparisons,
    cures,
    diagnosis,
    forecasts,
    gpu_limits,
    guards,
    residual_growth,
    scorecard,
    searches,
    transfer,
)
from studies.claims import CLAIMS
from studies.publishing import Blocks, fill_blocks, origin_block, write_csv
from studies.sweeps import RESULTS, cells_of, study_of

BENCHMARK_FILE = RESULTS / "benchmark" / "benchmark.json"


@cache
def benchmark_results() -> Record:
    """Measured only if missing, because it needs a quiet machine."""
    known = json.loads(BENCHMARK_FILE.read_bytes()) if BENCHMARK_FILE.exists() else {}
    if missing := [part for part in benchmark.PARTS if part not in known]:
        benchmark.main(["--out", str(BENCHMARK_FILE), "--parts", *missing])
    return dict(json.loads(BENCHMARK_FILE.read_bytes()))


def diagnosis_benchmark() -> Blocks:
    (RESULTS / "diagnosis").mkdir(exist_ok=True)
    rows, cells = diagnosis.run_trials()
    write_csv(RESULTS / "diagnosis" / "runs.csv", rows)
    return diagnosis.render(rows) | origin_block("diagnosis", cells)


def cure_benchmark() -> Blocks:
    rows, cells = cures.run_trials()
    (RESULTS / "cures").mkdir(exist_ok=True)
    write_csv(RESULTS / "cures" / "trials.csv", rows)
    return cures.render(rows) | origin_block("cures", cells)


def forecast_errors() -> Blocks:
    forecasts.FOLDER.mkdir(exist_ok=True)
    experiments = []
    for name in forecasts.NEW_SETTINGS:
        pair = [f"forecast_{name}", f"forecast_{name}_0.8m"]
        write_csv(forecasts.FOLDER / f"{name}.csv", tables.run_rows(study_of(*pair)))
        experiments += pair
    (forecasts.FOLDER / "fits.png").write_bytes(forecasts.figure())
    cells = [cell for experiment in experiments for cell in cells_of(experiment)]
    return forecasts.blocks() | origin_block("forecast_errors", cells)


def performance() -> Blocks:
    tables = benchmark_tables.render(benchmark_results())
    return {f"benchmark-{part}": text for part, text in tables.items()}


def claims(only: Collection[int] = ()) -> Blocks:
    return scorecard.publish(benchmark_results()["variants"], only)


PARTS: dict[str, Callable[[], Blocks]] = {
    "benchmark": performance,
    "lr_sensitivity": comparisons.headline,
    "league": lambda: comparisons.league(benchmark_results()["variants"]),
    "designs": comparisons.designs,
    "prose": comparisons.prose,
    "residual_growth": residual_growth.publish,
    "guards": guards.publish,
    "diagnosis": diagnosis_benchmark,
    "cures": cure_benchmark,
    "forecast_errors": forecast_errors,
    "search": searches.publish,
    "advice": advice_rates.publish,
    "transfer": transfer.publish,
    "gpu_limits": gpu_limits.publish,
    "claims": claims,
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("scripts/results", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {', '.join(PARTS)}")
    parser.add_argument(
        "--claims",
        nargs="+",
        type=int,
        choices=[claim.number for claim in CLAIMS],
        default=(),
        metavar="N",
        help="judges only these claims again, and keeps the scorecard's other rows",
    )
    args = parser.parse_args(arguments)
    names = args.parts or (["claims"] if args.claims else list(PARTS))
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    parts = PARTS | {"claims": partial(claims, args.claims)}
    show_logs()
    try:
        for name in names:
            fill_blocks(parts[name]())
    except (UserError, RunsFailed) as error:
        sys.exit(f"error: {error}")
    except Interrupted:
        sys.exit("Interrupted. The same command resumes.")


if __name__ == "__main__":
    main(sys.argv[1:])
