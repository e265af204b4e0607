"""One training step of N runs at once. A single run is a stack of one.

Stack holds the runs' state, and `Stack._compute_step` is the step. Program holds what stacks of one
shape share: the model, its loss and its probes, compiled once.
"""

import gc
import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from repro.config.identity import digest, program_key
from repro.config.schema import Config
from repro.data.batches import training_batch, validation_windows
from repro.data.corpus import Corpus
from repro.errors import UserError, first_line
from repro.model.build import make_model
from repro.model.causality import sees_later_tokens
from repro.model.custom import UserModel
from repro.model.extras import AUX_LOSS, ROUTER_Z, join_signals, read_extras
from repro.model.fused_attention import KernelFault
from repro.model.interface import Stage, tensor_names
from repro.model.kernels import QueryStats, choose_kernel, eager, summarise_heads
from repro.model.loss import MAX_LOGITS_PER_RUN, logit_losses, token_losses
from repro.model.probing import probe_gpt, probe_user_model
from repro.numerics import soft_cap, upcast
from repro.training.cuda_graph import checked_replay
from repro.training.guards import Guards
from repro.training.kernel_check import find_fault
from repro.training.layout import Layout
from repro.training.optimizer import MATRIX_SIGNALS, Optimizer, State, clip, has_user_optimizer
from repro.training.schedule import Hyper, hyper_row
from repro.training.stack_optimizers import StackOptimizers
from repro.training.user_optimizer import RunOptimizer

log = logging.getLogger(__name__)

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
SAVED_STATE = ("params", "first_moment", "second_moment")

Tensors = dict[str, Tensor]

ATTENTION_SIGNALS = ("max_logit", "heads")

# A GPU's fastest matmuls need aligned rows, which T5's 32,100 tokens do not give.
GPU_HEAD_ROWS = 64
# Output logits and their gradient take 4 bytes each in compiled bf16, so 1/16 of the memory.
GPU_BYTES_PER_LOGIT = 64
NO_ROOM = "needed too much memory"


class StepOutputs(NamedTuple):
    """What a step leaves behind, until the next overwrites it.

    All but `signals` are for a probe.
    """

    signals: Tensor
    grads: Tensor
    hyper: Hyper
    lr_factors: Tensor | None


@lru_cache(maxsize=1)
def _program_slot(key: str, runs: int) -> list["Program"]:
    return []


def _program(config: Config, corpus: Corpus, runs: int) -> "Program":
    """Returns the program for this config.

    The last one is kept, since consecutive stacks often share it.
    """
    slot = _program_slot(program_key(config, corpus.fingerprint), runs)
    if not slot:
        slot.append(Program(config, corpus.vocab_size, runs, torch.device(config.run.device)))
    return slot[0]


def width_for(config: Config, runs: int, width: int) -> int:
    """Returns how wide a stack of `width` should be once only `runs` of it are left.

    On the CPU a run's rounding must not depend on which neighbours have ended. Eager stacks round
    alike at every width above one; compiled code makes no such promise.
    """
    if config.run.device == "cpu":
        return width if config.run.compile else max(runs, min(width, 2))
    # A narrower stack compiles afresh, which pays only once half the runs have ended.
    return width if config.run.compile and 2 * runs > width else runs


def download(signals: Tensors) -> list[dict[str, Any]]:
    """Copies [N, ...] tensors from the device in one transfer, as a record for each run."""
    flat = [value.float().reshape(len(value), -1) for value in signals.values()]
    parts = torch.cat(flat, 1).cpu().split([part.shape[1] for part in flat], 1)
    columns = [p.reshape(v.shape).tolist() for p, v in zip(parts, signals.values(), strict=True)]
    return [dict(zip(signals, row, strict=True)) for row in zip(*columns, strict=True)]


