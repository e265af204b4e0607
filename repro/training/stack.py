"""The state of N runs that train together. A single run is a stack of one."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from repro.config.identity import digest, program_key
from repro.config.schema import Config
from repro.data.batches import training_batch, validation_windows
from repro.data.corpus import Corpus
from repro.training.cuda_graph import GraphFault, can_capture, checked_replay
from repro.training.guards import Guards
from repro.training.optimizer import MATRIX_SIGNALS, State
from repro.training.program import Program, Tensors
from repro.training.schedule import Hyper, hyper_row

log = logging.getLogger(__name__)

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Snapshot = tuple[int, list[Tensor]]
SAVED_STATE = ("params", "first_moment", "second_moment")


class StepOutputs(NamedTuple):
    """A replay overwrites these. All but `signals` are for a probe of the optimiser."""

    signals: Tensor
    grads: Tensor
    hyper: Hyper
    lr_factors: Tensor | None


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
        self.guards = Guards(configs, self.program.optimizer)
        self._prepare_steps()

    def _load_program(self) -> None:
        self.program = _program(self.configs[0], self.corpus, len(self.configs))
        self.execution["attention"] = "fused" if self.program.is_fused else "written_out"
        if self.program.kernel_fault:
            self._note_kernel_fault(self.program.kernel_fault)

    def _note(self, fallback: str) -> None:
        if fallback not in self.execution["fallbacks"]:
            self.execution["fallbacks"].append(fallback)
            log.warning(fallback)

    def _note_kernel_fault(self, fault: str) -> None:
        self._note(f"The fused kernel {fault}, so the stack used eager attention.")

    def use_eager_attention(self, fault: str) -> None:
        """Switches this stack to eager attention for the rest of its training."""
        self._note_kernel_fault(fault)
        first = self.configs[0]
        run = replace(first.run, attention="written_out")
        probe = replace(first.probe, each_step=self.program.each_step)
        self.configs = [replace(config, run=run, probe=probe) for config in self.configs]
        self._load_program()
        self._prepare_steps()

    def _prepare_steps(self) -> None:
        """Allocates a step's inputs. They stay in place, where a CUDA graph expects them."""
        train, runs, device = self.configs[0].train, len(self.configs), self.program.device
        shape = train.accumulation, runs, train.micro_batch, train.seq_len + 1
        self._micro_batches = torch.zeros(shape, dtype=torch.long, device=device)
        self._hyper_columns = torch.zeros(len(Hyper._fields), runs, 1, device=device)
        self._step_number = torch.zeros((), dtype=torch.long, device=device)
        self._lr_factors = self._group_lr_factors()
        self._last_step: StepOutputs | None = None
        self._replay: Callable[[], StepOutputs] | None = None
        self._may_capture = can_capture(self.configs[0])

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

    def _pinned(self, array: np.ndarray) -> Tensor:
        """From pinned memory, a copy to the GPU does not make this process wait."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.program.device.type == "cuda" else tensor

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._pinned(array).to(self.program.device, non_blocking=True)

    def _hyper_array(self, step: int) -> np.ndarray:
        return np.array([hyper_row(c, step) for c in self.configs], np.float32).T[..., None].copy()

    def _begin_step(self, step: int) -> None:
        """Loads all that differs from one step to the next."""
        self.step, train = step, self.configs[0].train
        places = [(config.seed, step + config.train.skip_batches) for config in self.configs]
        batches = {
            place: training_batch(self.corpus.train, *place, train.batch_size, train.seq_len)
            for place in set(places)
        }
        split = train.accumulation, train.micro_batch, -1
        windows = np.stack([batches[place].reshape(split) for place in places], axis=1)
        self._micro_batches.copy_(self._pinned(windows), non_blocking=True)
        self._hyper_columns.copy_(self._pinned(self._hyper_array(step)), non_blocking=True)
        self._step_number.fill_(step)
        if self.program.anatomy.cannot_stack:
            # It may draw random numbers, and a resumed run must draw the same.
            torch.manual_seed(int(digest([self.configs[0].seed, step]), 16))

    def train_step(self) -> Tensor:
        """One update, without waiting for the device. Returns a row of signals for each run.

        A row has STEP_SIGNALS, GUARD_SIGNALS and, with `each_step`, a flat [L, H, 3] of heads.
        """
        self._last_step = None
        if self._may_capture:
            self._capture()
        self._begin_step(self.step + 1)
        self._last_step = (self._replay or self._compute_step)()
        self.execution["cuda_graph"] = self._replay is not None
        return self._last_step.signals.clone()

    def _compute_step(self) -> StepOutputs:
        """Forward, backward, guards, update and signals: all that a CUDA graph holds.

        So it must run the same operations at every step, change state only in place, and read
        nothing back from the device.
        """
        hyper, params = Hyper(*self._hyper_columns.unbind()), self._trainable_params()
        grads, losses, attention = None, [], []
        for windows in self._micro_batches:
            objective, loss_NB, seen = self.program.losses(params, self.buffers, windows, hyper)
            (part,) = torch.autograd.grad(objective, params)
            grads = part if grads is None else grads.add_(part)
            losses.append(loss_NB.mean(1, keepdim=True))
            attention.append(seen)
        assert grads is not None
        if len(losses) > 1:
            grads /= len(losses)

        with torch.no_grad():
            loss, seen = torch.stack(losses).mean(0), _over_micro_batches(attention)
            hyper, of_guards = self.guards.steer(self._step_number, grads, loss, hyper)
            factors = self._lr_factors
            if self.guards.any_update_clip:
                clipped = self.guards.update_factors(self.state, grads, hyper)
                factors = clipped if factors is None else clipped * factors
            signals = [self.program.optimizer.step(self.state, grads, loss, hyper, factors)]
            if self.program.adjusts:
                max_logit = seen.get("max_logit", loss[:, :0])
                self.program.adjust(self.weights(), max_logit, self.state.alive)
            signals += [of_guards, seen["heads"].flatten(1)] if "heads" in seen else [of_guards]
            return StepOutputs(torch.cat(signals, 1), grads, hyper, factors)

    def _trainable_params(self) -> Tensor:
        """A new leaf over the optimiser's memory. An old one would be tied to its first stream."""
        return self.state.params.detach().requires_grad_()

    def _capture(self) -> None:
        self._may_capture, done = False, self.step
        if done + 2 > self.configs[0].train.steps:  # the check takes two steps' inputs
            return
        try:
            self._replay = checked_replay(
                self._compute_step, self._changing(), lambda ahead: self._begin_step(done + ahead)
            )
        except GraphFault as fault:
            self._note(f"The CUDA graph {fault}, so the stack trained without it.")
        finally:
            self.step = done

    def _making_room(self, work: Callable[[], T]) -> T:
        """A graph keeps a step's memory to itself, so it goes if other work does not fit."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if self._replay is None:
                raise
        self._replay = None
        if self.step < self.configs[0].train.steps:
            self._note("The CUDA graph left too little memory, so the stack went on without it.")
        return work()

    def weights(self) -> Tensors:
        """Views of every parameter and buffer, as [N, ...]."""
        return {**self.program.layout.views(self.state.params), **self.buffers}

    def evaluate(self) -> list[float]:
        """Each run's cross-entropy on the validation windows, which no seed affects."""
        return self._making_room(self._evaluate)

    def _evaluate(self) -> list[float]:
        train, runs = self.configs[0].train, len(self.configs)
        count = -(-train.eval_tokens // train.seq_len)
        windows = validation_windows(self.corpus.val, count, train.seq_len)
        hyper = Hyper(*self._upload(self._hyper_array(1)).unbind())
        params, losses = self._trainable_params(), []
        # The training program serves, to spare a compilation. So the last batch is padded.
        with self.program.evaluating():
            for start in range(0, len(windows), train.micro_batch):
                batch = windows.take(range(start, start + train.micro_batch), axis=0, mode="wrap")
                windows_NBT = self._upload(np.stack([batch] * runs))
                losses.append(self.program.losses(params, self.buffers, windows_NBT, hyper)[1])
        return torch.cat(losses, 1)[:, : len(windows)].double().mean(1).tolist()

    def probe_all(self, frozen: Container[int] = ()) -> list[dict[str, Any]]:
        """Each run's signals, in fp32 on a fixed batch. `frozen` runs get none of the optimiser."""
        return self._making_room(lambda: self._probe_all(frozen))

    def _probe_all(self, frozen: Container[int]) -> list[dict[str, Any]]:
        config, optimizer, last = self.configs[0], self.program.optimizer, self._last_step
        windows = validation_windows(self.corpus.val, config.probe.sequences, config.train.seq_len)
        signals = self.program.probe(self.weights(), self._upload(windows)[:, :-1])
        of_step = optimizer.layer_signals(self.state, *last[1:]) if last else {}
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

    def _changing(self) -> list[Tensor]:
        """Every tensor that a step changes, as [N, ...]."""
        return [self.state.alive, *self._saved().values()]

    def export(self, run: int) -> Arrays:
        return {name: tensor[run].cpu().numpy() for name, tensor in self._saved().items()}

    def restore(self, step: int, runs: Sequence[Arrays]) -> None:
        self.step = step
        for name, tensor in self._saved().items():
            for run, arrays in enumerate(runs):
                # A run without a guard may have been saved in a stack without one.
                if name in arrays or name not in self.guards.state:
                    tensor[run] = torch.as_tensor(arrays[name])

    def snapshot(self) -> Snapshot:
        """A copy that stays on the device."""
        return self.step, [tensor.clone() for tensor in self._changing()]

    def go_back(self, snapshot: Snapshot) -> None:
        self.step, saved = snapshot
        self._last_step = None
        for tensor, copy in zip(self._changing(), saved, strict=True):
            tensor.copy_(copy)

    def keep(self, runs: list[int]) -> None:
        """Drops all other runs."""
        self.configs = [self.configs[run] for run in runs]
        self._replay = self._last_step = None  # frees the graph's memory for the copies below
        self._load_program()
        self.state = State(*(tensor[runs] for tensor in self.state))
        self.buffers = {name: buffer[runs] for name, buffer in self.buffers.items()}
        history, self.guards = self.guards.state, Guards(self.configs, self.program.optimizer)
        self.guards.state = {name: history[name][runs] for name in self.guards.state}
        self._prepare_steps()


def _over_micro_batches(attention: list[Tensors]) -> Tensors:
    """What the whole batch would have shown: the largest logits, and the mean of the rest."""
    if len(attention) == 1:
        return attention[0]
    whole = {}
    for name in attention[0]:
        each = torch.stack([seen[name] for seen in attention])
        whole[name] = each.amax(0)
        if name == "heads":
            whole[name][..., 1:] = each[..., 1:].mean(0)
    return whole
