"""Applies `watch` and `Recorder` to a transformers Trainer."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from repro.analysis.alerts import NON_FINITE_IN_A_ROW
from repro.errors import UserError
from repro.integrations.recorder import Recorder
from repro.integrations.watch import Seen
from repro.tracer.watcher import Watcher

try:
    from transformers import TrainerCallback as Base
except ImportError as error:
    raise UserError('TrainerCallback needs an extra: pip install ".[trainer]"') from error

MIN_PROBES, MAX_STEPS_BETWEEN_PROBES = 20, 100
LOGIT_ROWS = 512
FINAL_LOSS_STEPS = 20


class TrainerCallback(Base):
    """Records the run in `out_dir`, and warns of trouble. It only reads the Trainer's own passes.

    `options` go to the Recorder, which takes its `lr` and `seed` from the Trainer.
    """

    def __init__(
        self, out_dir: str | Path, *, norm: str, probe_every: int | None = None, **options: Any
    ) -> None:
        if probe_every is not None and probe_every < 1:
            raise UserError(f"probe_every must be 1 or more, but is {probe_every}.")
        self.out_dir, self.probe_every = out_dir, probe_every
        self.options = {"norm": norm, **options}
        self.recorder: Recorder | None = None
        self._hooks, self._watching = ExitStack(), ExitStack()
        self._watcher: Watcher | None = None
        self._seen = Seen()
        self._logits: Tensor | None = None
        self._losses: list[Tensor] = []
        self._is_share_of_step = False
        self._forget()

    def _forget(self) -> None:
        self._watching.close()
        self._hooks.close()
        self._eval_losses: dict[int, float] = {}
        self._recent: deque[float] = deque(maxlen=FINAL_LOSS_STEPS)
        self._recorded_step = -1
        self._doubts: set[str] = set()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._forget()
        self.recorder = None

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if "eval_loss" in metrics:
            self._eval_losses[state.global_step] = metrics["eval_loss"]

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        # Not earlier, since `eval_on_start` comes after on_train_begin.
        self.recorder = self.recorder or self._open(args, state, model)
        self._losses.clear()
        every = self.probe_every or min(MAX_STEPS_BETWEEN_PROBES, state.max_steps // MIN_PROBES)
        step = state.global_step + 1
        # DataParallel runs the model in threads, which a watcher does not reach.
        if (step % max(1, every) == 0 or step in (1, state.max_steps)) and args.n_gpu <= 1:
            self._seen = Seen()
            self._watcher = Watcher(model, self._seen, pool=True, strict=False)
        self.on_substep_end()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._watching.close()
        if self._watcher is not None:
            self._watching.enter_context(self._watcher.watching())

    def on_optimizer_step(
        self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any
    ) -> None:
        self._watching.close()
        if self.recorder is None:
            return
        step = state.global_step + 1
        if self._losses:
            total = sum(loss.float().item() for loss in self._losses)
            ranks = args.world_size if getattr(args, "average_tokens_across_devices", 0) else 1
            loss = total * ranks if self._is_share_of_step else total / len(self._losses)
            self._record(step, loss, optimizer)
        watcher, logits, self._watcher, self._logits = self._watcher, self._logits, None, None
        if watcher is not None:
            for doubt in set(self._seen.doubts) - self._doubts:
                self._doubts.add(doubt)
                warnings.warn(doubt, stacklevel=1)
            self.recorder.probe(step, self._seen, logits, optimizer)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        """Takes the loss from the Trainer's log, if the model did not compute it."""
        if "loss" in logs and state.global_step > self._recorded_step:
            self._record(state.global_step, float(logs["loss"]), None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        final_loss = self._eval_losses.get(state.global_step)
        # Early stopping follows an evaluation. Any other early end may yet be resumed.
        is_over = state.global_step >= state.max_steps or final_loss is not None
        if self.recorder is not None:
            with self.recorder as recorder:
                if is_over and self._recent:
                    recorder.note(final_loss_is="training" if final_loss is None else "validation")
                    recorder.finish(self._training_loss() if final_loss is None else final_loss)
                elif is_over:
                    warnings.warn("repro saw no loss. Lower `logging_steps`.", stacklevel=1)
        self._forget()

    def _open(self, args: Any, state: Any, model: nn.Module) -> Recorder:
        options = {"lr": args.learning_rate, "seed": args.seed, "model": model}
        options |= {"init_loss": self._eval_losses.get(0), **self.options}
        if state.global_step:
            options |= {"overwrite": False, "reopen": True}
        recorder = Recorder(self.out_dir, **options)
        recorder.note(clip=args.max_grad_norm or None)
        before, after = map(torch.compiler.disable, (self._before_forward, self._after_forward))
        self._hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        self._hooks.enter_context(
            model.register_forward_hook(after, with_kwargs=True, always_call=True)
        )
        return recorder

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        # There, the mask is that of the encoder alone.
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if self._watcher is not None and not has_encoder:
            mask = kwargs.get("attention_mask")
            self._watcher.padding_mask = mask if isinstance(mask, Tensor) else None

    def _after_forward(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # Also after an exception, for which the Trainer has no event.
        self._watching.close()
        if not model.training:
            return
        if isinstance(output, tuple):
            output = dict(zip(("loss", "logits"), output, strict=False))
        if not isinstance(output, Mapping):
            return
        loss, logits = output.get("loss"), output.get("logits")
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach().clone())
            self._is_share_of_step = kwargs.get("num_items_in_batch") is not None
        if self._watcher is not None and isinstance(logits, Tensor) and logits.ndim == 3:
            self._logits = _sample(logits.detach(), self._watcher.padding_mask)

    def _record(self, step: int, loss: float, optimizer: Any) -> None:
        if self.recorder is not None:
            self._recorded_step = step
            self._recent.append(loss)
            self.recorder.step(step, loss, optimizer)

    def _training_loss(self) -> float:
        if not any(map(math.isfinite, [*self._recent][-NON_FINITE_IN_A_ROW:])):
            return math.nan
        return fmean(filter(math.isfinite, self._recent))


def _sample(logits_BTV: Tensor, mask_BT: Tensor | None) -> Tensor:
    """Copies the logits of some real tokens, so that the rest can be freed."""
    if mask_BT is None or mask_BT.shape != logits_BTV.shape[:2]:
        mask_BT = torch.ones(logits_BTV.shape[:2])
    real = mask_BT.to(logits_BTV.device).nonzero()
    return logits_BTV[real[:: len(real) // LOGIT_ROWS + 1].unbind(1)]