class Stack:
    """The weights, optimiser state and batches of the runs that train together."""

    def __init__(self, configs: Sequence[Config], corpus: Corpus, width: int = 1) -> None:
        """Copies of the first run fill the stack up to `width`."""
        configs = [*configs, *[configs[0]] * (width - len(configs))]
        self.configs, self.corpus = configs, corpus
        self.execution: dict[str, Any] = {"fallbacks": []}
        """How the stack is training, kept up to date for the runs' provenance."""
        self._load_program()
        self.step = 0
        self.extra_names: list[str] | None = None
        """What a user's model or Block adds to each step's signals. None until the first step."""
        device = self.program.device
        by_seed = {seed: self.program.initial_weights(seed) for seed in {c.seed for c in configs}}
        flats, buffers = zip(*(by_seed[config.seed] for config in configs), strict=True)
        params = torch.stack(flats).to(device)
        alive = torch.ones(len(configs), 1, dtype=torch.bool, device=device)
        self.user_optimizers = self._make_user_optimizers()
        moment = params[:, :0] if self.user_optimizers else params
        self.state = State(params, torch.zeros_like(moment), torch.zeros_like(moment), alive)
        self.buffers = {n: torch.stack([b[n] for b in buffers]).to(device) for n in buffers[0]}
        self.guards = Guards(configs, self.program.optimizer)
        self._prepare_steps()

    def _make_user_optimizers(self) -> StackOptimizers | None:
        if not has_user_optimizer(self.configs[0].optim):
            return None
        return StackOptimizers(self.configs, self.corpus.vocab_size, self.program.optimizer)

    @property
    def _run_optimizers(self) -> list[RunOptimizer]:
        return self.user_optimizers.runs if self.user_optimizers else []

    def _load_program(self) -> None:
        self.program = _program(self.configs[0], self.corpus, len(self.configs))
        self.execution["attention"] = "fused" if self.program.is_fused else "written_out"
        if fault := self.program.kernel_fault:
            self._note(f"The fused kernel {fault}, so the stack used eager attention.")

    def _note(self, fallback: str) -> None:
        if self.program.device.type == "cuda":
            torch.cuda.synchronize()  # raises if the GPU has failed, which no fallback mends
        if fallback not in self.execution["fallbacks"]:
            self.execution["fallbacks"].append(fallback)
            log.warning(fallback)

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
        self._may_capture = self.configs[0].tries_graph

    def _group_lr_factors(self) -> Tensor | None:
        """Returns each weight's `*_lr_factor` as [N, P], or None if all are 1."""
        factors = None
        for group, names in self.program.parts.lr_groups.items():
            column = [[config.optim.lr_factor(group)] for config in self.configs]
            if any(value != [1] for value in column):
                own = torch.tensor(column).to(self.program.device)
                others = 1.0 if factors is None else factors
                factors = torch.where(self.program.optimizer.mask(names), own, others)
        return factors

    def _pinned(self, array: np.ndarray) -> Tensor:
        """Pins an array for a GPU, so that copying it there does not make this process wait."""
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
        if self.program.parts.cannot_stack:
            # It may draw random numbers, and a resumed run must draw the same.
            torch.manual_seed(int(digest([self.configs[0].seed, step]), 16))

    def train_step(self) -> Tensor:
        """Takes one step, without waiting for the device. Returns a row of signals for each run.

        A row has STEP_SIGNALS, GUARD_SIGNALS, `extra_names` and, with `each_step`, a flat
        [L, H, 3] of heads.
        """
        is_compiled, self._last_step = self._last_step is not None, None
        # The first step is plain. It also shows any extras of a Block, which stay out of a graph.
        if self._may_capture and is_compiled and not self.extra_names:
            self._capture()
        self._begin_step(self.step + 1)
        self._last_step = (self._replay or self._compute_step)()
        self.execution["cuda_graph"] = self._replay is not None
        return self._making_room(self._last_step.signals.clone)

    def read(self, steps: list[Tensor]) -> np.ndarray:
        """Waits for what `train_step` returned, and gives it as [run, step, signal]."""
        signals = self._making_room(lambda: torch.stack(steps, dim=1).cpu().numpy())
        self._suspect_kernel(signals[..., :2])  # the loss and the gradient norm
        return signals

    def _suspect_kernel(self, values: np.ndarray | list[float]) -> None:
        """Keeps the fused kernel's NaN from becoming a verdict. Only eager attention's counts."""
        if self.program.is_fused and not np.isfinite(values).all():
            raise KernelFault(f"gave a loss or gradient that was not finite by step {self.step}")

    def _compute_step(self) -> StepOutputs:
        """Runs the forward and backward passes, the guards and the update: all that a CUDA graph
        holds.

        So it must run the same operations at every step, change state only in place, and read
        nothing back from the device.
        """
        hyper, params = Hyper(*self._hyper_columns.unbind()), self._trainable_params()
        grads, losses, attention = None, [], []
        for windows in self._micro_batches:
            objective, loss_NB, seen = self.program.losses(params, self.buffers, windows, hyper)
            part = self.program.model.gradient(objective, params, self.weights, windows[0, :, :-1])
            grads = part if grads is None else grads.add_(part)
            losses.append(loss_NB.mean(1, keepdim=True))
            self._note_extras(seen)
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
            if self.user_optimizers:
                signals = [self.user_optimizers.step(self.step, self.state, grads, loss, hyper)]
            else:
                signals = [self.program.optimizer.step(self.state, grads, loss, hyper, factors)]
            if self.program.adjusts:
                max_logit = seen.get("max_logit", loss[:, :0])
                self.program.adjust(self.weights(), max_logit, self.state.alive)
            signals += [of_guards, *(seen[name][:, None] for name in self.extra_names or ())]
            signals += [seen["heads"].flatten(1)] if "heads" in seen else []
            return StepOutputs(torch.cat(signals, 1), grads, hyper, factors)

    def _note_extras(self, seen: Tensors) -> None:
        names = sorted(seen.keys() - {*ATTENTION_SIGNALS})
        if self.extra_names not in (None, names):
            raise UserError(
                f"The model gave {names} at step {self.step}, but {self.extra_names} before. Give "
                "the same aux_loss, scalars and router_logits at every step."
            )
        self.extra_names = names

    def _trainable_params(self) -> Tensor:
        """Returns a new leaf over the optimiser's memory.

        An old one would be tied to its first stream.
        """
        return self.state.params.detach().requires_grad_()

    def _capture(self) -> None:
        self._may_capture, done = False, self.step
        if done + 2 > self.configs[0].train.steps:  # the check takes two steps' inputs
            return
        fault = "gave another result than the plain step"
        try:
            self._replay = checked_replay(
                self._compute_step, self._changing(), lambda ahead: self._begin_step(done + ahead)
            )
        except torch.OutOfMemoryError:
            fault = NO_ROOM
        except Exception as error:
            fault = f"raised {first_line(error)}"
        self.step = done
        if self._replay is None:
            self._drop_graph(fault)

    def _drop_graph(self, fault: str) -> None:
        gc.collect()  # an error's traceback holds tensors, in a cycle
        self._note(f"The CUDA graph {fault}, so the stack went on without it.")

    def _making_room(self, work: Callable[[], T]) -> T:
        """Does the work, and gives up the CUDA graph's memory if the work needs it."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if self._replay is None:
                raise
        self._replay = None
        if self.step < self.configs[0].train.steps:
            self._drop_graph(NO_ROOM)
        return work()

    def weights(self) -> Tensors:
        """Returns views of every parameter and buffer, as [N, ...]."""
        return {**self.program.layout.views(self.state.params), **self.buffers}

    def evaluate(self) -> list[float]:
        """Returns each run's cross-entropy on the validation windows, which no seed affects."""
        losses = self._making_room(self._evaluate)
        self._suspect_kernel(losses)
        return losses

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
        """Returns each run's signals, in fp32 on a fixed batch.

        `frozen` runs get none of the optimiser.
        """
        return self._making_room(lambda: self._probe_all(frozen))

    def _probe_all(self, frozen: Container[int]) -> list[dict[str, Any]]:
        config, optimizer, last = self.configs[0], self.program.optimizer, self._last_step
        windows = validation_windows(self.corpus.val, config.probe.sequences, config.train.seq_len)
        signals = self.program.probe(self.weights(), self._upload(windows)[:, :-1])
        if last and self.user_optimizers:
            of_step = self.user_optimizers.layer_signals(self.state, clip(*last[1:3])[0])
        else:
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

    def sees_later_tokens(self, run: int) -> bool:
        windows = validation_windows(self.corpus.val, 2, self.configs[0].train.seq_len)
        weights = {name: tensor[run] for name, tensor in self.weights().items()}
        inputs = weights, self._upload(windows)[:, :-1], self.corpus.vocab_size
        return self._making_room(lambda: sees_later_tokens(self.program.model, *inputs))

    def _saved(self) -> Tensors:
        state = {name: getattr(self.state, name) for name in SAVED_STATE}
        return state | self.buffers | self.guards.state

    def _changing(self) -> list[Tensor]:
        """Returns every tensor that a step changes, as [N, ...]."""
        return [self.state.alive, *self._saved().values()]

    def export(self, run: int) -> Arrays:
        tensors = {name: tensor[run] for name, tensor in self._saved().items()}
        if self.user_optimizers:
            tensors |= self.user_optimizers.runs[run].export()
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def restore(self, step: int, runs: Sequence[Arrays]) -> None:
        self.step = step
        for name, tensor in self._saved().items():
            for run, arrays in enumerate(runs):
                # A run without a guard may have been saved in a stack without one.
                if name in arrays or name not in self.guards.state:
                    tensor[run] = torch.as_tensor(arrays[name])
        self._restore_optimizers(runs)

    def _restore_optimizers(self, states: Sequence[Mapping[str, Any]]) -> None:
        for optimizer, state in zip(self._run_optimizers, states, strict=False):
            optimizer.restore(state)

    def keep(self, runs: list[int]) -> None:
        """Drops all other runs."""
        self.configs = [self.configs[run] for run in runs]
        self._replay = self._last_step = None  # frees the graph's memory for the copies below
        self._load_program()
        if self.user_optimizers:
            states = [self.user_optimizers.runs[run].export() for run in runs]
            self.user_optimizers = self._make_user_optimizers()
            self._restore_optimizers(states)
        self.state = State(*(tensor[runs] for tensor in self.state))
        self.buffers = {name: buffer[runs] for name, buffer in self.buffers.items()}
        history, self.guards = self.guards.state, Guards(self.configs, self.program.optimizer)
        self.guards.state = {name: history[name][runs] for name in self.guards.state}
        self._prepare_steps()


