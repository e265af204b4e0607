"""As much of the CUDA path as can run without a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import NORMS, ROOT, TINY, results, tiny_config
from torch._subclasses.fake_tensor import FakeTensorMode

from repro.commands.cli import run
from repro.config.compose import expand, make_loader
from repro.errors import UserError
from repro.model import kernels
from repro.model.kernels import choose_kernel
from repro.model.variants import QKClip, Shape, Variant
from repro.probes.gpt import probe_gpt
from repro.sweep import gpus, machine, throughput
from repro.sweep.cells import make_cells, register
from repro.sweep.costs import activation_bytes, run_bytes, step_flops
from repro.sweep.machine import Machine
from repro.sweep.stacking import Worker, form_stacks, lease_workers
from repro.training.optimizer import State
from repro.training.program import Program
from repro.training.schedule import Hyper
from repro.training.stack import Stack, width_for

GPUS = Machine(12, 2**37, False, True, gpus=3, gpu_memory=5 * 2**28, gpu_has_bf16=True)


def step_on_a_fake_device(config, runs, stray=False):
    """A CPU build of torch cannot index fake CUDA tensors, so fake `meta` ones stand in."""
    device = torch.device("meta")
    program = Program(config, 32, runs, device)
    program.kernel = choose_kernel(program.model.variants[0], runs, False, torch.device("cuda"))
    if stray:
        program.model.rope = torch.zeros(program.model.rope.shape)
    with FakeTensorMode(allow_non_fake_inputs=True):
        params = torch.zeros(runs, program.layout.length, device=device, requires_grad=True)
        buffers = {
            n: torch.zeros(runs, *b.shape, device=device) for n, b in program.model.named_buffers()
        }
        hyper = Hyper(*torch.ones(len(Hyper._fields), runs, 1, device=device).unbind())
        windows = torch.zeros(runs, 4, 17, dtype=torch.long, device=device)
        objective, losses, max_logit = program.losses(params, buffers, windows, hyper)
        (grads,) = torch.autograd.grad(objective, params)
        state = State(params.detach(), grads.clone(), grads.clone(), hyper.lr > 0)
        signals = program.update(state, grads, losses.mean(1, keepdim=True), hyper)
        weights = {**program.layout.views(state.params), **buffers}
        program.adjust(weights, max_logit, state.alive)
        probes = probe_gpt(
            program.model, {n: w[0] for n, w in weights.items()}, windows[0, :, 1:], None
        )
    return objective, grads, signals, probes["entropy"], probes["log_z"]


@pytest.mark.parametrize(
    ("overrides", "runs"),
    [(f"norm={norm}", 2) for norm in NORMS] + [("optim=muon", 1), ("optim.mup_base_width=8", 1)],
)
def test_nothing_is_left_on_the_cpu_or_in_the_wrong_dtype(overrides, runs):
    config = tiny_config(overrides, "train.precision=bf16", "model.depth=1")
    for tensor in step_on_a_fake_device(config, runs):
        assert (tensor.device.type, tensor.dtype) == ("meta", torch.float32)


def test_the_fake_device_notices_a_tensor_on_the_cpu():
    with pytest.raises(RuntimeError, match="device"):
        step_on_a_fake_device(tiny_config(), 1, stray=True)


def test_cuda_gets_a_fused_kernel_wherever_one_applies(monkeypatch):
    monkeypatch.setattr(kernels, "make_flex", lambda *_: "flex")
    shape, cuda = Shape(2, 64, 128), torch.device("cuda")
    assert choose_kernel(Variant(shape), 3, True, cuda) is kernels.fused
    for variant in (Variant(shape, cap=50), QKClip(shape, tau=100)):
        assert choose_kernel(variant, 1, True, cuda) == "flex"
        assert choose_kernel(variant, 3, True, cuda) is kernels.written_out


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


def test_a_busy_gpu_sits_out_and_does_not_narrow_the_stacks(monkeypatch):
    found = [gpus.Gpu(free, True, True) for free in (2**20, 2**36, 2**35)]
    monkeypatch.setattr(machine, "find_gpus", lambda: found)
    here = machine.this_machine.__wrapped__()
    sweep = ["model=2.4m", "norm=none,l2,layernorm", "seed=range(7)"]
    stacks = form_stacks(make_cells(expand(make_loader(), sweep), here), here)
    assert [len(stack) for stack in stacks] == [7, 7, 7]
    assert [worker.gpu for worker in lease_workers(stacks, here)] == [1, 2]


def test_the_gpus_are_queried_in_another_process(monkeypatch):
    """In this process, the calls that would open a context fail."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("mem_get_info", "get_device_capability", "is_bf16_supported", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: pytest.fail("opened a context"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.this_machine.__wrapped__().gpus == 0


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
    cells[0].folder.write_result({"provenance": origin})
    assert throughput.speeds([cells[0].folder])[0]["mfu"] == pytest.approx(mfu)


def test_gpu_check_needs_neither_wandb_nor_datasets_and_can_fail():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['wandb', 'datasets', 'scipy', "
        "'matplotlib']));from studies.gpu_check import PATHS, check; path = "
        "next(iter(PATHS));print(check('norm=qk_clip norm.tau=2', path, 'cpu')[0]);PATHS[path] = "
        "('run.compile=false optim.lr=2e-3', *PATHS[path][1:]);print(check('norm=none', path, "
        "'cpu')[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == [
        "True",
        "False",
    ]
