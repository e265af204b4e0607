"""Applies `watch` and `Recorder` to a transformers Trainer."""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from repro.analysis.alerts import NON_FINITE_IN_A_ROW
from repro.analysis.series import losses
from repro.config.identity import folder_name
from repro.custom.extras import routers_of
from repro.errors import UserError
from repro.integrations.recorder import Recorder
from repro.integrations.settings import plain, run_settings
from repro.integrations.trainer_loss import LossScale, RollCall, counting_own_targets
from repro.integrations.trainer_settings import (
    EVAL_TOKENS,
    loss_words,
    matrix_weights,
    optimizer_settings,
    trainer_settings,
)
from repro.integrations.watch import Seen
from repro.store.command_files import recorder_out_dir
from repro.store.records import Record
from repro.store.run_folder import METRICS, RunFolder
from repro.store.upgrades.runs import bookmarked_run
from repro.tracer.modules import on_outputs
from repro.tracer.watcher import Watcher

try:
    from transformers import Trainer
    from transformers import TrainerCallback as Base
except ImportError as error:
    raise UserError('TrainerCallback needs an extra: pip install ".[trainer]"') from error

MIN_PROBES, MAX_STEPS_BETWEEN_PROBES = 20, 100
LOGIT_ROWS = 512
FINAL_LOSS_STEPS = 20
# The entry by which a checkpoint's trainer_state.json names the run that it belongs to.
BOOKMARK, BOOKMARK_FORMAT = "repro", 1


