"""As much of the CUDA path as can run without a GPU."""

import multiprocessing
import sys
from dataclasses import replace

import pytest
import torch
from helpers import TINY, results, tiny_config

from repro.cli.main import run
from repro.config.compose import expand, make_loader
from repro.errors import UserError
from repro.store.records import Result
from repro.sweep import compile_ahead, local, machine
from repro.sweep.assembly import width_for
from repro.sweep.cells import make_cells
from repro.sweep.costs import activation_bytes, run_bytes, step_flops
from repro.sweep.machine import Machine
from repro.sweep.registration import register
from repro.sweep.speeds import speeds
from repro.sweep.stacking import form_stacks, lease_workers
from repro.sweep.worker import Worker
from repro.training.step import Stack

GPUS = Machine(12, 2**37, False, True, gpus=3, gpu_memory=5 * 2**29, gpu_has_bf16=True)


def test_stacks_fit_free_memory_and_each_gpu_gets_one_worker(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    cells = make_cells(expand(make_loader(), ["model=2.4m", "seed=range(14)"]), GPUS)
    assert (cells[0].config.run.device, cells[0].config.train.precision) == ("cuda", "bf16")
    stacks = form_stacks(cells, GPUS)
    assert [len(stack) for stack in stacks] == [5, 5, 4]
    assert 5 * run_bytes(cells[0].config, 256) < GPUS.gpu_memory
    assert lease_workers(stacks, GPUS) == [Worker(4, gpu) for gpu in range(3)]
    assert len(form_stacks(cells, replace(GPUS, gpu_memory=2**36))) == 1
    assert [width_for(cells[0].config, runs, 6) for runs in (4, 3)] == [6, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "width"), [(2, 7), (4, 7), (8, 1), (64, 1)])
def test_cpu_stacks_are_equally_wide_and_leave_no_core_idle(cores, width):
    cpu = Machine(cores, 2**37, True, True)
    cells = make_cells(expand(make_loader(), ["experiment=quick", "run.compile=true"]), cpu)
    assert {len(stack) for stack in form_stacks(cells, cpu)} == {width}


def test_cpu_stacks_of_large_models_on_small_batches_fit_in_memory():
    cpu = Machine(2, 2**32, True, True)
    sweep = ["model=19m", "train.batch_size=1", "train.seq_len=16", "seed=range(12)"]
    cells = make_cells(expand(make_loader(), sweep), cpu)
    widest = max(map(len, form_stacks(cells, cpu)))
    assert 2 * widest * run_bytes(cells[0].config, 256) < cpu.memory


@pytest.mark.slow
def test_a_stack_that_runs_out_of_memory_splits_until_it_fits(tmp_path, monkeypatch):
    train_step = Stack.train_step

    def fits_two(self):
        if len(self.configs) > 2 and self.step == 5:
            raise torch.OutOfMemoryError("planted")
        return train_step(self)

    monkeypatch.setattr(Stack, "train_step", fits_two)
    assert (
        run(
            [
                "train",
                "-m",
                *TINY,
                "seed=range(5)",
                "run.checkpoint_seconds=0",
                f"out_dir={tmp_path}",
            ]
        )
        == 0
    )
    origins = [result["provenance"] for result in results(tmp_path).values()]
    assert sorted(origin["stack_size"] for origin in origins) == [1, 2, 2, 2, 2]
    assert {origin["resumed_at"] for origin in origins} == {5}
    assert all("A stack of 5 had to split. Out of memory" in o["fallbacks"][0] for o in origins)
    assert all(origin["tokens_per_second"] > 0 for origin in origins)


H100 = Machine(16, 2**37, False, True, gpus=1, gpu_memory=78 * 2**30, gpu_has_bf16=True)
FOUR_PROGRAMS = "model=0.1m,2.4m", "norm=none,layernorm", "seed=range(14)", "run.stack_size=7"


def helpers_for(machine, *overrides):
    """For each helper, the model width and norm of the stacks that it compiles."""
    stacks = form_stacks(make_cells(expand(make_loader(), overrides), machine), machine)
    jobs = compile_ahead.plan_helpers(stacks, lease_workers(stacks, machine), machine)
    return [[(s[0].config.model.width, s[0].config.norm["name"]) for s in job] for _, job in jobs]


