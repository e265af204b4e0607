"""Measures how often the advice and its intervals are right, where the truth is known."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from repro.analysis.runs import Run
from repro.curves.choice import choose
from repro.curves.curve import Curve, pool_noise
from repro.curves.gate import regressions
from repro.curves.study import Panel, Study, load_study, make_study
from repro.iterables import group
from repro.store.records import Record
from studies.publishing import Blocks, markdown_table, origin_block, write_csv
from studies.searches import FINE_RUNS, NORMS, SETTINGS, loss_rows
from studies.simulated_sweeps import GRIDS, SHAPES, TAILS, Truth, grid
from studies.sweeps import RESULTS, RUNS, configs_of, train

CURVES, SEEDS, WORSE = (2, 3, 5, 10), (1, 2, 3, 5), 0.05
# These have the noise of our published runs, or less. One seed assumes that, and the test of a
# worse curve asks for it.
USUAL_TAILS = ("normal", "heavy tails", "a tenth of the noise")
REPEATS, SCORED_SEED = 3, 1
REAL_RUNS, REAL_SEEDS, REAL_REPORTS = RESULTS / "advice" / "seeds.csv", range(100, 160), 75
REAL_LRS, SMOKE_LRS = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0), (1e-2, 0.3)


def panel_of(curves: Iterable[list[Run]]) -> Panel:
    panel = Panel("", None, [Curve(str(at), {}, runs) for at, runs in enumerate(curves)])
    pool_noise(panel.curves)
    return panel


def ruled_out(panel: Panel) -> list[bool]:
    choice = choose(panel)
    leaders = [option.curve for option in choice.leaders] if choice else []
    return [curve not in leaders for curve in panel.curves]


def judge(curves: list[list[Run]], edge: float | None, mean_at: Callable[[float], float]) -> Record:
    """Scores one report of equal curves, and the same with its first curve made worse."""
    panel = panel_of(curves)
    first = panel.curves[0]
    worse = [replace(run, final_loss=(run.final_loss or 0) + WORSE) for run in curves[0]]
    row: Record = {
        "equal": any(ruled_out(panel)),
        "worse": ruled_out(panel_of([worse, *curves[1:]]))[0],
    }
    if (found := first.edge) and edge:
        row["edge"] = found.low <= edge <= (found.high or np.inf)
        row |= {"width": found.high / found.low} if found.high else {}
    if first.best_lr and first.best_loss and (interval := first.best_loss.interval):
        row["loss"] = interval[0] <= mean_at(first.best_lr) <= interval[1]
    return row


def simulated(seed: int = SCORED_SEED, repeats: int = REPEATS) -> Iterator[Record]:
    generator = np.random.default_rng(seed)
    for shape, spacing, tail, curves, seeds, _ in itertools.product(
        SHAPES, GRIDS, TAILS, CURVES, SEEDS, range(repeats)
    ):
        if seeds > 1 or tail in USUAL_TAILS:
            names = {
                "shape": shape,
                "grid": spacing,
                "tail": tail,
                "curves": curves,
                "seeds": seeds,
            }
            yield names | simulate(shape, spacing, tail, curves, seeds, generator)


def simulate(
    shape: str, spacing: str, tail: str, curves: int, seeds: int, generator: np.random.Generator
) -> Record:
    truth = Truth(SHAPES[shape], TAILS[tail])
    shifts = generator.normal(0, truth.tail.shared_shift, seeds)
    runs = [
        truth.runs("", grid(GRIDS[spacing], generator), shifts, generator) for _ in range(curves)
    ]
    # An LR at which runs diverge by chance is neither usable nor not.
    edge = None if truth.tail.diverging else truth.edge()
    return judge(runs, edge, lambda lr: float(truth.losses([lr])[0]))


def dealt(curve: Curve, edge: float, reports: int) -> Iterator[Record]:
    """Deals one setting's seeds out to several curves, which are then equal but share no seed."""
    generator = np.random.default_rng(SCORED_SEED)
    by_seed = group(curve.runs, lambda run: run.seed)
    for curves, seeds, _ in itertools.product(CURVES, SEEDS, range(reports)):
        hands = generator.permutation(len(by_seed))[: curves * seeds].reshape(curves, seeds)
        runs = [
            [replace(run, seed=seed) for seed, at in enumerate(hand) for run in by_seed[at]]
            for hand in hands
        ]
        names = {"setting": f"{curve.name}, other seeds", "curves": curves, "seeds": seeds}
        yield names | judge(runs, edge, curve.means.__getitem__)


