"""Times our trainer against plain loops, and what variants and probes cost. Use a quiet machine."""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from repro.config.identity import flatten
from repro.data.cache import cache_root
from repro.files.writing import read_json, write_json
from repro.store.provenance import provenance
from repro.store.records import Record
from repro.sweep.assembly import make_stack
from repro.sweep.cells import Cell
from repro.sweep.costs import step_flops
from repro.sweep.estimate import matmul_seconds
from repro.sweep.machine import this_machine
from repro.sweep.registration import register
from repro.sweep.runtime import tuned_runtime
from repro.sweep.speeds import speeds
from repro.sweep.stacking import form_stacks, lease_workers
from repro.sweep.worker import Worker
from repro.training.step import Stack
from studies.benchmark_commands import time_command, time_scaling
from studies.benchmark_tables import render
from studies.contenders import GRAPH, MODES, Contender, matmul_rate, our_turn, plain_turn
from studies.sweeps import cells_for

BENCHMARK_FORMAT = 2
PARTS = ("sizes", "command", "designs", "variants", "each_step", "scaling")
GRID = "optim.lr=3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,3e-1"
# The arithmetic in one timed turn of one run, and its most steps.
TURN_FLOPS, TURN_STEPS = {"cpu": 1e11, "cuda": 3e15}, {"cpu": 300, "cuda": 1000}
GPU_DEFAULT_BATCH, GPU_QUICK_BATCH = ("25k", "0.1m"), ("0.3m", "0.8m", "2.4m", "9.4m", "19m")
T5_VOCAB_SIZE = 32_100
EACH_STEP_CASES = {
    "eager, 16 x 64": ("run.compile=false",),
    "compiled, 16 x 64": (),
    "compiled, 2 x 512": ("train.batch_size=2", "train.seq_len=512"),
}
VARIANT_SWEEPS = {
    "eager": ("experiment=league", "train.precision=fp32", "run.compile=false"),
    "compiled": ("experiment=league", "train.precision=fp32"),
    "quick": ("experiment=quick",),
}


def _shape(size: str, scratch: Path) -> list[str]:
    """A CPU trains every size on the default batch. A GPU gets the batch that the size is for."""
    if not this_machine().gpus or size in GPU_DEFAULT_BATCH:
        return [f"model={size}"]
    if size in GPU_QUICK_BATCH:
        return [f"model={size}", "train.batch_size=32", "train.seq_len=128"]
    # Random tokens with a text's frequencies, so that nothing is downloaded.
    tokens = np.random.default_rng(0).zipf(1.1, 2**23) % T5_VOCAB_SIZE
    np.save(scratch / "tokens.npy", tokens.astype(np.uint16))
    data = "data=files", f"data.path={scratch / 'tokens.npy'}", f"data.vocab_size={T5_VOCAB_SIZE}"
    return [f"model={size}", "train.batch_size=32", "train.seq_len=512", *data]


def time_size(size: str, rounds: int, nanogpt: Path | None, scratch: Path) -> Record:
    shape = _shape(size, scratch)
    (sample,) = cells_for(*shape)
    device, precision = sample.config.run.device, sample.config.train.precision
    flops = step_flops(sample.config, sample.corpus.vocab_size)
    steps = min(TURN_STEPS[device], 20 * max(1, round(TURN_FLOPS[device] / flops / 20)))
    cells = cells_for(
        *shape,
        f"train.steps={steps}",
        "train.eval_tokens=1",
        GRID,
        "seed=0,1,2,3",
        f"out_dir={scratch}",
    )
    register(cells)
    stacks = form_stacks(cells, this_machine())
    workers = lease_workers(stacks, this_machine())[: 1 if device == "cuda" else None]
    jobs = [(our_turn, (stack, worker)) for stack, worker in zip(stacks, workers, strict=False)]
    ours = [cell for stack in stacks[: len(workers)] for cell in stack]

    # Each compiles into an empty cache of its own.
    contenders = {"ours": Contender(jobs, len(ours) * steps, scratch / f"{size}-ours")}
    processes = 1 if device == "cuda" else this_machine().cores
    models = {"plain": None, **({"nanoGPT": nanogpt} if nanogpt else {})}
    # All stay in memory, and one GPU does not hold both models in every mode.
    for model, checkout in [*models.items()][-1 if device == "cuda" else 0 :]:
        for kind in dict.fromkeys([precision] if device == "cuda" else ["fp32", precision]):
            for mode in (mode for mode in MODES if device == "cuda" or mode != GRAPH):
                job = (plain_turn, (cells[0], mode, kind == "bf16", checkout))
                cache = scratch / f"{size}-{len(contenders)}"
                peer = Contender([job] * processes, processes * steps, cache)
                contenders[f"{model}, {mode}, {kind}"] = peer
    first = {name: contender.turn() for name, contender in contenders.items()}
    turns = _interleaved({name: contender.turn for name, contender in contenders.items()}, rounds)
    timings = {
        name: {
            "seconds_per_step": [turn / contender.run_steps for turn in turns[name]],
            "start_seconds": first[name] - median(turns[name]),
            "peak_bytes": contender.peak_bytes(),
        }
        for name, contender in contenders.items()
    }
    for contender in contenders.values():
        contender.close()
    return {
        "device": device if device == "cpu" else torch.cuda.get_device_name(),
        "precision": precision,
        "steps_per_turn": steps,
        "workers": len(workers),
        "stack_size": len(stacks[0]),
        "fallbacks": sorted(
            {note for c in ours for note in c.folder.result().provenance["fallbacks"]}
        ),
        "step_flops": flops,
        "batch": f"{sample.config.train.batch_size} x {sample.config.train.seq_len}",
        "mfu": speeds(cell.folder for cell in ours)[0]["mfu"],
        "matmul_rate": matmul_rate(device, precision),
        "timings": timings,
    }


