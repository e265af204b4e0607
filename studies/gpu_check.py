"""Checks the kernel, the graph and training on a GPU, then times and profiles it, in a budget."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from repro.files.writing import read_json, write_json
from repro.store.provenance import provenance
from repro.store.records import Record
from repro.sweep.machine import this_machine
from studies import gpu_profile
from studies.gpu_checks import EAGER, GRAPH, KERNEL, REFERENCE, all_checks
from studies.sweeps import cells_for

CHECK_FORMAT = 1
RESULTS_FILE = Path("outputs/gpu-check.json")
# What a process's CUDA context and small stacks take.
GPU_BYTES_EACH = 2**31
# Kept back for the profile, which would otherwise never be reached.
PROFILE_SECONDS, PROFILE_SHARE = 120.0, 0.4
COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"
CALL = "import json, sys, studies.{0} as m; print(json.dumps(m.{1}(*sys.argv[1:])))"

Env = Mapping[str, str]


def run_python(
    arguments: list[str], deadline: float, env: Env
) -> subprocess.CompletedProcess[str] | None:
    """In a process of its own, since a CUDA error spoils a whole one. None if time ran out."""
    if time.monotonic() >= deadline:
        return None
    command = [sys.executable, *arguments]
    # Not pipes: a compiler's worker that outlives the process would hold them to the deadline.
    with TemporaryFile("w+") as out, TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=env)
        try:
            code = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            root = psutil.Process(process.pid)
            for member in [*root.children(recursive=True), root]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            return None
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(command, code, out.read(), errors.read())


def _outcome(case: str, path: str, device: str, deadline: float, env: Env) -> Record:
    needs_bf16 = "bf16" in path or path in (KERNEL, GRAPH)
    if device == "cuda" and needs_bf16 and not this_machine().gpu_has_bf16:
        return {"outcome": "skipped", "detail": "this GPU has no bf16"}
    if device == "cpu" and path == GRAPH:
        return {"outcome": "skipped", "detail": "a CPU has no graphs"}
    env = {**env, "TRITON_INTERPRET": str(int(device == "cpu"))}
    done = run_python(["-c", CALL.format("gpu_checks", "check"), case, path, device], deadline, env)
    if done is None:
        return {}
    if done.returncode:
        return {"outcome": "failed", "detail": f"exit code {done.returncode}: {done.stderr[-300:]}"}
    passed, detail = json.loads(done.stdout.splitlines()[-1])
    return {"outcome": "passed" if passed else "failed", "detail": detail}


def _run_checks(args: argparse.Namespace, results: Record, deadline: float, env: Env) -> bool:
    """Side by side. Each result is saved as it arrives."""
    machine, rows = this_machine(), results["checks"]
    cells_for(*REFERENCE.split())  # tokenises once, before the checks start
    room = machine.gpu_free[0] // GPU_BYTES_EACH if args.device == "cuda" else machine.cores
    with ThreadPoolExecutor(max(1, min(machine.cores, room))) as pool:
        running = {
            pool.submit(_outcome, row["case"], row["path"], args.device, deadline, env): row
            for row in rows[: args.first]
        }
        for future in filter(lambda future: future.result(), as_completed(running)):
            row = running[future]
            row |= future.result()
            write_json(args.results, results)
            print("{outcome:<7} {case}; {path}: {detail}".format(**row), flush=True)
    counts = Counter(row["outcome"] for row in rows)
    print(f"{', '.join(f'{n} {outcome}' for outcome, n in counts.items())}: see {args.results}")
    return bool(counts["passed"] and not counts["failed"])


def _run_benchmark(args: argparse.Namespace, deadline: float, env: Env) -> bool:
    """It saves each size as it ends, so what to report is read from its file."""
    from studies.benchmark import BENCHMARK_FORMAT
    from studies.benchmark_tables import render

    out = args.out or benchmark_file(args.results)
    options = ["--parts", "sizes", "--sizes", *args.sizes, "--out", str(out)]
    options += ["--nanogpt", str(args.nanogpt)] if args.nanogpt else []
    # The file may hold an earlier command's timings.
    earlier = (read_json(out, BENCHMARK_FORMAT) or {}).get("sizes")
    done = run_python(["-m", "studies.benchmark", *options], deadline, env)
    stored = read_json(out, BENCHMARK_FORMAT) or {}
    timed = stored["sizes"] if stored.get("sizes") != earlier else {}
    if timed:
        print(render(stored)["sizes"])
    if done and done.returncode:
        print(f"The benchmark failed: {done.stderr[-1000:]}")
        return False
    if left := [size for size in args.sizes if size not in timed]:
        print(f"The budget left no time to benchmark {', '.join(left)}. Raise --budget for that.")
    return True


def _run_profile(args: argparse.Namespace, results: Record, deadline: float, env: Env) -> bool:
    code = CALL.format("gpu_profile", "measure")
    done = run_python(["-c", code, args.profile, args.device], deadline, env)
    if done is None:
        print("The budget left no time for the profile. Raise --budget for that.")
    elif done.returncode:
        print(f"The profile failed: {done.stderr[-1000:]}")
        return False
    else:
        results["profile"] = json.loads(done.stdout.splitlines()[-1])
        write_json(args.results, results)
        print(gpu_profile.render(results["profile"]))
    return True


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--budget", type=float, default=480, help="seconds (default %(default)s)")
    parser.add_argument("--results", type=Path, default=RESULTS_FILE, help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the script itself")
    parser.add_argument("--eager-only", action="store_true", help="skip the compiled paths")
    parser.add_argument("--first", type=int, metavar="N", help="only the first N checks")
    parser.add_argument("--no-benchmark", action="store_true")
    parser.add_argument("--sizes", nargs="+", default=["2.4m", "19m"], help="for the benchmark")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT, for the benchmark")
    parser.add_argument("--out", type=Path, help="for the benchmark; default: beside --results")
    parser.add_argument("--no-profile", action="store_true")
    parser.add_argument("--profile", default="2.4m", metavar="SIZE", help="default: %(default)s")
    args = parser.parse_args(arguments)
    end = time.monotonic() + args.budget
    if args.device == "cuda" and 0 not in this_machine().gpu_free:
        reason = next(iter(this_machine().gpu_problems), "PyTorch sees no GPU.")
        print(f"error: Nothing was checked. {reason}", file=sys.stderr)
        return 2

    chosen = [pair for pair in all_checks() if pair[1] in (KERNEL, EAGER) or not args.eager_only]
    rows = [{"case": c, "path": p, "outcome": "not reached", "detail": ""} for c, p in chosen]
    origin = {"format": CHECK_FORMAT, "device": args.device, "provenance": provenance()}
    results = {**origin, "checks": rows}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    write_json(args.results, results)
    deadline = end - (0 if args.no_profile else min(PROFILE_SECONDS, PROFILE_SHARE * args.budget))
    # Not the user's cache: a compiler that the deadline kills leaves a broken file in it.
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
        # Checks run on every core already.
        succeeded = [_run_checks(args, results, deadline, env | {COMPILE_THREADS: "1"})]
        succeeded.append(args.no_benchmark or _run_benchmark(args, deadline, env))
        threads = {COMPILE_THREADS: str(this_machine().cores)}
        succeeded.append(args.no_profile or _run_profile(args, results, end, env | threads))
    return int(not all(succeeded))


def benchmark_file(results: Path) -> Path:
    return results.with_name(f"{results.stem}-benchmark.json")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
