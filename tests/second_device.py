"""Trains on a device that is defined in Python, and prints what it and the CPU gave, as JSON.

Its tensors hold real values, and it refuses what CUDA would: a tensor or a generator of the CPU's
among its own, and `.numpy()`. PyTorch cannot forget a device, so this needs a process of its own.
"""

import json
from contextlib import suppress
from dataclasses import replace

import torch
from helpers import NORMS, tiny_config
from stacks import MemoryLog
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from repro.data.cache import cache_root, prepare_corpus
from repro.sweep.assembly import make_stack
from repro.training.layout import Layout
from repro.training.loop import train

SHORT = "model.depth=1 train.steps=2 train.batch_size=2 train.eval_tokens=16 probe.each_step=true"
CASES = [
    *(f"norm={norm}" for norm in NORMS),
    "optim.zclip=true optim.skip_steps=true optim.update_clip=true optim.head_lr_factor=0.5",
    "optim=muon optim.mup_base_width=8 train.accumulation=2 train.precision=bf16",
    "arch=llama model.kv_heads=1 model.gate=true loss.center=true loss.output_cap=30",
    "arch=gpt2 optim.name=torch.optim.AdamW",
    "optim.name=torch.optim.RMSprop",
]
CPU, aten = torch.device("cpu"), torch.ops.aten
# CUDA, too, copies between devices, and takes indices from the CPU.
MAY_MIX = aten.copy_.default, aten.index.Tensor, aten.index_put_.default


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="second:0")
        tensor.on_cpu = values
        return tensor

    def __getitem__(self, index):
        """PyTorch turns a list into a tensor where no mode sees it."""
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)

    def new_tensor(self, values):
        return self.on_cpu.new_tensor(values).to(self.device)

    def tolist(self):
        return self.on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


class SecondDevice(TorchDispatchMode):
    """Also sees the calls that make a tensor from none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


def compute(op, args, kwargs):
    given = tree_leaves((args, kwargs))
    takes_remote = any(isinstance(x, Remote) for x in given)
    gives_remote = kwargs["device"].type == "second" if kwargs.get("device") else takes_remote
    if not (takes_remote or gives_remote):
        return op(*args, **kwargs)
    mixes = op not in MAY_MIX and any(type(x) is torch.Tensor and x.ndim for x in given)
    if (takes_remote and mixes) or any(isinstance(x, torch.Generator) for x in given):
        raise RuntimeError(f"{op} got arguments on two devices")

    def local(x):
        return x.on_cpu if isinstance(x, Remote) else CPU if isinstance(x, torch.device) else x

    result = op(*tree_map(local, args), **tree_map(local, kwargs))
    if op is aten.copy_.default:
        return args[0]
    if not gives_remote:
        return result
    return return_and_correct_aliasing(
        op, args, kwargs, tree_map_only(torch.Tensor, Remote, result)
    )


def life(config, device):
    """A step, a checkpoint, a narrower stack, and the loop to its end."""
    configs = [replace(config, run=replace(config.run, device=device))] * 2
    first, resumed, log = make_stack(configs, corpus), make_stack(configs[:1], corpus), MemoryLog()
    first.train_step()
    resumed.restore(1, [first.export(1)])
    train(resumed, [log], lambda: False)
    return [log.rows[-1]["grad_norm"], log.probes[-1]["max_logit"][0][0], log.final_loss]


def on_second_device(work, *arguments):
    with SecondDevice(), torch.autograd.set_multithreading_enabled(False):
        return work(*arguments)


def is_refused(work, *arguments):
    with suppress(RuntimeError, TypeError):
        on_second_device(work, *arguments)
        return False
    return True


if __name__ == "__main__":
    configs = {case: tiny_config(*SHORT.split(), *case.split()) for case in CASES}
    corpus = prepare_corpus(tiny_config().data, cache_root(tiny_config()))
    _setup_privateuseone_for_python_backend("second")
    torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16]
    found = {
        case: [on_second_device(life, config, "second:0"), life(config, "cpu")]
        for case, config in configs.items()
    }
    mask = Layout.mask
    Layout.mask = lambda *arguments: mask(*arguments).cpu()
    refused = {
        "a mask left on the CPU": is_refused(life, configs[CASES[-4]], "second:0"),
        "numpy": is_refused(lambda: torch.ones(2).to("second:0").numpy()),
        "a generator": is_refused(
            lambda: torch.ones(2).to("second:0").normal_(generator=torch.Generator())
        ),
        "a sound sum": is_refused(lambda: torch.ones(2).to("second:0").sum()),
    }
    print(json.dumps({"trained": found, "refused": refused}))