def _interleaved(turns: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            times[name].append(turn())
    return times


def _seconds_each(call: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def _time_steps(cells: list[Cell], key: str, rounds: int) -> Record:
    """Seconds a run and step on one thread, in a stack for each value of a setting."""
    groups = defaultdict(list)
    for cell in cells:
        groups[str(flatten(vars(cell.config))[key])].append(cell.config)
    corpus, runs = cells[0].corpus, len(cells) // len(groups)
    with (
        tuned_runtime(Worker(threads=1), cache_root(cells[0].config)),
        torch._dynamo.config.patch(
            recompile_limit=4 * len(groups), fail_on_recompile_limit_hit=True
        ),
    ):
        # All are built before any runs: building one discards the compiled code of others.
        stacks = {name: make_stack(configs, corpus) for name, configs in groups.items()}
        first = next(iter(stacks.values()))
        calls: dict[str, Callable[[], object]] = {
            name: partial(_step_and_wait, stack) for name, stack in stacks.items()
        }
        calls["probe"] = first.probe
        turns = {name: partial(_seconds_each, call, 3) for name, call in calls.items()}
        _interleaved(dict(turns), 1)
        times = _interleaved(dict(turns), rounds)
        return {
            "seconds": {name: [t / runs for t in each] for name, each in times.items()},
            "matmul": matmul_seconds(first, 20) / runs,
            "flops": {name: step_flops(c[0], corpus.vocab_size) for name, c in groups.items()},
            "precision": cells[0].config.train.precision,
            "probe_every": cells_for("model=0.1m")[0].config.probe_every,
        }


def time_variants(rounds: int) -> Record:
    timings: Record = {}
    for mode, overrides in VARIANT_SWEEPS.items():
        cells = cells_for(*overrides, "seed=0", "train.steps=1e6")
        found = _time_steps(cells, "norm.name", 12 * rounds)
        timings[mode], timings[f"{mode}_precision"] = found["seconds"], found["precision"]
    return timings


def time_designs(rounds: int) -> Record:
    cells = cells_for("experiment=quick", "norm=none", "arch=wortsman,llama", "train.steps=1e6")
    return _time_steps(cells, "arch.name", 6 * rounds)


def time_each_step(rounds: int) -> Record:
    sweep = "experiment=quick", "norm=none", "probe.each_step=false,true", "train.steps=1e6"
    return {
        name: _time_steps(cells_for(*sweep, *overrides), "probe.each_step", 12 * rounds)
        for name, overrides in EACH_STEP_CASES.items()
    }


def _step_and_wait(stack: Stack) -> None:
    stack.read([stack.train_step()])


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of karpathy/nanoGPT")
    parser.add_argument("--sizes", nargs="+", default=["0.1m", "2.4m"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file; the parts that it has are replaced")
    args = parser.parse_args(arguments)
    if args.nanogpt and not (args.nanogpt / "model.py").is_file():
        parser.error(f"{args.nanogpt} has no model.py")

    stored = read_json(args.out, BENCHMARK_FORMAT) if args.out else None
    # Version 1 timed the peers in one process, which is not to be mixed with these timings.
    results: Record = stored if stored and stored["format"] > 1 else {"format": BENCHMARK_FORMAT}
    machine = this_machine()
    origin = {**provenance(), "cores": machine.cores, "cpu_has_bf16": machine.cpu_has_bf16}

    def save(part: str, timings: Record) -> None:
        results[part] = timings
        results.setdefault("provenance", {})[part] = origin
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            write_json(args.out, results)

    with tempfile.TemporaryDirectory() as name:
        scratch, sizes = Path(name), {}
        parts: dict[str, Callable[[], Record]] = {
            "command": lambda: time_command(scratch, args.nanogpt),
            "designs": lambda: time_designs(args.rounds),
            "variants": lambda: time_variants(args.rounds),
            "each_step": lambda: time_each_step(args.rounds),
            "scaling": lambda: time_scaling(scratch),
        }
        for part in args.parts:
            if part == "sizes":
                for size in args.sizes:
                    sizes[size] = time_size(size, args.rounds, args.nanogpt, scratch)
                    save(part, sizes)  # a time budget may end the command at any moment
            else:
                save(part, parts[part]())
            print(render(results)[part], end="\n\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
