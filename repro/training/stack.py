"""The state of N runs that train together. A single run is a stack of one."""

import logging
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.config.identity import digest, program_key
from repro.config.schema import Config
from repro.data.batches import training_batch, validation_windows
from repro.data.corpus import Corpus
from repro.training.guards import Guards
from repro.training.layout import ALIGNMENT
from repro.training.optimizer import MATRIX_SIGNALS, State
from repro.training.program import Program, Tensors
from repro.training.schedule import Hyper, hyper_row

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
Snapshot = tuple[int, list[Tensor]]
SAVED_STATE = ("params", "first_moment", "second_moment")


@lru_cache(maxsize=1)
def _program_slot(key: str, runs: int) -> list[Program]:
    return []


def _program(config: Config, corpus: Corpus, runs: int) -> Program:
    """The last program is kept, because consecutive stacks usually share it."""
    slot = _program_slot(program_key(config, corpus.fingerprint), runs)
    if not slot:
        slot.append(Program(config, corpus.vocab_size, runs, torch.device(config.run.device)))
    return slot[0]


def width_for(config: Config, runs: int, width: int) -> int:
    """How wide a stack of `width` should be once only `runs` of it are left.

    On the CPU a run's rounding must not depend on which neighbours have ended. Eager stacks round
    alike at every width above one; compiled code makes no such promise.
    """
    if config.run.device == "cpu":
        return width if config.run.compile else max(runs, min(width, 2))
    # A narrower stack compiles afresh, which pays only once half the runs have ended.
    return width if config.run.compile and 2 * runs > width else runs


def download(signals: Tensors) -> list[dict[str, Any]]:
    """[N, ...] tensors as one record for each run, in a single transfer."""
    flat = [value.float().reshape(len(value), -1) for value in signals.values()]
    parts = torch.cat(flat, 1).cpu().split([part.shape[1] for part in flat], 1)
    columns = [p.reshape(v.shape).tolist() for p, v in zip(parts, signals.values(), strict=True)]
    return [dict(zip(signals, row, strict=True)) for row in zip(*columns, strict=True)]


