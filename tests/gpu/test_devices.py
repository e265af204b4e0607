"""A GPU that cannot be used is an error that says why. The errors here are PyTorch's own words."""

import warnings
from dataclasses import replace

import pytest
import torch
from helpers import tiny_config

from repro.config.compose import expand, make_loader
from repro.errors import UserError
from repro.gpu import devices
from repro.gpu.devices import Gpu
from repro.sweep import machine
from repro.sweep.cells import make_cells
from repro.sweep.stacking import form_stacks, lease_workers

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU "
    "driver by downloading and installing a new version"
)
MISMATCH = (
    "Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver "
    "/ cuda driver combination"
)


def raising(message):
    def call(*_, **__):
        if message:
            raise RuntimeError(message)
        return torch.zeros(1)

    return call


def machine_with(monkeypatch, found):
    monkeypatch.setattr(machine, "find_gpus", lambda: found)
    return machine.this_machine.__wrapped__()


@pytest.mark.parametrize(
    ("of_driver", "capability", "of_kernel", "reason"),
    [
        (None, (7, 5), None, None),
        (
            OLD_DRIVER,
            (9, 0),
            None,
            "driver is too old: it runs CUDA 12.8, and this PyTorch needs 13",
        ),
        (MISMATCH, (9, 0), None, "Error 803.*restart the machine"),
        (None, (7, 0), None, r"\(Card\) is too old: .* is 7\.0, and this PyTorch needs 7\.5"),
        (None, (13, 0), "CUDA error: no kernel image is available", "built for .* 13.0"),
        (None, (9, 0), "CUDA error: out of memory", "no free memory"),
        (None, (9, 0), "CUDA error: CUDA-capable device(s) is/are busy", "holds it alone"),
    ],
)
def test_a_gpu_is_used_or_the_error_says_why_not(
    monkeypatch, of_driver, capability, of_kernel, reason
):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch, "ones", raising(of_kernel))
        for name, function in {
            "init": raising(of_driver),
            "device_count": lambda: 1,
            "get_device_name": lambda _: "Card",
            "get_device_capability": lambda _: capability,
            "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"],
            "mem_get_info": lambda _: (2**34, 2**35),
        }.items():
            patch.setattr(torch.cuda, name, function)
        found = devices.try_gpus()
    here = machine_with(monkeypatch, found)
    assert make_cells([tiny_config()], here)[0].config.run.device == "cpu"
    for device in ("auto", "cuda"):
        config = tiny_config(f"run.device={device}")
        if reason is None:
            assert make_cells([config], here)[0].config.run.device == "cuda"
            continue
        with pytest.raises(UserError, match=rf"{reason}.*run\.device=cpu"):
            make_cells([config], here)


def test_a_machine_with_no_gpu_trains_on_its_cpu(monkeypatch):
    here = machine_with(monkeypatch, [])
    assert make_cells([tiny_config("run.device=auto")], here)[0].config.run.device == "cpu"
    with pytest.raises(UserError, match="sees no GPU"):
        make_cells([tiny_config("run.device=cuda")], here)


def test_a_busy_or_broken_gpu_sits_out_and_changes_nothing_for_the_others(monkeypatch, caplog):
    sound = Gpu(2**36, True, True)
    found = [replace(sound, free_memory=2**20), Gpu(problem="Old."), sound, Gpu(2**35, True, True)]
    here = machine_with(monkeypatch, found)
    sweep = ["model=2.4m", "norm=none,l2,layernorm", "seed=range(7)"]
    stacks = form_stacks(make_cells(expand(make_loader(), sweep), here), here)
    assert [len(stack) for stack in stacks] == [7, 7, 7]
    assert stacks[0][0].config.train.precision == "bf16"
    assert [worker.gpu for worker in lease_workers(stacks, here)] == [2, 3]
    assert "One GPU sits out. Old." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "warning", "is_tried"),
    [
        (1, "", True),
        (0, f"CUDA initialization: {MISMATCH}", True),
        (0, "Can't initialize NVML", False),
    ],
)
def test_the_gpus_are_tried_in_another_process(monkeypatch, count, warning, is_tried):
    """In this process, opening a context fails. The other one is shown no GPU."""

    def device_count():
        warnings.warn(warning, stacklevel=1)
        return count

    monkeypatch.setattr(torch.cuda, "device_count", device_count)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("opened a context"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [bool(gpu.problem) for gpu in devices.find_gpus()] == [True] * is_tried