@pytest.mark.slow
def test_each_later_program_is_compiled_ahead_once_where_there_is_room():
    later = [(64, "layernorm"), (256, "none"), (256, "layernorm")]
    assert helpers_for(H100, *FOUR_PROGRAMS) == [[program] for program in later]
    assert helpers_for(replace(H100, cores=4), *FOUR_PROGRAMS) == [later]
    assert helpers_for(replace(H100, gpus=2), *FOUR_PROGRAMS) == [[later[1]], [later[2]]]
    for machine_ in (
        replace(H100, gpu_memory=2**32),
        replace(H100, cores=2),
        replace(H100, gpus=0),
    ):
        assert helpers_for(machine_, *FOUR_PROGRAMS) == []
    assert helpers_for(H100, *FOUR_PROGRAMS, "run.compile=false") == []


@pytest.mark.slow
def test_helpers_start_after_the_worker_and_end_with_the_sweep(tmp_path, monkeypatch):
    """The helper here is given so much that it must be stopped."""
    sweep = [*TINY, "norm=none,l2", "run.workers=1", f"out_dir={tmp_path}"]
    cells = make_cells(expand(make_loader(), sweep), machine.this_machine())
    monkeypatch.setattr(local, "plan_helpers", lambda *_: [(Worker(1), [cells[1:]] * 10**5)])
    helpers, init, train_step = [], Stack.__init__, Stack.train_step

    def noting(method):
        def call(*arguments):
            helpers.append(len(multiprocessing.active_children()))
            return method(*arguments)

        return call

    monkeypatch.setattr(Stack, "__init__", noting(init))
    monkeypatch.setattr(Stack, "train_step", noting(train_step))
    assert run(["train", "-m", *sweep]) == 0
    assert [count - helpers[0] for count in helpers] == [0] + [1] * 25
    assert len(multiprocessing.active_children()) == helpers[0]


def test_a_gpu_without_bf16_gets_fp32_or_the_fix():
    t4 = replace(GPUS, gpu_has_bf16=False, gpu_memory=2**34, gpu_can_compile=False)
    (cell,) = make_cells(expand(make_loader(), ["model=25k"]), t4)
    assert (cell.config.train.precision, cell.config.run.compile) == ("fp32", False)
    with pytest.raises(UserError, match=r"Add train\.precision=fp32"):
        make_cells(expand(make_loader(), ["experiment=paper_short"]), t4)


@pytest.mark.skipif(sys.platform != "linux", reason="Inductor's default compiler differs")
def test_only_the_compiler_that_inductor_will_use_counts(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(machine.shutil, "which", lambda name: name == "clang++")
    assert not machine.this_machine.__wrapped__().has_compiler
    monkeypatch.setenv("CXX", "clang++")
    assert machine.this_machine.__wrapped__().has_compiler


def test_the_memory_estimate_holds_the_logits_that_a_fallback_writes_out():
    config = tiny_config("run.device=cuda", "train.seq_len=4096")
    assert activation_bytes(config, 256) > 4 * 2 * 4 * 2 * 4096**2


@pytest.mark.parametrize(
    ("device", "mfu"),
    [("NVIDIA H100 80GB HBM3", 1 / 989), ("NVIDIA A100-SXM4-40GB", 1 / 312), ("cpu", None),
     ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None), ("NVIDIA RTX A1000", None)],
)  # fmt: skip
def test_mfu_is_given_only_where_the_peak_is_known(tmp_path, device, mfu):
    cells = make_cells([tiny_config("train.precision=bf16", f"out_dir={tmp_path}")], GPUS)
    register(cells)
    flops_per_token = 6 * (12 * 16**2 * 2 + 256 * 16) + 12 * 2 * 16 * 16
    assert step_flops(cells[0].config, 256) == 4 * 16 * flops_per_token
    origin = {"device": device, "tokens_per_second": 1e9, "flops_per_token": 1e3}
    cells[0].folder.write_result(Result(provenance=origin))
    assert speeds([cells[0].folder])[0]["mfu"] == pytest.approx(mfu)


def test_the_memory_estimate_covers_the_graph_but_no_run_is_refused_for_it():
    (cell,) = make_cells(expand(make_loader(), ["model=2.4m"]), H100)
    plain = replace(cell.config, run=replace(cell.config.run, cuda_graph=False))
    least = run_bytes(plain, 256)
    assert run_bytes(cell.config, 256) > least + activation_bytes(plain, 256)
    assert make_cells([cell.config], replace(H100, gpu_memory=least))
    with pytest.raises(UserError, match=r"GPU has 0\.\d GB free.*nvidia-smi.*run\.device=cpu"):
        make_cells([cell.config], replace(H100, gpu_memory=least - 1))
