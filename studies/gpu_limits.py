"""How far rounding moves each figure of gpu-check, and how far planted faults do."""

import math
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from repro.gpu.fused_attention import KernelFault
from repro.iterables import group
from repro.store.provenance import provenance
from repro.store.records import Record
from repro.sweep.machine import this_machine
from studies import gpu_checks as checks
from studies.emulated_gpu import FAULTS, EmulatedGpu
from studies.gpu_checks import FLOORS, LIMITS, Figure
from studies.publishing import (
    Blocks,
    hardware,
    listed_facts,
    markdown_table,
    origin_facts,
    write_csv,
)
from studies.sweeps import RESULTS, cells_for

# The limits were set on draws above 100.
DRAWS = range(1, 21)
# Without a compiler, the other paths would only repeat these.
PATHS = checks.KERNEL, checks.GRAPH, checks.EAGER, checks.MAIN, checks.ALONE
PLANTED_IN = {
    "kernel": ("2 heads of 16, length 64", checks.KERNEL),
    "graph": ("norm=layernorm", checks.GRAPH),
    "steps in fp32": ("norm=none", checks.EAGER),
    "steps in bf16": ("norm=none", checks.MAIN),
    "collapse": (checks.COLLAPSE, checks.MAIN),
}


def measure(pairs: Sequence[tuple[str, str]], draw: int, fault: str = "") -> list[Record]:
    """Returns a row for each figure of these checks. One that was not finite has no figure."""
    rows = []
    for case, path in pairs:
        try:
            figures = checks.measure(case, path, EmulatedGpu("cpu", draw, fault=fault))
        except (ArithmeticError, KernelFault):
            figures = [Figure(checks.COLLAPSED_LOSS, math.nan)]
        about = {"case": case, "path": path, "draw": draw, "fault": fault}
        rows += [{**about, "figure": x.name, "value": float(f"{x.value:.3g}")} for x in figures]
    return rows


def _start_worker() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's, on planted NaNs
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def run_trials(draws: Iterable[int], paths: Sequence[str] = PATHS) -> list[Record]:
    cells_for(*checks.REFERENCE.split())  # tokenises once, before the workers start
    pairs = [pair for pair in checks.all_checks() if pair[1] in paths]
    jobs = [(pairs, draw, "") for draw in draws]
    jobs += [(list(PLANTED_IN.values()), 0, fault) for fault in FAULTS if fault]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(this_machine().cores, spawn, _start_worker) as pool:
        return [row for rows in pool.map(measure, *zip(*jobs, strict=True)) for row in rows]


def passes(row: Record) -> bool:
    return Figure(row["figure"], float(row["value"])).passes


def render(rows: Sequence[Record]) -> Blocks:
    sound = [row for row in rows if not row["fault"]]
    spread = [["figure", "values", "lowest", "highest", "limit"]]
    for name, limit in LIMITS.items():
        values = [float(row["value"]) for row in sound if row["figure"] == name]
        bound = f"at {'least' if name in FLOORS else 'most'} {limit:g}"
        spread.append([name, str(len(values)), f"{min(values):.2g}", f"{max(values):.2g}", bound])
    draws = group(sound, lambda row: row["draw"])
    passed = sum(all(map(passes, own)) for own in draws)

    caught = [["planted fault", *PLANTED_IN]]
    for own in group((row for row in rows if row["fault"]), lambda row: row["fault"]):
        failed = {(row["case"], row["path"]) for row in own if not passes(row)}
        caught.append([own[0]["fault"], *("fails" * (x in failed) for x in PLANTED_IN.values())])
    score = f"Every check passed in {passed} of {len(draws)} perturbed runs."
    return {
        "gpu-rounding": f"{score}\n\n{markdown_table(spread)}",
        "gpu-faults": markdown_table(caught),
    }


def publish() -> Blocks:
    origin, rows = provenance(), run_trials(DRAWS)
    write_csv(RESULTS / "gpu_limits" / "figures.csv", rows)
    facts = origin_facts({origin["commit"]}, {f"{hardware(origin)}, on the cpu"})
    return render(rows) | {"gpu_limits-origin": listed_facts("gpu_limits", facts)}
