"""Scores `repro search` against the mean of many seeds' fine grids."""

import json
import subprocess
import sys
from statistics import median

from repro.curves.curve import Curve
from repro.curves.study import load_study
from repro.store.records import Record
from repro.sweep.cells import Cell
from studies.publishing import Blocks, markdown_table, origin_block, write_csv
from studies.sweeps import RESULTS, RUNS, configs_of, train

SETTINGS = "experiment=smoke", "probe.enabled=false", "run.keep_weights=false"
NORMS = ("none", "layernorm")
GRID, GRID_SEEDS = [float(f"{0.006 * 1.3**power:.3g}") for power in range(20)], "range(200,216)"
# Each search has three seeds of its own.
FIRST_SEEDS = range(330, 360, 3)
TRIALS, FINE_RUNS = RESULTS / "search" / "trials.csv", RESULTS / "search" / "grid.csv"


def fine_grids() -> list[Cell]:
    sweep = f"norm={','.join(NORMS)}", f"seed={GRID_SEEDS}", f"optim.lr={','.join(map(str, GRID))}"
    return train(configs_of(*SETTINGS, *sweep, f"out_dir={RUNS}-search/fine"))


def search(norm: str, first_seed: int) -> Record:
    """Searches in a folder that holds no other runs."""
    sweep = f"norm={norm}", f"seed=range({first_seed},{first_seed + 3})"
    folder = f"out_dir={RUNS}-search/{norm}-{first_seed}"
    command = [sys.executable, "-m", "repro", "search", *SETTINGS, *sweep, folder, "--json"]
    (found,) = json.loads(subprocess.check_output(command))
    keys = "outcome", "runs", "best_lr", "max_usable_lr", "low", "high", "seeds_needed"
    return {"norm": norm, "first_seed": first_seed} | {key: found[key] for key in keys}


def publish() -> Blocks:
    cells = fine_grids()
    TRIALS.parent.mkdir(exist_ok=True)
    write_csv(FINE_RUNS, loss_rows(load_study([cells[0].out_dir]).curves))
    rows = [search(norm, seed) for seed in FIRST_SEEDS for norm in NORMS]
    write_csv(TRIALS, rows)
    return render(rows) | origin_block("search", cells)


def loss_rows(curves: list[Curve]) -> list[Record]:
    """Returns a small table that a report reads to the same curves."""
    return [
        {
            "norm": curve.name, "lr": run.lr, "seed": run.seed,
            "status": "diverged" if run.verdict and run.verdict.name == "diverged" else "finished",
            "final_loss": f"{run.final_loss:.5f}", "init_loss": f"{run.init_loss:.3f}",
        }
        for curve in curves
        for run in curve.runs
    ]  # fmt: skip


def render(rows: list[Record]) -> Blocks:
    lines = [
        ["norm", "the grids' edge", "held", "search / grids", "high / low", "runs", "met 1.2x"]
    ]
    held = 0
    for curve in load_study([FINE_RUNS]).curves:
        edge = curve.edge
        assert edge and not edge.at_least
        own = [row for row in rows if row["norm"] == curve.name]
        spans = [(float(row["low"]), float(row["high"] or "inf")) for row in own]
        ratios = sorted(float(row["max_usable_lr"]) / edge.lr for row in own)
        runs, count = (
            sorted(int(row["runs"]) for row in own),
            sum(a <= edge.lr <= b for a, b in spans),
        )
        held += count
        lines.append(
            [
                curve.name, f"{edge.lr:.3g} ({edge.interval})", f"{count} of {len(own)}",
                f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                f"{median(high / low for low, high in spans):.1f}", f"{runs[0]} to {runs[-1]}",
                f"{sum(row['outcome'] == 'found' for row in own)} of {len(own)}",
            ]
        )  # fmt: skip
    score = f"Its 95% interval held the fine grids' edge in {held} of {len(rows)} searches."
    return {"search": f"{score}\n\n{markdown_table(lines)}"}
