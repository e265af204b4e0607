"""One training step, for a stack of N runs at once. A single run is a stack of one.

Each run's weights are one row of an [N, P] tensor. The model only says what to compute: `vmap` runs
it on every row, and no sum crosses runs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from repro.config.schema import Config
from repro.data.batches import training_batch, validation_windows
from repro.data.corpus import Corpus
from repro.hashing import digest
from repro.model.attention import Kernel, eager
from repro.model.interface import Call, Model, call_with
from repro.model.loss import Loss
from repro.numerics import Tensors, map_runs
from repro.training.layout import Layout
from repro.training.optimizer import AdamW, Optimizer
from repro.training.precision import PRECISIONS
from repro.training.schedule import Hyper, hyper_columns, learning_rate
from repro.training.signals import Record, download, over_micro_batches

Arrays = dict[str, np.ndarray]


class Stack:
    """Runs that train together. Their configs differ only in numbers, such as the LR or seed."""

    def __init__(
        self,
        configs: Sequence[Config],
        corpus: Corpus,
        make_model: Callable[[int], Model],
        make_optimizer: Callable[[Sequence[Config], Model, Tensor], Optimizer] = AdamW,
    ) -> None:
        """`make_model` takes a seed."""
        self.configs, self.config, self.corpus, self.step = configs, configs[0], corpus, 0
        self.device, train = torch.device(self.config.run.device), self.config.train
        self.precision = PRECISIONS[train.precision]
        self.model = make_model(0)
        self.model.become_template(self.device)
        self.parts, self.layout = self.model.parts(), Layout.of(self.model)
        narrow = self.layout.shapes if self.precision.rounds_weights else self.parts.casts
        self.dtypes = dict.fromkeys(narrow, self.precision.dtype)
        """Of the weights that the forward pass takes in another format than fp32."""
        self.params, self.buffers = self._initial_weights(make_model)
        self.optimizer = make_optimizer(configs, self.model, self.params)
        self.kernel: Kernel = eager
        self.loss = Loss(
            self.precision.dtype, self.config.loss.output_cap, self.model.returns_logits
        )
        self.grads: Tensor | None = None
        """The last step's, for a probe."""

        # A step's inputs stay in place and are overwritten, so every step is the same operations.
        shape = train.accumulation, len(configs), train.micro_batch, train.seq_len + 1
        self._windows = torch.zeros(shape, dtype=torch.long, device=self.device)
        self._hyper = torch.zeros(len(Hyper._fields), len(configs), 1, device=self.device)
        self._call_part, self._objective = self.compiled(_call), self.compiled(Loss.objective)
        self._part = cache(partial(_find_part, self.model))

    def _initial_weights(self, make_model: Callable[[int], Model]) -> tuple[Tensor, Tensors]:
        """Draws them on the CPU, so that a seed gives the same weights on every device."""

        @cache
        def draw(seed: int) -> tuple[Tensor, Tensors]:
            model = make_model(seed)
            model.initialise(seed)
            return self.layout.flatten(dict(model.named_parameters())), dict(model.named_buffers())

        rows, buffers = zip(*(draw(config.seed) for config in self.configs), strict=True)
        stacked = {n: torch.stack([own[n] for own in buffers]).to(self.device) for n in buffers[0]}
        return torch.stack(rows).to(self.device), stacked

    def train_step(self) -> Tensors:
        """Takes the next step, and returns its signals without waiting for the device."""
        self.load_inputs(self.step + 1)
        return self.compute_step()

    def load_inputs(self, step: int) -> None:
        """Loads all that differs from one step to the next."""
        self.step, train = step, self.config.train
        batch = cache(partial(training_batch, self.corpus.train))
        batches = [
            batch(c.seed, step + c.train.skip_batches, train.batch_size, train.seq_len)
            for c in self.configs
        ]
        windows = np.stack(
            [x.reshape(train.accumulation, train.micro_batch, -1) for x in batches], 1
        )
        self._windows.copy_(self.host_tensor(windows), non_blocking=True)
        self._hyper.copy_(self.host_tensor(hyper_columns(self.configs, step)), non_blocking=True)
        self.optimizer.begin_step(step)
        # Dropout must draw the same numbers in a resumed run.
        self.seed_random_numbers(int(digest([self.config.seed, step]), 16))

    def compute_step(self) -> Tensors:
        """Runs the forward pass, the backward pass and the update.

        It changes state only in place, and neither branches on a value nor reads one back. So one
        compiled program serves every step, LR and seed.
        """
        hyper, params = Hyper(*self._hyper.unbind()), self._leaf()
        self.grads, by_micro_batch = None, []
        for windows in self._windows:
            objective_N, loss_NB, signals = self.forward(params, windows, hyper)
            objective = (objective_N * self.optimizer.loss_scale).sum()
            grads = self.model.gradient(objective, params, self.cast_weights, windows[0, :, :-1])
            self.grads = grads if self.grads is None else self.grads.add_(grads)
            by_micro_batch.append({"loss": loss_NB.mean(1), **signals})
        assert self.grads is not None
        if len(by_micro_batch) > 1:
            self.grads /= len(by_micro_batch)

        with torch.no_grad():
            signals = over_micro_batches(by_micro_batch)
            loss_N1 = signals.pop("loss")[:, None]
            of_update = self.optimizer.step(self.grads, loss_N1, hyper)
            max_logit_NLH = signals.pop("after_step_logit", loss_N1[:, :0])
            if self.model.has_after_step:
                self._after_step(max_logit_NLH)
            return {"loss": loss_N1[:, 0], **of_update, **signals}

    def forward(
        self, params_NP: Tensor, windows_NBT: Tensor, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Returns the objective as [N], the cross-entropy as [N, B], and the model's signals."""
        # Compiled code is tied to a view's offset. With copies, all blocks share one program.
        weights = self.layout.unpack(params_NP, self.dtypes, copy=self.config.run.compile)
        weights |= {n: b.clone() if self.config.run.compile else b for n, b in self.buffers.items()}

        def each_run(function: Callable[..., Any], module: nn.Module, *inputs: Any) -> Any:
            part, names = self._part(module)
            # The model's own tables are only looked up, which is not worth compiling.
            call = _call if module is self.model else self._call_part
            return call(function, part, {own: weights[n] for own, n in names.items()}, *inputs)

        outputs, signals = self.model(windows_NBT[..., :-1], self.kernel, each_run)
        head, targets = weights.get(self.parts.head or ""), windows_NBT[..., 1:]
        objective, loss_NB = self._objective(
            self.loss, outputs, head, targets, signals, hyper.coefficients
        )
        return objective, loss_NB, {name: x.detach() for name, x in signals.items()}

    def _after_step(self, max_logit_NLH: Tensor) -> None:
        def after_step(weights: Tensors, max_logit_LH: Tensor) -> Tensors:
            return call_with(weights, type(self.model).after_step, self.model, max_logit_LH)

        weights, alive = self.weights(), self.optimizer.alive
        for name, new in map_runs(after_step, weights, max_logit_NLH).items():
            is_alive = alive.view(-1, *[1] * (new.ndim - 1))
            weights[name].copy_(torch.where(is_alive, new, weights[name]))

    def _leaf(self) -> Tensor:
        """Autograd ties a leaf to the CUDA stream that first used it, so each pass gets its own."""
        return self.params.detach().requires_grad_()

    def weights(self) -> Tensors:
        """Returns views of every parameter and buffer, as [N, ...]."""
        return self.layout.views(self.params) | self.buffers

    def cast_weights(self, runs: slice = slice(None)) -> Tensors:
        """Returns those runs' weights as the forward pass takes them."""
        own = self.layout.unpack(self.params[runs], self.dtypes, copy=False)
        return own | {name: buffer[runs] for name, buffer in self.buffers.items()}

    def read(self, steps: Sequence[Tensors]) -> list[list[Record]]:
        """Waits for the signals of the latest steps. Returns each run's record of each step."""
        runs = download({name: torch.stack([s[name] for s in steps], 1) for name in steps[0]})
        numbers = range(self.step - len(steps) + 1, self.step + 1)

        def record(run: int, step: int) -> Record:
            values = {name: column[step - numbers[0]] for name, column in runs[run].items()}
            lr = learning_rate(self.configs[run], step)
            return {"step": step, "lr": lr, **self.optimizer.label(run, values)}

        return [[record(run, step) for step in numbers] for run in range(len(runs))]

    def evaluate(self) -> list[float]:
        """Returns each run's cross-entropy on the validation windows, which no seed affects."""
        train, losses = self.config.train, []
        count = -(-train.eval_tokens // train.seq_len)
        windows = validation_windows(self.corpus.val, count, train.seq_len)
        hyper = Hyper(*self.upload(hyper_columns(self.configs, 1)).unbind())
        # The last batch is padded to full size, so that the code compiled for training serves.
        with self._evaluating():
            for start in range(0, len(windows), train.micro_batch):
                batch = windows.take(range(start, start + train.micro_batch), axis=0, mode="wrap")
                windows_NBT = self.upload(np.stack([batch] * len(self.configs)))
                losses.append(self.forward(self._leaf(), windows_NBT, hyper)[1])
        return torch.cat(losses, 1)[:, : len(windows)].double().mean(1).tolist()

    def probe(self) -> list[Record]:
        """Measures each run in fp32 on a fixed batch, and its last update if it still moves."""
        config = self.config
        windows = validation_windows(self.corpus.val, config.probe.sequences, config.train.seq_len)
        tokens_BT = self.upload(windows)[:, :-1]
        with self._evaluating():
            records = download(self.model.probe(self.weights(), tokens_BT, config.loss.output_cap))
        if self.grads is not None:
            of_update = self.optimizer.probe(self.grads) | {"alive": self.optimizer.alive[:, 0]}
            for run, record in enumerate(download(of_update)):
                records[run] |= self.optimizer.label(run, record) if record.pop("alive") else {}
        return records

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    def export(self, run: int) -> Arrays:
        """Returns all that a run needs to resume."""
        own = {name: x[run] for name, x in {"params": self.params, **self.buffers}.items()}
        return {name: x.cpu().numpy() for name, x in (own | self.optimizer.export(run)).items()}

    def restore(self, step: int, runs: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Undoes `export`. Any rows beyond `runs` become copies of the first."""
        self.step = step
        for run, arrays in enumerate([*runs, *[runs[0]] * (len(self.configs) - len(runs))]):
            for name, tensor in {"params": self.params, **self.buffers}.items():
                tensor[run] = torch.as_tensor(arrays[name])
            self.optimizer.restore(run, arrays)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.host_tensor(array).to(self.device, non_blocking=True)

    # A subclass for another device overrides these three.

    def host_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def seed_random_numbers(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        if not self.config.run.compile:
            return function
        return torch.compile(function, dynamic=False, options=options)


def _call(
    function: Callable[..., Any], part: Call, weights: Tensors, x: Tensor, *shared: Any
) -> Any:
    """Computes `function(module, x, *shared)` for each run, with that run's weights and x."""
    return map_runs(lambda own, x: functional_call(part, own, (function, x, *shared)), weights, x)


def _find_part(model: Model, module: nn.Module) -> tuple[Call, dict[str, str]]:
    """Wraps a module, and maps the wrapper's names for its tensors to the model's names.

    For the model itself, those are only the tensors that no submodule holds.
    """
    path = next(name for name, other in model.named_modules() if other is module)
    tensors = (
        *module.named_parameters(recurse=bool(path)),
        *module.named_buffers(recurse=bool(path)),
    )
    return Call(module), {f"part.{name}": f"{path}.{name}".lstrip(".") for name, _ in tensors}
