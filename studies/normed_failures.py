"""Tries cures on runs that degrade at a high LR in spite of a QK-norm."""

from repro.analysis.causes import AttentionLogitGrowth
from repro.analysis.runs import read_run
from repro.analysis.series import series
from repro.store.records import Record
from repro.sweep.cells import Cell
from studies.sweeps import RUNS, configs_of, train

FAILING = "model=0.1m norm=layernorm optim.lr=3e-1 seed=0,1,2"
REFERENCE = "optim.lr=1e-2"
CHANGES = (
    "",
    "norm.gain=false",
    "optim.beta2=0.9 optim.clip=0.5 loss.z_loss=1e-3 optim.eps=1e-15",
    "optim.weight_decay=1e-2",
    "optim.warmup=0.5",
    REFERENCE,
)


def run_trials() -> tuple[list[Record], list[Cell]]:
    trials = [
        (change, config)
        for change in CHANGES
        for config in configs_of("+base=study", *f"{FAILING} {change}".split())
    ]
    cells, rows = train([config for _, config in trials]), []
    for (change, config), cell in zip(trials, cells, strict=True):
        logs = cell.folder.logs()
        _, logit, residual = series(logs.probes, "max_logit", "activation_rms")
        rows.append(
            {
                "change": change,
                "seed": config.seed,
                "final_loss": read_run(cell.folder, RUNS, []).final_loss,
                "attention_sign": AttentionLogitGrowth().sign(logs) is not None,
                "peak_logit": float(logit.max()),
                "peak_activation_rms": float(residual.max()),
            }
        )
    return rows, cells
