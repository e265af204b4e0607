"""Failures that arise by themselves, and how much each harms the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.runs import Run, read_run
from repro.analysis.series import series
from repro.sweep.cells import Cell
from studies.sweeps import RUNS, configs_of, train

# The recipes and the scoring rule were fixed on seeds 0 to 2.
SEEDS = (20, 21, 22, 23, 24)
SIZES = ("25k", "0.1m")
HARM_NATS = 0.2
SMOOTHING_STEPS = 25

Arms = dict[str, Run]


def excess_loss(run: Run, arms: Arms) -> float:
    """Over the run at a lower LR."""
    assert run.final_loss is not None and arms["reference"].final_loss is not None
    return run.final_loss - arms["reference"].final_loss


def largest_rise(run: Run, _: Arms | None = None) -> float:
    """Of the smoothed training loss, over its lowest value until then."""
    assert run.logs is not None
    _steps, loss = series(run.logs.metrics, "loss")
    smoothed = np.convolve(loss, np.ones(SMOOTHING_STEPS) / SMOOTHING_STEPS, "valid")
    return float((smoothed - np.minimum.accumulate(smoothed)).max())


@dataclass(frozen=True)
class Recipe:
    overrides: str
    arms: dict[str, str]
    """What each arm changes."""
    harm: Callable[[Run, Arms], float]


RECIPES = {
    "attention_logit_growth": Recipe(
        "optim.lr=1e-1",
        {
            "failing": "",
            "reference": "optim.lr=1e-2",
        },
        excess_loss,
    ),
    # A model that has memorised its text has tiny gradients, which the second moment follows down.
    "optimizer_spike": Recipe(
        "norm=layernorm data=files data.path=studies/spike_text.txt data.val_fraction=0.2 "
        "train.steps=1300 train.batch_size=4 train.seq_len=32 train.eval_tokens=128 optim.lr=1e-2 "
        "optim.min_lr=1e-2 optim.weight_decay=0 loss.z_loss=0 optim.beta2=0.99 optim.clip=null",
        {"failing": ""},
        largest_rise,
    ),
}


def train_arms(seeds: Sequence[int] = SEEDS) -> dict[tuple[str, str, int], dict[str, Cell]]:
    """The arms of each recipe, size and seed."""
    seed_list = f"seed={','.join(map(str, seeds))}"
    configs = {
        (cause, size, config.seed, arm): config
        for cause, recipe in RECIPES.items()
        for size in SIZES
        for arm, change in recipe.arms.items()
        for config in configs_of(
            "+base=study", f"model={size}", seed_list, *f"{recipe.overrides} {change}".split()
        )
    }
    cells = dict(zip(configs, train(list(configs.values())), strict=True))
    return {
        (cause, size, seed): {arm: cells[cause, size, seed, arm] for arm in recipe.arms}
        for cause, recipe in RECIPES.items()
        for size in SIZES
        for seed in seeds
    }


def read_arms(cells: dict[str, Cell]) -> Arms:
    return {arm: read_run(cell.folder, RUNS, []) for arm, cell in cells.items()}