class Stack:
    def __init__(self, configs: Sequence[Config], corpus: Corpus, width: int = 1) -> None:
        """Copies of the first run fill the stack up to `width`."""
        configs = [*configs, *[configs[0]] * (width - len(configs))]
        self.configs, self.corpus = configs, corpus
        self.execution: dict[str, Any] = {"fallbacks": []}
        """How the stack is training, kept up to date for the runs' provenance."""
        self._load_program()
        self.step = 0
        device = self.program.device
        by_seed = {seed: self.program.initial_weights(seed) for seed in {c.seed for c in configs}}
        flats, buffers = zip(*(by_seed[config.seed] for config in configs), strict=True)
        params = torch.stack(flats).to(device)
        alive = torch.ones(len(configs), 1, dtype=torch.bool, device=device)
        self.state = State(params, torch.zeros_like(params), torch.zeros_like(params), alive)
        self.buffers = {n: torch.stack([b[n] for b in buffers]).to(device) for n in buffers[0]}
        self._last_step: tuple[Tensor, Hyper, Tensor | None] | None = None
        self._prefetched: tuple[Tensor, Hyper] | None = None
        self.guards = Guards(configs, self.program.optimizer)
        self._adopt_params()

    def _load_program(self) -> None:
        self.program = _program(self.configs[0], self.corpus, len(self.configs))
        self.execution["attention"] = self.program.kernel_name
        for note in self.program.fallbacks:
            self._note(note)

    def _note(self, fallback: str) -> None:
        if fallback not in self.execution["fallbacks"]:
            self.execution["fallbacks"].append(fallback)
            log.warning(fallback)

    def write_out_attention(self, fault: str) -> None:
        """From here on."""
        self._note(self.program.fallback(fault))
        run = replace(self.configs[0].run, attention="written_out")
        self.configs = [replace(config, run=run) for config in self.configs]
        self._load_program()
        self._adopt_params()

    def _adopt_params(self) -> None:
        # Shares its memory with the optimiser's state.
        self._leaf = self.state.params.detach().requires_grad_()
        self._lr_factors = self._group_lr_factors()
        self._staleness = torch.zeros_like(self.state.params[:, ::ALIGNMENT])
        if self.program.cuda_graphs:
            torch._dynamo.mark_static_address(self._leaf, guard=False)

    def _group_lr_factors(self) -> Tensor | None:
        """[N, P], or None if all are 1."""
        factors = None
        for group, names in self.program.anatomy.lr_groups.items():
            column = [[config.optim.lr_factor(group)] for config in self.configs]
            if any(value != [1] for value in column):
                own = torch.tensor(column).to(self.program.device)
                others = 1.0 if factors is None else factors
                factors = torch.where(self.program.optimizer.mask(names), own, others)
        return factors

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.program.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.program.device, non_blocking=True)

    def _hyper(self, step: int) -> Hyper:
        columns = np.array([hyper_row(c, step) for c in self.configs], np.float32).T.copy()
        return Hyper(*self._upload(columns[..., None]).unbind())

    def _inputs(self, step: int) -> tuple[Tensor, Hyper]:
        train = self.configs[0].train
        places = [(config.seed, step + config.train.skip_batches) for config in self.configs]
        batches = {
            place: training_batch(self.corpus.train, *place, train.batch_size, train.seq_len)
            for place in set(places)
        }
        micro_batches = np.stack([np.split(batches[p], train.accumulation) for p in places], axis=1)
        return self._upload(micro_batches), self._hyper(step)

    def _losses(self, windows_NBT: Tensor, hyper: Hyper) -> tuple[Tensor, Tensor, Tensor]:
        if self.program.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self.program.losses(self._leaf, self.buffers, windows_NBT, hyper)

    def train_step(self) -> Tensor:
        """One update. Returns its signals as [N, 4], without waiting for the device."""
        self.step += 1
        self._last_step = None
        micro_batches, hyper = self._prefetched or self._inputs(self.step)
        if self.program.anatomy.cannot_stack:
            # It may draw random numbers, and a resumed run must draw the same.
            torch.manual_seed(int(digest([self.configs[0].seed, self.step]), 16))
        # What outlives a call is copied, because a CUDA graph reuses its outputs' memory.
        reused = self.program.cuda_graphs
        grads, losses, max_logits = None, [], []
        for windows in micro_batches:
            objective, cross_entropy_NB, max_logit = self._losses(windows, hyper)
            losses.append(cross_entropy_NB.mean(1, keepdim=True))
            max_logits.append(max_logit.detach().clone())
            (part,) = torch.autograd.grad(objective, self._leaf)
            grads = (part.clone() if reused else part) if grads is None else grads.add_(part)
        assert grads is not None
        if len(losses) > 1:
            grads /= len(losses)

        with torch.no_grad():
            loss = torch.stack(losses).mean(0)
            hyper, factors = self.guards.steer(self.step, grads, loss, hyper), self._lr_factors
            if self.guards.any_update_clip:
                clipped = self.guards.update_factors(self.state, grads, hyper)
                factors = clipped if factors is None else clipped * factors
            signals = self.program.update(self.state, grads, loss, hyper, self._staleness, factors)
            if self.program.adjusts:
                max_logit = torch.stack(max_logits).amax(0)
                self.program.adjust(self.weights(), max_logit, self.state.alive)
        self._last_step = grads, hyper, factors
        # The next batch is read and uploaded while the device works on this one.
        finished = self.step == self.configs[0].train.steps
        self._prefetched = None if finished else self._inputs(self.step + 1)
        return signals

    def stalest(self) -> Tensor:
        """`Optimizer.stalest` of the last step."""
        return self.program.optimizer.stalest(self._staleness)

    def weights(self) -> Tensors:
        """Views of every parameter and buffer, as [N, ...]."""
        return {**self.program.layout.views(self.state.params), **self.buffers}

    def evaluate(self) -> list[float]:
        """Each run's cross-entropy on the validation windows, which no seed affects."""
        train, runs = self.configs[0].train, len(self.configs)
        count = -(-train.eval_tokens // train.seq_len)
        windows = validation_windows(self.corpus.val, count, train.seq_len)
        hyper, losses = self._hyper(1), []
        # The training program serves, to spare a compilation. So the last batch is padded.
        with self.program.evaluating():
            for start in range(0, len(windows), train.micro_batch):
                batch = windows.take(range(start, start + train.micro_batch), axis=0, mode="wrap")
                windows_NBT = self._upload(np.stack([batch] * runs))
                losses.append(self._losses(windows_NBT, hyper)[1].clone())
        return torch.cat(losses, 1)[:, : len(windows)].double().mean(1).tolist()

    def probe(self, run: int, with_optimizer: bool = True) -> dict[str, Any]:
        """One run's part of `probe_all`."""
        return self.probe_all(() if with_optimizer else (run,))[run]

    def probe_all(self, frozen: Container[int] = ()) -> list[dict[str, Any]]:
        """Each run's signals, in fp32 on a fixed batch. `frozen` runs get none of the optimiser."""
        config, optimizer = self.configs[0], self.program.optimizer
        windows = validation_windows(self.corpus.val, config.probe.sequences, config.train.seq_len)
        signals = self.program.probe(self.weights(), self._upload(windows)[:, :-1])
        of_step = optimizer.layer_signals(self.state, *self._last_step) if self._last_step else {}
        records = download({**signals, **of_step})
        for run, record in enumerate(records):
            if "dead_heads" in record:
                record["dead_heads"] = int(record["dead_heads"])
            for name in of_step:
                if run in frozen:
                    del record[name]
                elif name in MATRIX_SIGNALS:
                    record[name] = dict(zip(optimizer.matrices, record[name], strict=True))
        return records

    def _saved(self) -> Tensors:
        state = {name: getattr(self.state, name) for name in SAVED_STATE}
        return state | self.buffers | self.guards.state

    def export(self, run: int) -> Arrays:
        return {name: tensor[run].cpu().numpy() for name, tensor in self._saved().items()}

    def restore(self, step: int, runs: Sequence[Arrays]) -> None:
        self.step, self._prefetched = step, None
        for name, tensor in self._saved().items():
            for run, arrays in enumerate(runs):
                # A run without a guard may have been saved in a stack without one.
                if name in arrays or name not in self.guards.state:
                    tensor[run] = torch.as_tensor(arrays[name])

    def snapshot(self) -> Snapshot:
        """A copy that stays on the device."""
        return self.step, [tensor.clone() for tensor in (self.state.alive, *self._saved().values())]

    def go_back(self, snapshot: Snapshot) -> None:
        self.step, saved = snapshot
        self._last_step = self._prefetched = None
        for tensor, copy in zip((self.state.alive, *self._saved().values()), saved, strict=True):
            tensor.copy_(copy)

    def keep(self, runs: list[int]) -> None:
        """Drops all other runs."""
        self.configs = [self.configs[run] for run in runs]
        self._load_program()
        self.state = State(*(tensor[runs] for tensor in self.state))
        self.buffers = {name: buffer[runs] for name, buffer in self.buffers.items()}
        history, self.guards = self.guards.state, Guards(self.configs, self.program.optimizer)
        self.guards.state = {name: history[name][runs] for name in self.guards.state}
        self._last_step = self._prefetched = None
        self._adopt_params()
