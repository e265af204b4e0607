"""Runs `repro cure` on the natural failures of the diagnosis benchmark."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import median

from repro.analysis.runs import read_run
from repro.cli import cure
from repro.store.cure_results import read_cure_results
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from studies.natural_failures import HARM_NATS, RECIPES, read_arms, train_arms
from studies.publishing import markdown_table
from studies.sweeps import RUNS

# The remedies and the rule were fixed before any trial was trained.
TARGET = 0.7


def run_trials() -> tuple[list[Record], list[Cell]]:
    """A row for each remedy on each run that fails by the benchmark's own rule."""
    rows, failed = [], []
    for (name, size, seed), cells in train_arms().items():
        recipe, arms, folder = RECIPES[name], read_arms(cells), cells["failing"].folder
        if (harm := recipe.harm(arms["failing"], arms)) <= HARM_NATS:
            continue
        with redirect_stdout(sys.stderr):
            cure.main([str(folder.path)])
        result = read_cure_results(folder)[0]
        for rank, trial in enumerate(result["trials"], start=1):
            run = read_run(RunFolder(folder.path / trial["folder"]), RUNS, [])
            rows.append({
                "recipe": name, "model": size, "seed": seed, "named": result["cause"],
                "conclusion": result["conclusion"], "measure": result["measure"], "rank": rank,
                "overrides": " ".join(trial["overrides"]), "purpose": trial["purpose"],
                "final_loss": trial["final_loss"], "share": trial["share"],
                "benchmark_share": 1 - recipe.harm(run, arms) / harm,
            })  # fmt: skip
        failed.append(cells["failing"])
    return rows, failed


def render(rows: Sequence[Record]) -> dict[str, str]:
    best = [row for row in rows if row["rank"] == 1]
    groups = {f"`{name}`": [row for row in best if row["recipe"] == name] for name in RECIPES}

    def closing(group: Sequence[Record], key: str) -> str:
        shares = [row[key] or 0.0 for row in group]
        return f"{sum(share >= TARGET for share in shares)} (median {median(shares):.0%})"

    def conclusions(group: Sequence[Record]) -> str:
        counts = Counter(row["conclusion"] for row in group).most_common()
        return ", ".join(f"{count} `{name}`" for name, count in counts)

    summary = [
        ["failure", "runs", f"{TARGET:.0%} closed", "by the benchmark's measure", "conclusions"],
        *(
            [name, str(len(g)), closing(g, "share"), closing(g, "benchmark_share"), conclusions(g)]
            for name, g in {**groups, "all": best}.items()
            if g
        ),
    ]  # fmt: skip
    winners = Counter((row["recipe"], row["purpose"]) for row in best)
    by_remedy = [[f"`{recipe}`", purpose, str(n)] for (recipe, purpose), n in winners.items()]
    tables = summary, [["failure", "best remedy", "runs"], *by_remedy]
    return {"cures": "\n\n".join(map(markdown_table, tables))}
