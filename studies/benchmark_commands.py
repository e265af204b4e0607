"""Times whole commands, from the start of Python to the end of the report."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from repro.config.schema import DataConfig
from repro.data.sources import source_files
from repro.store.records import Record
from repro.sweep.machine import this_machine
from studies.contenders import COMPILED, PlainLoop
from studies.sweeps import cells_for

TRAIN = ("-m", "repro", "train", "-m")
SWEEP = "experiment=quick"


def run_commands(*commands: Sequence[str], cache: Path) -> Record:
    """The wall time of Python commands side by side, and the peak memory of all their processes."""
    env = {**os.environ, "REPRO_CACHE": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "code")}
    # Inductor keeps precompiled headers in the temporary folder.
    env["TMPDIR"] = str(cache)
    cache.mkdir(exist_ok=True)
    start, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    started = [
        psutil.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet, env=env)
        for arguments in commands
    ]
    while running := [process for process in started if process.poll() is None]:
        with suppress(psutil.Error):
            every = [p for process in running for p in (process, *process.children(True))]
            peak = max(peak, sum(process.memory_info().rss for process in every))
        time.sleep(0.5)
    if any(process.returncode for process in started):
        raise RuntimeError(f"python {' '.join(commands[0])} failed")
    return {"seconds": time.perf_counter() - start, "peak_bytes": peak}


def plain_share(index: int, count: int, nanogpt: str | None) -> None:
    """One process's share of the sweep's runs. They reuse its compiled code."""
    torch.set_num_threads(1)
    for cell in cells_for(SWEEP)[index::count]:
        loop = PlainLoop(cell, COMPILED, False, Path(nanogpt) if nanogpt else None)
        loop.train(cell.config.train.steps)


def time_command(scratch: Path, nanogpt: Path | None) -> Record:
    cores, cache = this_machine().cores, scratch / "command-cache"
    timings = {
        name: run_commands([*TRAIN, SWEEP, f"out_dir={scratch}/{name}"], cache=cache)
        for name in ("cold", "warm")
    }
    code = "from studies.benchmark_commands import plain_share; plain_share({}, {}, {!r})"
    shares = [["-c", code.format(i, cores, nanogpt and str(nanogpt))] for i in range(cores)]
    peer = run_commands(*shares, cache=scratch / "peer-cache")
    return {"overrides": SWEEP, **timings, "peer": peer, "peer_is_nanogpt": bool(nanogpt)}


def time_scaling(scratch: Path) -> Record:
    source = b"".join(path.read_bytes() for path in source_files(DataConfig()))
    for copies in (1, 10):
        (scratch / f"{copies}.txt").write_text(source.decode(errors="ignore") * copies, "utf-8")
    base = (*TRAIN, "experiment=smoke", "data=files", f"data.path={scratch}/1.txt")
    cases = {
        "base": "seed=0",
        "10 x steps": "train.steps=1500",
        "10 x cells": "seed=range(10)",
        "10 x corpus": f"data.path={scratch}/10.txt",
    }
    return {
        name: run_commands([*base, change, f"out_dir={scratch}/{i}"], cache=scratch / f"cache{i}")
        for i, (name, change) in enumerate(cases.items())
    }
