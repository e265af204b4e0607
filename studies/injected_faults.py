"""Injects each cause into real runs, and sees whether the diagnosis names it and its cure works."""

from repro.analysis.runs import read_run
from repro.store.records import Record
from repro.sweep.cells import Cell
from studies.sweeps import RUNS, configs_of, train

# The thresholds and the faults' strengths were fixed on seed 0.
SEEDS = (10, 11, 12)
SIZES = ("25k", "0.1m")
PLANTS = {
    "attention_logit_growth": "optim.lr=1e-1",
    "output_logit_drift": "optim.lr=1e-2 loss.z_loss=0 plant.logit_push=0.3",
    "adam_epsilon": "optim.lr=1e-2 optim.eps=1e-2",
    "optimizer_spike": "optim.lr=1e-2 optim.clip=null optim.beta2=0.999 plant.grad_spike=1e3",
}
HEALTHY = (
    "optim.lr=1e-4",
    "optim.lr=3e-4 norm=layernorm",
    "optim.lr=1e-2",
    "optim.lr=3e-2 norm=layernorm",
    "optim.lr=1e-2 norm=layernorm loss.z_loss=0 optim.eps=1e-6",
    "optim.lr=3e-3 optim.clip=null optim.beta2=0.999",
)

Trial = tuple[str, str, str, int, str]
"""Arm, planted cause, model, seed and overrides."""


def run_trials() -> tuple[list[Record], list[Cell]]:
    grid = [(size, seed) for size in SIZES for seed in SEEDS]
    trials: list[Trial] = [("healthy", "", *at, line) for line in HEALTHY for at in grid]
    for cause, line in PLANTS.items():
        trials += [("planted", cause, *at, line) for at in grid]
        if cause != "attention_logit_growth":
            trials += [("qk_norm", cause, *at, f"{line} norm=layernorm") for at in grid]
    rows, cells = _run(trials)
    # Each planted run is repeated with the very override that its diagnosis suggests.
    cured_rows, cured_cells = _run(
        [
            (
                "cured",
                row["planted"],
                row["model"],
                row["seed"],
                f"{row['overrides']} {row['cure']}",
            )
            for row in rows
            if row["arm"] == "planted" and row["cure"]
        ]
    )
    return rows + cured_rows, cells + cured_cells


def _run(trials: list[Trial]) -> tuple[list[Record], list[Cell]]:
    configs = [
        config
        for _, _, size, seed, line in trials
        for config in configs_of("+base=study", f"model={size}", f"seed={seed}", *line.split())
    ]
    cells, rows = train(configs), []
    for trial, cell in zip(trials, cells, strict=True):
        run = read_run(cell.folder, RUNS, [])
        first = run.evidence[0] if run.evidence else None
        rows.append(
            {
                **dict(zip(("arm", "planted", "model", "seed", "overrides"), trial, strict=True)),
                "final_loss": run.final_loss,
                "verdict": run.verdict and run.verdict.name,
                "cause": run.cause,
                "signs": " ".join(item.cause for item in run.evidence),
                "lead": first and first.lead,
                "cure": first and first.cure,
            }
        )
    return rows, cells