def interleaved(curve: Curve, edge: float, reports: int) -> Iterator[Record]:
    """Deals a fine grid's LRs out to several curves, which are then equal and share their seeds."""
    generator = np.random.default_rng(SCORED_SEED)
    for curves, seeds, _ in itertools.product((2, 3), SEEDS, range(reports)):
        chosen = generator.choice([*curve.whole_seeds], seeds, replace=False).tolist()
        runs = [
            [run for run in curve.runs if run.seed in chosen and run.lr in curve.lrs[at::curves]]
            for at in generator.permutation(curves)
        ]
        names = {"setting": f"{curve.name}, same seeds", "curves": curves, "seeds": seeds}
        yield names | judge(runs, edge, curve.means.__getitem__)


def share(rows: Iterable[Record], key: str) -> str:
    values = [row[key] for row in rows if key in row]
    return f"{fmean(values):.1%}" if values else ""


def by_counts(rows: Sequence[Record]) -> str:
    lines = [["curves", *(f"{seeds} seed{'s' * (seeds > 1)}" for seeds in SEEDS)]]
    for same in group(rows, lambda row: row["curves"]):
        cells = (share((r for r in same if r["seeds"] == seeds), "equal") for seeds in SEEDS)
        lines.append([str(same[0]["curves"]), *cells])
    return markdown_table(lines)


def by_kind(rows: Sequence[Record], keys: Sequence[str]) -> str:
    lines = [
        ["", "reports", "equal is out", "worse is out", "edge held", "loss held", "high / low"]
    ]
    for key in keys:
        for same in group(rows, lambda row, key=key: row[key]):  # type: ignore[misc]
            three = [row for row in same if row["seeds"] == 3]
            # Each shape and grid is scored on the usual noise, and each tail on the shared grids.
            fair = [
                row
                for row in three
                if key == "tail" or row.get("tail", USUAL_TAILS[0]) in USUAL_TAILS
                if key == "grid" or GRIDS.get(row.get("grid", ""), 1)
            ]
            width = np.median([row["width"] for row in three if "width" in row] or [np.nan])
            shares = (
                share(same, "equal"),
                share(fair, "worse"),
                share(three, "edge"),
                share(three, "loss"),
            )
            lines.append(
                [same[0][key], f"{len(same):,}", *shares, f"{width:.1f}".replace("nan", "")]
            )
    return markdown_table(lines)


def blocks() -> Blocks:
    """Needs no training: the real seeds' losses are published."""
    made_up = list(simulated())
    fine, usual = (load_study([path]).curves for path in (FINE_RUNS, REAL_RUNS))
    edges = {curve.name: curve.edge.lr for curve in fine if curve.edge}
    other = [row for curve in usual for row in dealt(curve, edges[curve.name], REAL_REPORTS)]
    same = [row for curve in fine for row in interleaved(curve, edges[curve.name], REAL_REPORTS)]
    repeated = [row for row in other if row["seeds"] > 1]
    return {
        "advice-score": f"It ruled out one of several equal curves in {share(made_up, 'equal')} of "
        f"{len(made_up):,} simulated reports, and in {share(repeated, 'equal')} of "
        f"{len(repeated):,} on two to five real seeds.",
        "advice-counts": by_counts(made_up),
        "advice-kinds": by_kind(made_up, ["shape", "grid", "tail"]),
        "advice-other-seeds": by_counts(other),
        "advice-same-seeds": by_counts(same),
        "advice-real": by_kind([row for row in (*same, *other) if row["seeds"] > 1], ["setting"]),
        "advice-gate": gate_table(usual),
    }


def gate_table(curves: Sequence[Curve]) -> str:
    """Checks three new seeds against three others, as `repro check --against` does."""
    by_name, lines = (
        {curve.name: curve for curve in curves},
        [["new runs", "LRs", "the gate fails"]],
    )
    for name, lrs in itertools.product(("layernorm", "none"), (REAL_LRS, SMOKE_LRS)):

        def sweep(norm: str, first: int, lrs: Sequence[float] = lrs) -> Study:
            seeds = REAL_SEEDS[first % len(REAL_SEEDS) :][:3]
            return make_study([r for r in by_name[norm].runs if r.seed in seeds and r.lr in lrs])

        firsts = range(0, len(REAL_SEEDS), 3)
        failed = sum(
            bool(regressions(sweep(name, at + 3), sweep("layernorm", at))) for at in firsts
        )
        what = "with QK-norm, as the baseline" if name == "layernorm" else "without QK-norm"
        lines.append([what, str(len(lrs)), f"{failed} of {len(firsts)}"])
    return markdown_table(lines)


def publish() -> Blocks:
    sweep = f"norm={','.join(NORMS)}", f"seed={','.join(map(str, REAL_SEEDS))}"
    lrs = f"optim.lr={','.join(map(str, REAL_LRS))}"
    cells = train(configs_of(*SETTINGS, *sweep, lrs, f"out_dir={RUNS}-advice"))
    REAL_RUNS.parent.mkdir(exist_ok=True)
    write_csv(REAL_RUNS, loss_rows(load_study([cells[0].out_dir]).curves))
    return blocks() | origin_block("advice", cells)
