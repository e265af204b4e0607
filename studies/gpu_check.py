"""Checks CUDA against the CPU within a time budget, then runs the benchmark with what is left."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from repro.store.files import write_json
from repro.store.provenance import provenance
from repro.store.run_folder import Record
from repro.sweep.machine import this_machine
from studies.gpu_checks import EAGER, REFERENCE, all_checks
from studies.gpu_checks import PATHS as PATHS
from studies.gpu_checks import check as check
from studies.sweeps import cells_for

CHECK_FORMAT = 1
RESULTS_FILE = Path("outputs/gpu-check.json")
# What a process's CUDA context and small stacks take.
GPU_BYTES_EACH = 2**31
ONE_CHECK = (
    "import json, sys; from studies.gpu_checks import check; "
    "print(json.dumps(check(*sys.argv[1:])))"
)


@cache
def _compile_cache() -> TemporaryDirectory[str]:
    """Not the user's: a compiler that the deadline kills leaves a broken file in it."""
    return TemporaryDirectory(ignore_cleanup_errors=True)


def _python(arguments: list[str], deadline: float) -> subprocess.CompletedProcess[str] | None:
    """In a process of its own, since a CUDA error spoils a whole one. None if time ran out."""
    if time.monotonic() >= deadline:
        return None
    command = [sys.executable, *arguments]
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": _compile_cache().name}
    process = psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )
    try:
        output = process.communicate(timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()
        return None
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _outcome(case: str, path: str, device: str, deadline: float) -> Record:
    if device == "cuda" and "bf16" in path and not this_machine().gpu_has_bf16:
        return {"outcome": "skipped", "detail": "this GPU has no bf16"}
    done = _python(["-c", ONE_CHECK, case, path, device], deadline)
    if done is None:
        return {}
    if done.returncode:
        return {"outcome": "failed", "detail": f"exit code {done.returncode}: {done.stderr[-300:]}"}
    passed, detail = json.loads(done.stdout.splitlines()[-1])
    return {"outcome": "passed" if passed else "failed", "detail": detail}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--budget", type=float, default=480, help="seconds (default %(default)s)")
    parser.add_argument("--results", type=Path, default=RESULTS_FILE, help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the script itself")
    parser.add_argument("--eager-only", action="store_true", help="skip the compiled paths")
    parser.add_argument("--first", type=int, metavar="N", help="only the first N checks")
    parser.add_argument("--no-benchmark", action="store_true")
    parser.add_argument("--sizes", nargs="+", default=["2.4m", "19m"], help="for the benchmark")
    parser.add_argument("--out", type=Path, help="for the benchmark; default: beside --results")
    args = parser.parse_args(arguments)
    deadline, machine = time.monotonic() + args.budget, this_machine()
    if args.device == "cuda" and not machine.gpus:
        print("error: PyTorch sees no GPU, so nothing was checked.", file=sys.stderr)
        return 2

    chosen = [pair for pair in all_checks() if pair[1] == EAGER or not args.eager_only]
    rows = [{"case": c, "path": p, "outcome": "not reached", "detail": ""} for c, p in chosen]
    results = {"format": CHECK_FORMAT, "device": args.device, "provenance": provenance()}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    write_json(args.results, {**results, "checks": rows})
    # Once each, before the checks start side by side.
    cells_for(*REFERENCE.split())
    _compile_cache()
    room = machine.gpu_free[0] // GPU_BYTES_EACH if args.device == "cuda" else machine.cores
    with ThreadPoolExecutor(max(1, min(machine.cores, room))) as pool:
        running = {
            pool.submit(_outcome, row["case"], row["path"], args.device, deadline): row
            for row in rows[: args.first]
        }
        for future in filter(lambda future: future.result(), as_completed(running)):
            row = running[future]
            row |= future.result()
            write_json(args.results, {**results, "checks": rows})
            print("{outcome:<7} {case}; {path}: {detail}".format(**row), flush=True)
    counts = Counter(row["outcome"] for row in rows)
    print(f"{', '.join(f'{n} {outcome}' for outcome, n in counts.items())}: see {args.results}")

    benchmark_failed = False
    if not args.no_benchmark:
        out = args.out or benchmark_file(args.results)
        options = ["--parts", "sizes", "--sizes", *args.sizes, "--out", str(out)]
        done = _python(["-m", "studies.benchmark", *options], deadline)
        benchmark_failed = bool(done and done.returncode)
        cut_short = "The budget ended before the benchmark did. A larger --budget lets it finish."
        print(done.stdout + done.stderr[-1000:] if done else cut_short)
    return int(benchmark_failed or counts["failed"] > 0 or not counts["passed"])


def benchmark_file(results: Path) -> Path:
    return results.with_name(f"{results.stem}-benchmark.json")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
