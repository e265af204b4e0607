"""Scores the diagnosis on failures whose cause is known, in our trainer, a loop and a Trainer.

Losses alone decide whether a run failed, and whether a natural failure's cause is proven.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from repro import Schedule
from repro.analysis.alerts import Alarm
from repro.analysis.causes import CAUSES
from repro.analysis.degraded import with_degraded
from repro.analysis.runs import Run, read_run
from repro.analysis.series import number
from repro.data.batches import training_batch
from repro.data.corpus import Corpus
from repro.iterables import group
from repro.store.records import Logs, Record
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from studies import faulty_loops
from studies.faulty_loops import BAD_STEPS, FAULT_STEP, Setup, bad_tokens
from studies.natural_failures import HARM_NATS, largest_rise
from studies.natural_failures import RECIPES as OF_CURES
from studies.publishing import Blocks, markdown_table
from studies.sweeps import RUNS, cells_for, configs_of, train

# The recipes, the rules and the thresholds were fixed on seed 0 of `arch=llama` and of Persimmon.
DESIGNS = {
    "repro train": ("arch=gpt2 model=25k", "model.width=48 model.heads=4 model.kv_heads=2"),
    "loop": ("phi",),
    "Trainer": ("stablelm",),
}
SEEDS = {"repro train": (30, 31), "loop": (30, 31, 32), "Trainer": (30, 31, 32)}
OURS = (
    "+base=study norm=layernorm optim.lr=1e-2 train.steps=250 train.batch_size=16 train.seq_len=32 "
    "train.eval_tokens=8192 run.compile=false"
)


@dataclass(frozen=True)
class Recipe:
    """A fault, its healthy twin and any cure: overrides for our trainer, or fields of a Setup."""

    cause: str
    name: str
    fault: Any
    twin: Any
    cure: Any = None
    """Only a natural failure has one, which proves its cause."""


class Restarting(Schedule):
    """Keeps a thirtieth of the LR, and then leaps to the whole."""

    def level(self, step: int, steps: int, warmup: int) -> float:
        return 1.0 if step > FAULT_STEP else 1 / 30


MEMORISING, UNCLIPPED = OF_CURES["optimizer_spike"].overrides, "optim.clip=null optim.beta2=0.999"
CALMED = f"{MEMORISING} optim.beta2=0.95 optim.clip=1"
RESTARTING = "optim.schedule=studies.diagnosis.Restarting optim.warmup=0"
IN_OUR_TRAINER = (
    Recipe(
        "attention_logit_growth",
        "no QK-norm",
        "norm=none optim.lr=0.1",
        "norm=none optim.lr=5e-3",
        "optim.lr=0.1",
    ),
    Recipe("residual_growth", "a high LR", "optim.lr=0.3", "", "optim.lr=0.3 arch.norm_place=both"),
    Recipe("optimizer_spike", "memorising", MEMORISING, CALMED, CALMED),
    Recipe(
        "numerics",
        "fp16",
        "optim.lr=0.5 train.precision=fp16",
        "train.precision=fp16",
        "optim.lr=0.5",
    ),
    Recipe(
        "numerics",
        "bf16 weights",
        "optim.lr=3e-4 train.precision=bf16_true",
        "optim.lr=3e-4",
        "optim.lr=3e-4 train.precision=bf16",
    ),
    Recipe(
        "output_logit_drift", "a push on log Z", "loss.z_loss=0 plant.logit_push=1", "loss.z_loss=0"
    ),
    Recipe("adam_epsilon", "a large eps", "optim.eps=3e-2", "optim.eps=1e-6"),
    Recipe("optimizer_spike", "large gradients", f"{UNCLIPPED} plant.grad_spike=1e3", UNCLIPPED),
    Recipe("lr_jump", "a restart", f"{RESTARTING} optim.lr=0.3", "optim.schedule=constant"),
    Recipe("bad_batch", "bad text", "{bad_text}", ""),
)
ELSEWHERE = (
    Recipe(
        "attention_logit_growth",
        "no QK-norm",
        {"qk_norm": False, "lr": 0.05},
        {"qk_norm": False},
        {"lr": 0.05},
    ),
    Recipe(
        "residual_growth",
        "a high LR",
        {"lr": 0.3},
        {"lr": 0.01},
        {"lr": 0.3, "branch_lr_factor": 1 / 30},
    ),
    Recipe("numerics", "fp16 weights", {"dtype": "float16"}, {}, {}),
    Recipe(
        "numerics", "bf16 weights", {"dtype": "bfloat16", "lr": 1e-4}, {"lr": 1e-4}, {"lr": 1e-4}
    ),
    Recipe("output_logit_drift", "a push on log Z", {"logit_push": 1.0}, {}),
    Recipe("adam_epsilon", "a large eps", {"eps": 3e-2}, {}),
    Recipe(
        "optimizer_spike", "a lost state", {"beta2": 0.999, "loses_state": True}, {"beta2": 0.999}
    ),
    Recipe("lr_jump", "a restart", {"later_lr_factor": 50.0}, {}),
    Recipe("bad_batch", "bad text", {"bad_text": "{bad_text}"}, {"dtype": "bfloat16", "lr": 0.01}),
)
BAD_TEXTS = ("alphabet", "numbers", "random")

Place = tuple[str, str, int]
"""A host, a design and a seed."""


def run_trials(
    designs: dict[str, tuple[str, ...]] = DESIGNS, seeds: dict[str, tuple[int, ...]] = SEEDS
) -> tuple[list[Record], list[Cell]]:
    """Returns a row for each faulty run and for each healthy twin."""
    corpus = cells_for(f"out_dir={RUNS}")[0].corpus
    places = [
        (host, design, seed) for host in designs for design in designs[host] for seed in seeds[host]
    ]
    arms = {
        (place, recipe.name, arm): change
        for place in places
        for recipe in _recipes(place)
        for arm in ("fault", "twin", "cure")
        if (change := getattr(recipe, arm)) is not None
    }
    ours = {key: _config(key[0], x, corpus) for key, x in arms.items() if isinstance(x, str)}
    cells = train([*ours.values()])
    folders = {key: cell.folder for key, cell in zip(ours, cells, strict=True)}
    for key in (key for key in arms if key not in ours):
        setup = Setup(*key[0], **arms[key])
        setup = replace(setup, bad_text=setup.bad_text and BAD_TEXTS[setup.seed % 3])
        folders[key] = faulty_loops.train(setup, corpus, Path(RUNS, "loops"))

    rows: dict[RunFolder, Record] = {}
    for place in places:
        for recipe in _recipes(place):
            own = {
                key[2]: folder for key, folder in folders.items() if key[:2] == (place, recipe.name)
            }
            rows |= _score(place, recipe, {arm: read_run(f, RUNS, []) for arm, f in own.items()})
    return [*rows.values()], cells


def _recipes(place: Place) -> Sequence[Recipe]:
    return IN_OUR_TRAINER if place[0] == "repro train" else ELSEWHERE


def _config(place: Place, change: str, corpus: Corpus) -> Any:
    _, design, seed = place
    if change == "{bad_text}":
        change = _spoilt_corpus(corpus, seed, BAD_TEXTS[(seed + len(design)) % 3])
    # Hydra takes each key once.
    pairs = (word.split("=", 1) for word in f"{OURS} {design} seed={seed} {change}".split())
    return configs_of(*map("=".join, dict(pairs).items()))[0]


def _spoilt_corpus(corpus: Corpus, seed: int, kind: str) -> str:
    """Writes tokens in which the batches of some steps of that seed are bad. Returns overrides."""
    tokens, folder = np.array(corpus.train[:400_000]), Path(RUNS, "spoilt")
    for step in range(FAULT_STEP + 1, FAULT_STEP + BAD_STEPS + 1):
        places = training_batch(np.arange(len(tokens)), seed, step, 16, 32)[:, 1:-1]
        tokens[places] = bad_tokens(kind, tokens[places].astype(int))
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / f"{kind}{seed}.npy", tokens)
    np.save(folder / "held_out.npy", corpus.train[400_000:450_000])
    return (
        f"data=files data.path={folder}/{kind}{seed}.npy data.val_path={folder}/held_out.npy "
        "data.vocab_size=257"
    )


def harm(run: Run, twin: Run) -> float:
    """Returns by how many nats a run ends above its twin, or rises more than it does."""
    if not math.isfinite(loss := number(run.final_loss)):
        return number(run.init_loss) - number(twin.final_loss)
    # Once a text is memorised, the validation loss says nothing.
    above = (
        loss - number(twin.final_loss) if number(twin.final_loss) < number(twin.init_loss) else 0
    )
    return max(above, largest_rise(run) - largest_rise(twin))


def truth(recipe: Recipe, of_fault: float, of_cure: float | None) -> str:
    """Returns the cause, or why the run is not scored."""
    if not of_fault > HARM_NATS:
        return "harmless"
    return recipe.cause if of_cure is None or of_cure < of_fault / 2 else "unproven"


def _score(place: Place, recipe: Recipe, runs: dict[str, Run]) -> dict[Any, Record]:
    twin, fault = runs["twin"], runs["fault"]
    harms = harm(fault, twin), harm(runs["cure"], twin) if "cure" in runs else None
    if twin.lr < fault.lr:  # as a sweep would judge it
        fault = with_degraded([[twin, fault]], HARM_NATS)[0][1]

    def row(run: Run, **known: Any) -> Record:
        assert run.verdict is not None and run.logs is not None
        return {
            **dict(zip(("host", "design", "seed"), place, strict=True)), "recipe": recipe.name,
            **known, "final_loss": run.final_loss, "verdict": run.verdict.name, "cause": run.cause,
            "alerts": _alerts(run.logs),
        }  # fmt: skip

    kind = "injected" if recipe.cure is None else "natural"
    return {
        fault.folder: row(
            fault, kind=kind, truth=truth(recipe, *harms), harm=harms[0], cured=harms[1]
        ),
        twin.folder: row(twin, kind="healthy", truth="", harm=0.0, cured=None),
    }


def _alerts(logs: Logs) -> int:
    """Counts the warnings that the run gives while it trains."""
    alarm, records = Alarm(logs.header), [*logs.metrics, *logs.probes]
    records.sort(key=lambda record: record["step"])
    return sum(bool(alarm.on_step(r) if "loss" in r else alarm.on_probe(r)) for r in records)


def render(rows: Sequence[Record]) -> Blocks:
    failures = [row for row in rows if row["truth"] in CAUSES]
    healthy = [row for row in rows if row["kind"] == "healthy"]

    def counts(some: Sequence[Record]) -> list[int]:
        right = sum(row["cause"] == row["truth"] for row in some)
        wrong = sum(row["cause"] in CAUSES for row in some) - right
        return [len(some), right, wrong, len(some) - right - wrong]

    def by(key: str, name: Callable[[str], str] = str) -> str:
        groups = group(sorted(failures, key=lambda row: row[key]), lambda row: row[key])
        lines = [
            [
                key if key != "truth" else "true cause",
                "kind",
                "failures",
                "right",
                "wrong",
                "none named",
            ]
        ]
        for some in (part for each in groups for part in group(each, lambda row: row["kind"])):
            lines.append([name(some[0][key]), some[0]["kind"], *map(str, counts(some))])
        return markdown_table(lines)

    natural, injected = (
        counts([r for r in failures if r["kind"] == k]) for k in ("natural", "injected")
    )
    alarms = sum(bool(r["cause"] or r["verdict"] != "stable" or int(r["alerts"])) for r in healthy)
    score = (
        f"On unseen seeds and designs, the diagnosis names the right cause in {natural[1]} of "
        f"{natural[0]} natural failures and {injected[1]} of {injected[0]} injected ones, and a "
        f"wrong one in {natural[2] + injected[2]}. It raises an alarm in {alarms} of "
        f"{len(healthy)} healthy runs."
    )
    left_out = [sum(row["truth"] == why for row in rows) for why in ("harmless", "unproven")]
    note = "Not scored: {} faulty runs that did not fail, and {} whose cause was not proven."
    tables = by("truth", "`{}`".format), by("host")
    return {
        "diagnosis-score": score,
        "diagnosis": "\n\n".join([score, *tables, note.format(*left_out)]),
    }
