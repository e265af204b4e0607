"""Scores `repro search` against a fine grid, on seeds that it was not designed on."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from repro.curves.curve import Curve
from repro.curves.study import DEFAULT_MARGIN, load_study
from repro.store.records import Record
from studies.publishing import Blocks, markdown_table, origin_block, write_csv
from studies.sweeps import RESULTS, RUNS, configs_of, train

NORMS, SEEDS = ("none", "softcap", "layernorm"), (43, 44, 45)
# The usual grid's range, and on to 0.5 so that it holds every edge.
GRID = [float(f"{3e-4 * 1.2**power:.3g}") for power in range(42)]
SETTINGS = "experiment=smoke", "train.steps=300", "probe.enabled=false", "run.keep_weights=false"
CLOSE = 1.3


def publish() -> Blocks:
    """Searches each seed alone, in a folder that holds none of the grid's runs."""
    rows, cells = [], []
    for seed in SEEDS:
        sweep = *SETTINGS, f"norm={','.join(NORMS)}", f"seed={seed}"
        grid, searched = (Path(f"{RUNS}-search/{kind}-{seed}") for kind in ("grid", "runs"))
        cells += train(
            configs_of(*sweep, f"optim.lr={','.join(map(str, GRID))}", f"out_dir={grid}")
        )
        curves = {curve.name: curve for curve in load_study([grid]).curves}
        command = [sys.executable, "-m", "repro", "search", *sweep, f"out_dir={searched}", "--json"]
        for found in json.loads(subprocess.check_output(command)):
            curve = curves[found["name"]]
            assert curve.best_loss
            even, odd = (own_edge(replace(curve, runs=curve.runs[at::2])) for at in (0, 1))
            rows.append(
                {
                    "norm": curve.name, "seed": seed, "grid_edge": own_edge(curve),
                    "search_edge": found["max_usable_lr"], "runs": found["runs"],
                    "regret": found["best_loss"] - curve.best_loss.mean,
                    "halves_ratio": even / odd,
                }
            )  # fmt: skip
    (RESULTS / "search").mkdir(exist_ok=True)
    write_csv(RESULTS / "search" / "trials.csv", rows)
    return render(rows) | origin_block("search", cells)


def own_edge(curve: Curve) -> float:
    assert curve.best_loss
    edge = curve.usable_lr(curve.best_loss.mean + DEFAULT_MARGIN)
    assert edge and not edge.at_least
    return edge.lr


def render(rows: list[Record]) -> Blocks:
    lines = [["norm", "seed", "grid's edge", "search's edge", "ratio", "runs", "regret"]]
    close = 0
    for row in rows:
        grid, search = float(row["grid_edge"]), float(row["search_edge"])
        close += 1 / CLOSE <= search / grid <= CLOSE
        numbers = f"{grid:.3g}", f"{search:.3g}", f"{search / grid:.2f}", str(row["runs"])
        lines.append([row["norm"], str(row["seed"]), *numbers, f"{float(row['regret']):.3f}"])
    runs = [int(row["runs"]) for row in rows]
    score = (
        f"The search came within {CLOSE}x of the grid's edge in {close} of {len(rows)} cases, with "
        f"{min(runs)} to {max(runs)} runs against the grid's {len(GRID)}."
    )
    agree = sum(1 / CLOSE <= float(row["halves_ratio"]) <= CLOSE for row in rows)
    noise = (
        f"The grid's own two halves, of every other LR, agree within {CLOSE}x in {agree} of "
        f"{len(rows)}."
    )
    return {"search-score": score, "search": f"{score} {noise}\n\n{markdown_table(lines)}"}