def _over_micro_batches(attention: list[Tensors]) -> Tensors:
    """Joins micro-batches' signals: the largest of the logits, and the mean of the rest."""
    if len(attention) == 1:
        return attention[0]
    whole = {}
    for name in attention[0]:
        each = torch.stack([seen[name] for seen in attention])
        whole[name] = each.amax(0) if name in ATTENTION_SIGNALS else each.mean(0)
        if name == "heads":
            whole[name][..., 1:] = each[..., 1:].mean(0)
    return whole


class Program:
    """The stateless computations that serve every stack with the same `program_key`."""

    def __init__(self, config: Config, vocab_size: int, runs: int, device: torch.device) -> None:
        self.config, self.vocab_size, self.runs, self.device = config, vocab_size, runs, device
        self.model = make_model(config, vocab_size)
        self.model.place(device)
        self.parts, self._stages = self.model.parts(), self.model.stages()
        self.layout = Layout(dict(self.model.named_parameters()))
        self.optimizer = Optimizer(config, self.model, self.layout, device)
        self.dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        self._dtypes = dict.fromkeys(self.parts.casts, self.dtype)
        self.adjusts = self.parts.adjusts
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
            self.kernel = eager
        self.each_step = config.probes_each_step

        self._run_block, self._run_ending = self._run_stage, self._ending
        if config.run.compile:
            # Earlier programs' code would count toward the limit at which dynamo turns eager.
            torch.compiler.reset()
            # Triton's fused multiply-add would round a huge logit unlike its row's maximum.
            options: dict[str, Any] = {"emulate_precision_casts": device.type == "cuda"}
            self._run_block = torch.compile(self._run_stage, dynamic=False, options=options)
            self._run_ending = torch.compile(self._ending, dynamic=False, options=options)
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
        return self.kernel is not eager

    def initial_weights(self, seed: int) -> tuple[Tensor, Tensors]:
        """Returns one run's flat parameters and its buffers, drawn on the CPU for every device."""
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
            output, max_logit, *extras = functional_call(stage, weights, (inputs, kernel))
            found = {"output": output} | ({} if max_logit is None else {"max_logit": max_logit})
            if seen:
                found["heads"] = torch.stack([summarise_heads(stats) for stats in seen])
            for given in extras:
                found |= read_extras(given, output).signals()
            return found

        return self._each_run(forward, weights, inputs)

    def losses(
        self, params_NP: Tensor, buffers: Tensors, windows_NBT: Tensor, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Returns the objective summed over runs, cross-entropy as [N, B], and what attention
        showed.

        That is `max_logit` as [N, L, H] if the variant needs it, and with `each_step`, `heads` as
        [N, L, H, 3]. With them come the signals of any extras, as [N].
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
        last, head = self._stages[-1], weights.get(self.parts.head or "")
        objective, losses, extras = self._run_ending(
            last, last.select(weights), head, x, windows_NBT[..., 1:], hyper
        )
        extras = extras | join_signals(by_stage[1:])
        if AUX_LOSS in extras:
            objective = objective + extras[AUX_LOSS].sum()
        if ROUTER_Z in extras:
            objective = objective + (hyper.router_z[:, 0] * extras[ROUTER_Z]).sum()
        attention = {name: value.detach() for name, value in extras.items()}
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
    ) -> tuple[Tensor, Tensor, Tensors]:
        extras = self._run_stage(stage, weights, inputs)
        outputs = extras.pop("output").flatten(1, 2)
        targets_NM, cap = targets_NBT.flatten(1), self.config.loss.output_cap
        if head_NVC is None or self.parts.returns_logits:
            cross_entropy, log_z = logit_losses(soft_cap(upcast(outputs), cap), targets_NM)
        else:
            cross_entropy, log_z = token_losses(
                outputs, head_NVC.to(self.dtype), targets_NM, cap, self._max_logits, self._head_rows
            )
        per_token = cross_entropy + (hyper.z_loss * log_z + hyper.logit_push) * log_z
        objective = per_token.mean(1).sum()
        if head_NVC is not None:
            objective = objective + (hyper.mu_loss * head_NVC.mean(1).square()).sum()
        return objective, cross_entropy.detach().view_as(targets_NBT).mean(2), extras

    def probe(self, weights: Tensors, tokens_BT: Tensor) -> Tensors:
        """Returns every run's signals on the same tokens, as [N, ...]."""
        model, cap = self.model, self.config.loss.output_cap
        with self.evaluating():
            # The watcher follows real tensors, so it takes one run at a time.
            if isinstance(model, UserModel):
                runs = [{n: w[run] for n, w in weights.items()} for run in range(self.runs)]
                each = [probe_user_model(model, own, tokens_BT, cap) for own in runs]
                return {name: torch.stack([one[name] for one in each]) for name in each[0]}
            probe = partial(probe_gpt, model, output_cap=cap)
            return self._each_run(probe, weights, tokens_BT.expand(self.runs, -1, -1))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns off dropout and running statistics for the length of the block."""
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
