"""scripts/gpu-check passes whatever the rounding, and fails on a fault."""

import os
import re
import signal
import subprocess
import sys
import time
from argparse import Namespace

import pytest
from helpers import ROOT, read_strict_json
from test_published import rows_of, text_of

from repro.files.writing import write_json
from studies import gpu_check, gpu_checks, gpu_limits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_gpu_check_needs_neither_wandb_nor_datasets_and_can_fail():
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['wandb', 'datasets', 'scipy', 'matplotlib']))\n"
        "from studies import gpu_check\n"
        "from studies.gpu_checks import EAGER, PATHS, check\n"
        "print(check('norm=qk_clip norm.tau=2', EAGER, 'cpu')[0])\n"
        "PATHS[EAGER] = (PATHS[EAGER][0] + ' optim.lr=2e-3', 2)\n"
        "print(check('norm=none', EAGER, 'cpu')[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.split() == ["True", "False"]


def test_gpu_check_starts_with_the_kernel_and_the_graph_and_wants_a_graph(monkeypatch):
    paths = list(dict.fromkeys(path for _, path in gpu_checks.all_checks()))
    assert paths[:2] == [gpu_checks.KERNEL, gpu_checks.GRAPH]
    monkeypatch.setattr(gpu_checks, "BF16", "run.compile=false")
    monkeypatch.setattr(gpu_checks, "GRAPH_STEPS", 2)
    passed, detail = gpu_checks.check("norm=none", gpu_checks.GRAPH, "cpu")
    assert not passed
    assert detail.startswith("The graph's mean error: 0 ") and detail.endswith("no graph.")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("kernel", "no gradient for the keys"),
        ("steps in fp32", "no gradient for the keys"),
        ("steps in bf16", "all runs get the first one's LR"),
    ],
)
def test_a_check_passes_on_other_rounding_and_fails_on_a_fault(check, fault):
    """The longer checks are in results/gpu_limits."""
    pairs = [gpu_limits.PLANTED_IN[check]]
    (sound,), (faulty,) = (gpu_limits.measure(pairs, 50, planted) for planted in ("", fault))
    assert sound["value"] > 0
    assert gpu_limits.passes(sound) and not gpu_limits.passes(faulty)


def test_todays_limits_pass_the_published_runs_and_catch_each_planted_fault():
    rows = rows_of("gpu_limits/figures.csv")
    assert all(gpu_limits.passes(row) for row in rows if not row["fault"])
    failed = [row for row in rows if not gpu_limits.passes(row)]
    assert {row["fault"] for row in failed} == set(gpu_limits.FAULTS) - {""}
    assert {row["figure"] for row in failed} == set(gpu_checks.LIMITS)
    page = text_of("results/gpu_limits/README.md")
    assert all(block in page for block in gpu_limits.render(rows).values())


def test_gpu_check_does_not_wait_for_a_process_that_outlives_a_finished_one():
    code = "import subprocess; print(subprocess.Popen(['sleep', '100']).pid)"
    done = gpu_check.run_python(["-c", code], time.monotonic() + 90, os.environ)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert gpu_check.run_python(["-c", "while True: pass"], time.monotonic() + 0.2, {}) is None


@pytest.mark.parametrize(
    ("saved", "left"), [([], "0.1m, 2.4m"), (["0.1m"], "2.4m"), (["0.1m", "2.4m"], None)]
)
def test_gpu_check_blames_the_budget_only_for_sizes_that_it_did_not_time(
    tmp_path, monkeypatch, capsys, saved, left
):
    """The deadline ends the benchmark each time, and an earlier one's file is there."""
    published = read_strict_json(ROOT / "results/benchmark/benchmark.json")
    out = tmp_path / "benchmark.json"
    write_json(out, {**published, "sizes": {"0.1m": published["sizes"]["2.4m"]}})

    def killed(*_):
        if saved:
            write_json(out, {**published, "sizes": {s: published["sizes"][s] for s in saved}})

    monkeypatch.setattr(gpu_check, "run_python", killed)
    args = Namespace(out=out, sizes=["0.1m", "2.4m"], nanogpt=None)
    assert gpu_check._run_benchmark(args, 0, {})
    printed = capsys.readouterr().out
    assert re.findall(r"no time to benchmark (.*)\. Raise", printed) == ([left] if left else [])
    assert re.findall(r"\| (\S+) +\| ours,", printed) == saved
