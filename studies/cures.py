"""Runs `repro cure` on failures that arise by themselves."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from statistics import median

from repro.analysis.runs import read_run
from repro.cli import cure
from repro.iterables import group
from repro.store.cure_results import read_cure_results
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from studies.natural_failures import HARM_NATS, RECIPES, read_arms, train_arms
from studies.publishing import Blocks, markdown_table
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


def on_another_seed(rows: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Pairs each run's best trial with its trial of the remedy that was best on the next seed.

    The best of some 16 remedies is partly the luckiest, so it is scored where it was not chosen.
    """
    pairs = []
    for setting in group(rows, lambda row: (row["recipe"], row["model"])):
        runs = group(setting, lambda row: row["seed"])
        for trials, chooser in zip(runs, [*runs[1:], runs[0]], strict=True):
            if chooser is not trials:
                same = (trial for trial in trials if _changes(trial) == _changes(chooser[0]))
                pairs.append((trials[0], next(same, {"share": 0, "benchmark_share": 0})))
    return pairs


def _changes(trial: Record) -> list[str]:
    """Names a remedy by its keys, since `cure` works its amounts out from each run."""
    return [override.partition("=")[0] for override in trial["overrides"].split()]


def render(rows: Sequence[Record]) -> Blocks:
    pairs = on_another_seed(rows)

    def closing(trials: Iterable[Record], key: str = "share") -> tuple[int, float]:
        shares = [float(trial[key] or 0) for trial in trials]
        return sum(share >= TARGET for share in shares), median(shares)

    lines = [["failure", "runs", "chosen on another seed", "the same, by the benchmark's measure",
              "chosen on its own seed", "conclusions"]]  # fmt: skip
    for same in group(pairs, lambda pair: pair[0]["recipe"]):
        own, held_out = zip(*same, strict=True)
        scores = closing(held_out), closing(held_out, "benchmark_share"), closing(own)
        conclusions = Counter(trial["conclusion"] for trial in own).most_common()
        lines.append([
            f"`{own[0]['recipe']}`", str(len(same)),
            *(f"{count} (median {share:.0%})" for count, share in scores),
            ", ".join(f"{count} `{name}`" for name, count in conclusions),
        ])  # fmt: skip
    score = (
        f"The best remedy of one seed closed at least {TARGET:.0%} of the gap on another seed in "
        f"{closing(trial for _, trial in pairs)[0]} of {len(pairs)} failed runs."
    )
    return {"cures": f"{score}\n\n{markdown_table(lines)}"}
