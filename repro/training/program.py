"""The stateless computations of a stack: its loss, its update and its probes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from repro.config.schema import Config
from repro.model.custom import Custom
from repro.model.kernels import QueryStats, choose_kernel, written_out
from repro.model.layers import soft_cap, upcast
from repro.model.loss import MAX_LOGITS_PER_RUN, logit_losses, token_losses
from repro.model.seam import Stage, tensor_names
from repro.probes.attention import summarise_heads
from repro.probes.custom import probe_custom
from repro.probes.gpt import probe_gpt
from repro.training.compiling import compile_loss, start_afresh
from repro.training.kernel_check import find_fault
from repro.training.layout import Layout
from repro.training.models import make_model
from repro.training.optimizer import Optimizer
from repro.training.schedule import Hyper

Tensors = dict[str, Tensor]

# A GPU's fastest matmuls need aligned rows, which T5's 32,100 tokens do not give.
GPU_HEAD_ROWS = 64
# Output logits and their gradient take 4 bytes each in compiled bf16, so 1/16 of the memory.
GPU_BYTES_PER_LOGIT = 64


class Program:
    """Serves every stack whose configs have the same `program_key`."""

    def __init__(self, config: Config, vocab_size: int, runs: int, device: torch.device) -> None:
        self.config, self.vocab_size, self.runs, self.device = config, vocab_size, runs, device
        self.model = make_model(config, vocab_size)
        self.model.place(device)
        self.anatomy, self._stages = self.model.anatomy(), self.model.stages()
        self.layout = Layout(dict(self.model.named_parameters()))
        self.optimizer = Optimizer(config, self.model, self.layout, device)
        self.dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        self._dtypes = dict.fromkeys(self.anatomy.casts, self.dtype)
        self.adjusts = self.anatomy.adjusts
        self._after_step = Stage(self.model, type(self.model).after_step, tensor_names(self.model))
        self._max_logits, self._head_rows = MAX_LOGITS_PER_RUN, 1
        if device.type == "cuda":
            self.tune_for_gpu(torch.cuda.get_device_properties(device).total_memory)

        self.kernel, self.kernel_fault = choose_kernel(
            self.model.variants, self.dtype, device, config.run.attention
        )
        if self.is_fused:
            self.kernel_fault = find_fault(self.kernel, self.model.variants[0], self.dtype, device)
        if self.kernel_fault:
            self.kernel = written_out
        self.each_step = config.probes_each_step

        self._run_block, self._run_ending = self._run_stage, self._ending
        if config.run.compile:
            start_afresh()
            self._run_block = compile_loss(self._run_stage, device)
            self._run_ending = compile_loss(self._ending, device)
            if not self.optimizer.muon_names:
                self.optimizer.compile()

    def tune_for_gpu(self, memory: int) -> None:
        """Joins q, k and v, pads the head, and keeps output logits rather than recompute them."""
        self.model.tune_for_gpu()
        self._head_rows = GPU_HEAD_ROWS
        if self.config.run.compile and self.dtype == torch.bfloat16:
            self._max_logits = max(self._max_logits, memory // GPU_BYTES_PER_LOGIT // self.runs)

    @property
    def is_fused(self) -> bool:
        return self.kernel is not written_out

    def initial_weights(self, seed: int) -> tuple[Tensor, Tensors]:
        """One run's flat parameters and its buffers, drawn on the CPU for every device."""
        model = make_model(self.config, self.vocab_size, seed)
        model.initialise(seed)
        return self.layout.flatten(dict(model.named_parameters())), dict(model.named_buffers())

    def _each_run(self, function: Callable[..., Any], weights: Tensors, inputs: Tensor) -> Tensors:
        if self.runs > 1:
            return dict(vmap(function)(weights, inputs))
        # Fused kernels and plain matmuls need no batching rule, and compile faster.
        outputs = function({name: w.squeeze(0) for name, w in weights.items()}, inputs.squeeze(0))
        return {name: output[None] for name, output in outputs.items()}

    def _run_stage(self, stage: Stage, weights: Tensors, inputs: Tensor) -> Tensors:
        def forward(weights: Tensors, inputs: Tensor) -> Tensors:
            seen: list[QueryStats] = []
            kernel = partial(self.kernel, seen=seen) if self.each_step else self.kernel
            output, max_logit = functional_call(stage, weights, (inputs, kernel))
            found = {"output": output} | ({} if max_logit is None else {"max_logit": max_logit})
            if seen:
                found["heads"] = torch.stack([summarise_heads(stats) for stats in seen])
            return found

        return self._each_run(forward, weights, inputs)

    def losses(
        self, params_NP: Tensor, buffers: Tensors, windows_NBT: Tensor, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Tensors]:
        """The objective summed over runs, cross-entropy as [N, B], and what attention showed.

        That is `max_logit` as [N, L, H] if the variant needs it, and with `each_step`, `heads`
        as [N, L, H, 3].
        """
        if self.config.run.compile:
            # A copy hides where in the flat vector it lay, so other variants share the code.
            weights = self.layout.copies(params_NP, self._dtypes)
            weights |= {name: buffer.clone() for name, buffer in buffers.items()}
        else:
            weights = self.layout.views(params_NP) | buffers
        for name in self.optimizer.frozen:
            weights[name] = weights[name].detach()
        for name, dtype in self._dtypes.items():
            weights[name] = weights[name].to(dtype)

        x = windows_NBT[..., :-1]
        by_stage: list[Tensors] = []
        for index, stage in enumerate(self._stages[:-1]):
            # The first stage is a look-up, which is not worth compiling.
            run = self._run_block if index else self._run_stage
            by_stage.append(run(stage, stage.select(weights), x))
            x = by_stage[-1].pop("output")
        last, head = self._stages[-1], weights.get(self.anatomy.head or "")
        objective, losses = self._run_ending(
            last, last.select(weights), head, x, windows_NBT[..., 1:], hyper
        )
        attention = {}
        for name, join in (("max_logit", torch.stack), ("heads", torch.cat)):
            if any(name in found for found in by_stage):
                attention[name] = join([found[name] for found in by_stage if name in found], 1)
        return objective, losses, attention

    def _ending(
        self,
        stage: Stage,
        weights: Tensors,
        head_NVC: Tensor | None,
        inputs: Tensor,
        targets_NBT: Tensor,
        hyper: Hyper,
    ) -> tuple[Tensor, Tensor]:
        outputs = self._run_stage(stage, weights, inputs)["output"].flatten(1, 2)
        targets_NM, cap = targets_NBT.flatten(1), self.config.loss.output_cap
        if head_NVC is None or self.anatomy.returns_logits:
            cross_entropy, log_z = logit_losses(soft_cap(upcast(outputs), cap), targets_NM)
        else:
            cross_entropy, log_z = token_losses(
                outputs, head_NVC.to(self.dtype), targets_NM, cap, self._max_logits, self._head_rows
            )
        per_token = cross_entropy + (hyper.z_loss * log_z + hyper.logit_push) * log_z
        objective = per_token.mean(1).sum()
        if head_NVC is not None:
            objective = objective + (hyper.mu_loss * head_NVC.mean(1).square()).sum()
        return objective, cross_entropy.detach().view_as(targets_NBT).mean(2)

    def probe(self, weights: Tensors, tokens_BT: Tensor) -> Tensors:
        """Every run's signals on the same tokens, as [N, ...]."""
        model, cap = self.model, self.config.loss.output_cap
        with self.evaluating():
            # The watcher follows real tensors, so it takes one run at a time.
            if isinstance(model, Custom):
                runs = [{n: w[run] for n, w in weights.items()} for run in range(self.runs)]
                each = [probe_custom(model, own, tokens_BT, cap) for own in runs]
                return {name: torch.stack([one[name] for one in each]) for name in each[0]}
            probe = partial(probe_gpt, model, output_cap=cap)
            return self._each_run(probe, weights, tokens_BT.expand(self.runs, -1, -1))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout, and without moving running statistics."""
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    def adjust(self, weights: Tensors, max_logit: Tensor, alive_N1: Tensor) -> None:
        """Applies the model's `after_step` to the living runs, in place."""

        def after_step(weights: Tensors, max_logit: Tensor) -> Any:
            return functional_call(self._after_step, self._after_step.select(weights), (max_logit,))

        for name, new in self._each_run(after_step, weights, max_logit).items():
            alive = alive_N1.view(-1, *[1] * (new.ndim - 1))
            weights[name].copy_(torch.where(alive, new, weights[name]))