class TrainerCallback(Base):
    """Records the run in `out_dir`, and warns of trouble. It runs passes only at a jump.

    `options` go to the Recorder, and take precedence over what is read from the Trainer.
    """

    def __init__(
        self, out_dir: str | Path, *, norm: str, probe_every: int | None = None, **options: Any
    ) -> None:
        if probe_every is not None and probe_every < 1:
            raise UserError(f"probe_every must be 1 or more, but is {probe_every}.")
        self.out_dir, self.probe_every = recorder_out_dir(out_dir), probe_every
        self.options = {"norm": norm, **options}
        self.recorder: Recorder | None = None
        self._intercepting = ExitStack()
        self._forget()

    def _forget(self) -> None:
        self._intercepting.close()
        self._trainer: Any = None
        self._roll_call: RollCall | None = None
        self._scale: LossScale | None = None
        self._watcher: Watcher | None = None
        self._seen = Seen()
        self._logits: Tensor | None = None
        self._losses: list[Tensor] = []
        self._micro_batches: list[Any] = []
        self._eval_losses: dict[int, float] = {}
        self._recent: deque[float] = deque(maxlen=FINAL_LOSS_STEPS)
        self._doubts: set[str] = set()
        self._is_first_step, self._has_trainer_settings = True, True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.recorder is not None:
            self.recorder.close()
        self._forget()
        self.recorder, self._trainer, self._roll_call = None, _calling_trainer(), RollCall()

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if "eval_loss" in metrics:
            self._eval_losses[state.global_step] = metrics["eval_loss"]

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self._trainer is None:
            return
        self._losses, self._micro_batches = [], []
        if state.is_world_process_zero:
            every = self.probe_every or min(MAX_STEPS_BETWEEN_PROBES, state.max_steps // MIN_PROBES)
            step = state.global_step + 1
            is_due = self._is_first_step or step % max(1, every) == 0 or step == state.max_steps
            # DataParallel runs the model in threads, which a watcher does not reach.
            if is_due and args.n_gpu <= 1:
                self._seen = Seen()
                self._watcher = Watcher(model, self._seen, pool=True, strict=False)
        self.on_substep_end()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        """Steps in for the Trainer's next `training_step`, for that one call.

        No event carries its loss, and the log has only means over steps, with each NaN hidden.
        """
        self._intercepting.close()
        if (trainer := self._trainer) is not None:
            if "training_step" in vars(trainer):
                self._intercepting.callback(
                    setattr, trainer, "training_step", trainer.training_step
                )
            else:
                self._intercepting.callback(vars(trainer).pop, "training_step", None)
            trainer.training_step = partial(self._training_step, trainer.training_step)

    def _training_step(
        self, original: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._intercepting.close()
        self._micro_batches.append(_shallow_copy(inputs))
        try:
            with ExitStack() as stack:
                if self._watcher is not None:
                    stack.enter_context(self._probing(self._watcher, inputs))
                    # A subclass that sets this has said how its loss is scaled.
                    is_stated = getattr(self._trainer, "loss_is_scaled_for_ga", None)
                    if self._scale is None and not is_stated:
                        self._scale = stack.enter_context(LossScale(*args[:1], **kwargs))
                loss = original(model, inputs, *args, **kwargs)
        except BaseException as error:
            # The Trainer has no event for a crash.
            if self.recorder is not None:
                self.recorder.close(error)
            raise
        self._losses.append(loss.detach().float().mean())
        return loss

    @contextmanager
    def _probing(self, watcher: Watcher, inputs: Any) -> Iterator[None]:
        model = self._trainer.model
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        # There, the mask is that of the encoder alone.
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        watcher.padding_mask = mask if isinstance(mask, Tensor) and not has_encoder else None

        def keep_logits(module: nn.Module, output: Any) -> None:
            if module is model:
                if isinstance(output, tuple):
                    output = dict(zip(("loss", "logits"), output, strict=False))
                logits = output.get("logits") if isinstance(output, Mapping) else None
                if isinstance(logits, Tensor) and logits.ndim == 3:
                    self._logits = _sample(logits.detach(), watcher.padding_mask)
                    # Logits of another form must not end the user's training.
                    with suppress(UserError):
                        self._keep_routers(watcher, routers_of(output, logits[..., 0].numel()))

        with on_outputs(keep_logits), watcher.watching():
            yield

    def _loss_of(self, micro_batches: list[Any]) -> float:
        """Runs the model without its wrapper for several ranks, which do not take part."""
        trainer = self._trainer
        with trainer.compute_loss_context_manager(), counting_own_targets(trainer):
            prepared = (trainer._prepare_inputs(_shallow_copy(x)) for x in micro_batches)
            return fmean(float(trainer.compute_loss(trainer.model, x).mean()) for x in prepared)

    def _keep_routers(self, watcher: Watcher, router_logits: list[Tensor]) -> None:
        """Adds this micro-batch's real tokens to those of the step."""
        mask, kept = watcher.padding_mask, self._seen.routers
        for layer, (logits, chosen) in enumerate(watcher.choices.match(router_logits)):
            if mask is not None and mask.numel() == len(logits):
                is_real = mask.flatten().bool().to(logits.device)
                logits, chosen = logits[is_real], chosen[is_real]
            if layer == len(kept):
                kept.append((logits, chosen))
            else:
                kept[layer] = (
                    torch.cat([kept[layer][0], logits]),
                    torch.cat([kept[layer][1], chosen]),
                )

    def on_pre_optimizer_step(
        self, args: Any, state: Any, control: Any, model: Any, **_: Any
    ) -> None:
        """Opens the run, once the first backward pass has shown the loss's scale and the ranks."""
        if not self._is_first_step or self._roll_call is None:
            return
        self._is_first_step = False
        if not self._roll_call.is_complete():
            self._close()
            warnings.warn(
                "repro.TrainerCallback records nothing, since one rank's loss is only a part of "
                "the batch's. Give it to the Trainer on every rank.",
                stacklevel=1,
            )
        elif state.is_world_process_zero:
            self.recorder = self._open(args, state, model)

    def on_optimizer_step(
        self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any
    ) -> None:
        if not self._losses:
            return
        parts, self._losses = self._losses, []
        by_rank = self._trainer.accelerator.gather(torch.stack(parts).sum()[None])
        if self.recorder is None:
            return
        step = state.global_step + 1
        loss = by_rank.mean().item() / (self._scale.excess(len(parts)) if self._scale else 1)
        self._recent.append(loss)
        watcher, logits, self._watcher, self._logits = self._watcher, self._logits, None, None
        self.recorder.step(step, loss, optimizer, self._micro_batches)
        if watcher is not None:
            for doubt in set(self._seen.doubts) - self._doubts:
                self._doubts.add(doubt)
                warnings.warn(doubt, stacklevel=1)
            self.recorder.probe(step, self._seen, logits, optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        final_loss = self._eval_loss(state.global_step)
        # Early stopping follows an evaluation. Any other early end may yet be resumed.
        is_over = state.global_step >= state.max_steps or final_loss is not None
        if self.recorder is not None and is_over:
            self.recorder.note(final_loss_is="training" if final_loss is None else "validation")
            if self._has_trainer_settings:
                given = plain(self.options.get("settings") or {}).get(EVAL_TOKENS)
                self.recorder.relabel({EVAL_TOKENS: 0 if final_loss is None else given})
            self.recorder.finish(self._training_loss() if final_loss is None else final_loss)
        self._close()

    def _eval_loss(self, step: int) -> float | None:
        """The Trainer scales each batch of an evaluation as it does a step of one micro-batch."""
        loss = self._eval_losses.get(step)
        return loss / self._scale.excess(1) if loss and self._scale else loss

    def _close(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
        if self._roll_call is not None:
            self._roll_call.leave()
        self._forget()

    def _open(self, args: Any, state: Any, model: nn.Module) -> Recorder:
        options = {"lr": args.learning_rate, "seed": args.seed, "size": None, "settings": None}
        options |= {"model": model, "init_loss": self._eval_loss(0), "loss_fn": self._loss_of}
        options |= self.options
        plain_name = _folder_name(options)
        name = bookmarked_run(state.stateful_callbacks.get(BOOKMARK), plain_name)
        earlier = RunFolder(Path(self.out_dir, "runs", Path(name).name))
        header = earlier.header() if state.global_step else None
        self._has_trainer_settings = header is None or name != plain_name
        if self._has_trainer_settings:
            optim = optimizer_settings(self._trainer)
            if header and self._trainer.optimizer.state:
                # It came from the checkpoint, with whatever a schedule has done to it by now.
                optim = {key: header.settings[key] for key in optim if key in header.settings}
            own = plain(options["settings"] or {})
            options["lr"] = self.options.get("lr", optim["optim.lr"])
            options["size"] = options["size"] or matrix_weights(model)
            options["settings"] = trainer_settings(self._trainer) | optim | own
        is_same_run = header is not None and _folder_name(options) == name
        if is_same_run:
            options |= {"overwrite": False, "reopen": True}
        recorder = Recorder(self.out_dir, **options)
        if header is not None:
            past = losses(earlier.read(METRICS))
            self._recent.extend(loss for step, loss in past if step <= state.global_step)
            if not is_same_run:
                recorder.branch_from(earlier, state.global_step)
        recorder.note(clip=float(args.max_grad_norm or 0) or None, data=loss_words(self._trainer))
        bookmark = {"format": BOOKMARK_FORMAT, "run": recorder.folder.path.name}
        state.stateful_callbacks[BOOKMARK] = bookmark
        return recorder

    def _training_loss(self) -> float:
        if not any(map(math.isfinite, [*self._recent][-NON_FINITE_IN_A_ROW:])):
            return math.nan
        return fmean(filter(math.isfinite, self._recent))


def _calling_trainer() -> Any:
    """Finds the Trainer on the call stack, since it does not hand itself to its callbacks."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    raise UserError("TrainerCallback needs a transformers Trainer. Elsewhere, use repro.Recorder.")


def _shallow_copy(inputs: Any) -> Any:
    """A loss may take the labels out of its inputs."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _folder_name(options: Record) -> str:
    keys = ("norm", "lr", "seed", "size", "settings")
    return folder_name(run_settings(*(options[key] for key in keys)))


def _sample(logits_BTV: Tensor, mask_BT: Tensor | None) -> Tensor:
    """Copies the logits of some real tokens, so that the rest can be freed."""
    if mask_BT is None or mask_BT.shape != logits_BTV.shape[:2]:
        mask_BT = torch.ones(logits_BTV.shape[:2])
    real = mask_BT.to(logits_BTV.device).nonzero()
    return logits_BTV[real[:: len(real) // LOGIT_ROWS + 1].unbind(1)]
