"""The stateless computations of a stack: its loss and its update, compiled once per shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from repro.config.schema import Config
from repro.model.build import build_model
from repro.model.gpt import GPT
from repro.model.kernels import choose_kernel, fused, kernel_name, written_out
from repro.model.loss import token_losses
from repro.probes.gpt import probe_gpt
from repro.training.kernel_check import find_fault
from repro.training.layout import Layout
from repro.training.optimizer import Optimizer
from repro.training.schedule import Hyper

Tensors = dict[str, Tensor]

# Below this many activations per layer, launching kernels costs more than running them.
CUDA_GRAPH_LIMIT = 2**23
# Triton would fuse a multiply and an add, and so round a huge logit unlike its row's maximum.
EXACT_ROUNDING = {"cuda": {"emulate_precision_casts": True}}


class Program:
    """Serves every stack whose configs have the same `program_key`."""

    def __init__(self, config: Config, vocab_size: int, runs: int, device: torch.device) -> None:
        self.config, self.vocab_size, self.runs, self.device = config, vocab_size, runs, device
        # A template: `functional_call` supplies every weight.
        self.model = build_model(config, vocab_size).to("meta")
        self.model.rope = self.model.rope.to(device)
        self.layout = Layout(dict(self.model.named_parameters()))
        self.optimizer = Optimizer(config, self.model, self.layout, device)
        self.dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        self.fallbacks: list[str] = []
        self.kernel = choose_kernel(
            self.model.variants[0], runs, config.run.compile, device, config.run.attention
        )
        if self.is_fused and device.type != "meta":
            self._check_kernel()
        self._matrices = [f"{name}.weight" for name in self.model.linears()]
        self._after_step = _AfterStep(self.model)
        has_buffers = any(True for _ in self.model.buffers())
        self.adjusts = has_buffers or config.loss.center or self.model.variants[0].needs_max_logit

        activations = runs * config.train.micro_batch * config.train.seq_len * config.model.width
        self.cuda_graphs = (
            config.run.compile and device.type == "cuda" and activations <= CUDA_GRAPH_LIMIT
        )
        self.losses, self.update = self._losses, self.optimizer.step
        if config.run.compile:
            # Earlier programs' code would count toward the limit at which dynamo turns eager.
            torch.compiler.reset()
            options = {"triton.cudagraphs": self.cuda_graphs, **EXACT_ROUNDING.get(device.type, {})}
            self.losses = torch.compile(self.losses, dynamic=False, options=options)
            if not self.optimizer.muon_names:
                self.update = torch.compile(self.update, dynamic=False)

    @property
    def is_fused(self) -> bool:
        return self.kernel is not written_out

    @property
    def kernel_name(self) -> str:
        return kernel_name(self.kernel, self.dtype, self.device)

    def fallback(self, fault: str) -> str:
        return f"The {self.kernel_name} kernel {fault}, so attention was written out."

    def _check_kernel(self) -> None:
        # PyTorch's fused call is the same kernel whether compiled or not.
        compiled = self.config.run.compile and self.kernel is not fused
        variant, stacked = self.model.variants[0], self.runs > 1
        if fault := find_fault(self.kernel, variant, self.dtype, self.device, stacked, compiled):
            self.fallbacks.append(self.fallback(fault))
            self.kernel = written_out

    def initial_weights(self, seed: int) -> tuple[Tensor, Tensors]:
        """One run's flat parameters and its buffers, drawn on the CPU for every device."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # for variants that draw their own weights
            model = build_model(self.config, self.vocab_size)
        model.initialise(seed)
        return self.layout.flatten(dict(model.named_parameters())), dict(model.named_buffers())

    def _each_run(self, function: Callable[..., Any], weights: Tensors, inputs: Tensor) -> Any:
        if self.runs > 1:
            return vmap(function)(weights, inputs)
        # Fused kernels and plain matmuls need no batching rule, and compile faster.
        outputs = function({name: w.squeeze(0) for name, w in weights.items()}, inputs.squeeze(0))
        if isinstance(outputs, dict):
            return {name: output[None] for name, output in outputs.items()}
        return tuple(output[None] for output in outputs)

    def _losses(
        self, params_NP: Tensor, buffers: Tensors, windows_NBT: Tensor, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The objective summed over runs, cross-entropy as [N, B], and max logits."""
        weights = {**self.layout.views(params_NP), **buffers}
        weights |= {name: weights[name].detach() for name in self.optimizer.frozen}
        mean_embedding_NC = weights["head.weight"].mean(1)
        for name in self._matrices:
            weights[name] = weights[name].to(self.dtype)

        def forward(weights: Tensors, tokens_BT: Tensor) -> Any:
            return functional_call(self.model, weights, (tokens_BT, self.kernel))

        hidden_NBTC, max_logit = self._each_run(forward, weights, windows_NBT[..., :-1])
        cross_entropy, log_z = token_losses(
            hidden_NBTC.flatten(1, 2),
            weights["head.weight"],
            windows_NBT[..., 1:].flatten(1),
            self.config.loss.output_cap,
        )
        per_token = cross_entropy + (hyper.z_loss * log_z + hyper.logit_push) * log_z
        objective = per_token.mean(1).sum() + (hyper.mu_loss * mean_embedding_NC.square()).sum()
        return objective, cross_entropy.detach().view(*windows_NBT.shape[:2], -1).mean(2), max_logit

    def probe(self, weights: Tensors, tokens_BT: Tensor) -> Tensors:
        """Every run's signals on the same tokens, as [N, ...]."""

        def probe(weights: Tensors, tokens_BT: Tensor) -> Tensors:
            return probe_gpt(self.model, weights, tokens_BT, self.config.loss.output_cap)

        return dict(self._each_run(probe, weights, tokens_BT.expand(self.runs, -1, -1)))

    def adjust(self, weights: Tensors, max_logit: Tensor, alive_N1: Tensor) -> None:
        """Applies the model's `after_step` to the living runs, in place."""

        def after_step(weights: Tensors, max_logit: Tensor) -> Any:
            named = {f"model.{name}": weight for name, weight in weights.items()}
            return functional_call(self._after_step, named, (max_logit,))

        for name, new in self._each_run(after_step, weights, max_logit).items():
            alive = alive_N1.view(-1, *[1] * (new.ndim - 1))
            weights[name].copy_(torch.where(alive, new, weights[name]))


class _AfterStep(nn.Module):
    """`functional_call` reaches only `forward`."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, max_logit: Tensor) -> Tensors:
        return self.model.after_step(max_logit)
