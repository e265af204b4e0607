"""How a stack goes on after a GPU's fault."""

import os

import joblib
import pytest
import torch
from helpers import tiny_config
from stacks import train_cells

import repro
from repro.sweep import local
from repro.sweep.cells import make_cells
from repro.sweep.crashes import Crash, after_crash
from repro.sweep.machine import Machine, this_machine
from repro.sweep.pool import run_in_pool
from repro.sweep.registration import register
from repro.sweep.signals import stop_signals
from repro.sweep.stacking import as_stack
from repro.sweep.worker import Worker, on_workers
from repro.training.step import Stack

pytestmark = pytest.mark.slow

GPU = Machine(2, 2**34, False, True, gpus=1, gpu_memory=2**34, gpu_has_bf16=True)


def illegal_address(*_):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nA hint.")


class Faulting(repro.Variant):
    """In a worker, makes the GPU fail after step 5, and every CUDA call from then on."""

    def __init__(self, shape):
        super().__init__(shape)
        if os.environ.get("FAULT_SPARES", str(os.getpid())) != str(os.getpid()):
            Stack.load_inputs = begin_step_or_fail


begin_step = Stack.load_inputs


def begin_step_or_fail(stack, step):
    if step == 6 and stack.configs[0].run.attention != "written_out":
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = torch.cuda.empty_cache = Stack.evaluate = illegal_address
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    begin_step(stack, step)


def stack_in(out_dir, *overrides, machine=None):
    configs = [tiny_config(*overrides, f"seed={seed}", f"out_dir={out_dir}") for seed in (0, 1)]
    register(cells := make_cells(configs, machine or this_machine()))
    return as_stack(cells)


def test_after_a_gpus_fault_the_runs_go_on_in_a_fresh_process(tmp_path, monkeypatch, caplog):
    settings = "norm._target_=test_crashes.Faulting", "run.checkpoint_seconds=0"
    sound, faulting = (stack_in(tmp_path / name, *settings) for name in ("sound", "faulting"))
    train_cells(sound)
    monkeypatch.setenv("FAULT_SPARES", str(os.getpid()))
    with stop_signals() as stop:
        run_in_pool([faulting], [Worker(1)], stop, lambda *_: None)
    note = (
        "The GPU failed with AcceleratorError: CUDA error: an illegal memory access was "
        "encountered. The stack went on with eager attention."
    )
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [note]
    for cell, wanted in zip(faulting, sound, strict=True):
        origin = cell.folder.result().provenance
        assert (origin["resumed_at"], origin["stack_size"], origin["fallbacks"]) == (5, 2, [note])
        assert cell.folder.logs().metrics == wanted.folder.logs().metrics


def test_a_fault_that_returns_costs_the_kernel_then_the_graph_and_then_the_runs(tmp_path):
    queue, tried = [stack_in(tmp_path, "run.device=cuda", "run.compile=true", machine=GPU)], []
    folders = [cell.folder for cell in queue[0]]
    while queue:
        cells = queue.pop()
        tried.append((len(cells), cells[0].config.run.attention, cells[0].config.tries_graph))
        queue += after_crash(cells, Crash("It failed.", "Traceback\n", "gpu"))
    eager = [(2, "written_out", True), (2, "written_out", False), *[(1, "written_out", False)] * 2]
    assert tried == [(2, "auto", True), *eager]
    for folder in folders:
        assert (folder.result().status, folder.result().error) == ("failed", "It failed.")
        assert folder.traceback_path.read_text() == "Traceback\nIt failed.\n"


@pytest.mark.parametrize("gpu", [None, 0])
def test_only_a_gpus_single_worker_has_a_process_of_its_own(tmp_path, monkeypatch, gpu):
    pooled, cells = [], stack_in(tmp_path)
    monkeypatch.setattr(local, "run_in_pool", lambda stacks, *_: pooled.extend(stacks))
    train_cells(cells, Worker(1, gpu))
    assert (len(pooled), cells[0].folder.result().is_finished) == (gpu is not None, gpu is None)


def test_a_job_of_joblibs_can_start_the_process_that_a_gpu_needs():
    job = joblib.delayed(on_workers)(repr, [Worker(1, gpu=0)])
    assert joblib.Parallel(2)([job]) == ["Worker(threads=1, gpu=0)"]
