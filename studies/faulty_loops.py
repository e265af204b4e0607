"""Trains a tiny `transformers` model with a known fault, in a plain loop or in a Trainer."""

import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import repro
from repro.data.batches import training_batch, validation_windows
from repro.data.corpus import Corpus
from repro.hashing import digest
from repro.store.run_folder import RunFolder, find_runs

STEPS, WARMUP, BATCH, LENGTH, PROBE_EVERY = 250, 15, 16, 32, 20
FAULT_STEP, BAD_STEPS = 150, 20


@dataclass(frozen=True)
class Setup:
    """One run. Its defaults are healthy."""

    host: str
    design: str
    seed: int
    lr: float = 3e-3
    qk_norm: bool = True
    branch_lr_factor: float = 1.0
    """For the matrices that write to the residual stream."""
    beta2: float = 0.95
    eps: float = 1e-8
    dtype: str = "float32"
    logit_push: float = 0.0
    later_lr_factor: float = 1.0
    loses_state: bool = False
    bad_text: str = ""


def bad_tokens(kind: str, tokens: np.ndarray) -> np.ndarray:
    """Returns other tokens of the same shape: another alphabet, numbers or random bytes."""
    draw = np.random.default_rng(int(tokens.sum()))
    return {
        "alphabet": 255 - tokens,
        "numbers": draw.choice(list(b"0123456789,"), tokens.shape),
        "random": draw.integers(256, size=tokens.shape),
    }[kind]


def train(setup: Setup, corpus: Corpus, root: Path) -> RunFolder:
    out_dir = root / digest(asdict(setup))
    if not (out_dir.exists() and all(run.result().is_finished for run in find_runs(out_dir))):
        with warnings.catch_warnings(action="ignore"):
            host = _in_a_loop if setup.host == "loop" else _in_a_trainer
            host(_Parts(setup, corpus), out_dir)
    return find_runs(out_dir)[0]


class _Parts:
    """The model, the optimiser and the batches, with the fault built in."""

    def __init__(self, setup: Setup, corpus: Corpus) -> None:
        self.setup = setup
        torch.manual_seed(setup.seed)
        config = transformers.AutoConfig.for_model(
            setup.design, vocab_size=256, hidden_size=32, intermediate_size=96, num_hidden_layers=2,
            num_attention_heads=2, num_key_value_heads=2, qk_layernorm=setup.qk_norm,
            use_cache=False, bos_token_id=None, eos_token_id=None,
        )  # fmt: skip
        self.model: Any = transformers.AutoModelForCausalLM.from_config(config)
        self.model.to(getattr(torch, setup.dtype)).train()
        if setup.logit_push:
            self.model.lm_head.register_forward_hook(self._push)

        groups: dict[float, list[Tensor]] = {}
        for name, weight in self.model.named_parameters():
            writes = any(part in name for part in (".v_proj", ".o_proj", ".dense.", ".mlp."))
            groups.setdefault(setup.lr * (setup.branch_lr_factor if writes else 1), []).append(
                weight
            )
        self.optimizer = torch.optim.AdamW(
            [{"params": weights, "lr": lr} for lr, weights in groups.items()],
            setup.lr, (0.9, setup.beta2), setup.eps, weight_decay=0,
        )  # fmt: skip
        self.optimizer.register_step_pre_hook(self._lose_state)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._level)

        self.batches = [
            training_batch(corpus.train, setup.seed, step, BATCH, LENGTH - 1)
            for step in range(1, STEPS + 1)
        ]
        for at in range(FAULT_STEP, FAULT_STEP + BAD_STEPS) if setup.bad_text else ():
            self.batches[at] = bad_tokens(setup.bad_text, self.batches[at])
        self.held_out = validation_windows(corpus.val, 256, LENGTH - 1)
        self.options: dict[str, Any] = {
            "norm": "mine",
            "seed": setup.seed,
            "bigram_loss": corpus.bigram_loss,
        }

    def _level(self, done: int) -> float:
        later = self.setup.later_lr_factor if done >= FAULT_STEP else 1
        return min(1, (done + 1) / WARMUP) * later

    def _lose_state(self, *_: Any) -> None:
        if self.setup.loses_state and self.schedule.last_epoch == FAULT_STEP:
            for state in self.optimizer.state.values():
                state["exp_avg_sq"].zero_()

    def _push(self, module: Any, inputs: Any, logits: Tensor) -> None:
        """Adds the gradient of `logit_push` x log Z, and leaves the logged loss alone."""
        if logits.requires_grad:
            push = self.setup.logit_push * logits.detach().softmax(-1) / logits[..., 0].numel()
            logits.register_hook(lambda grad: grad + push)

    def loss(self, batch: np.ndarray) -> Tensor:
        tokens = torch.from_numpy(batch)
        return F.cross_entropy(self.model(tokens).logits[:, :-1].float().mT, tokens[:, 1:])


def _in_a_loop(parts: _Parts, out_dir: Path) -> None:
    model, optimizer = parts.model, parts.optimizer
    with repro.Recorder(
        out_dir, lr=parts.setup.lr, init_loss=parts.loss(parts.held_out), model=model,
        loss_fn=parts.loss, overwrite=True, **parts.options,
    ) as run:  # fmt: skip
        for step, batch in enumerate(parts.batches, start=1):
            optimizer.zero_grad()
            (loss := parts.loss(batch)).backward()
            optimizer.step()
            run.step(step, loss, optimizer, batch=batch)
            parts.schedule.step()
            if step == 1 or step % PROBE_EVERY == 0:
                with torch.no_grad(), repro.watch(model) as seen:
                    logits = model(torch.from_numpy(parts.held_out[:4])).logits
                run.probe(step, seen, logits, optimizer)
        run.finish(parts.loss(parts.held_out))


def _in_a_trainer(parts: _Parts, out_dir: Path) -> None:
    def examples(windows: np.ndarray) -> Any:
        return [{"input_ids": row, "labels": row} for row in torch.from_numpy(windows)]

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch, max_steps=STEPS, per_device_train_batch_size=BATCH, use_cpu=True,
            per_device_eval_batch_size=256, eval_strategy="steps", eval_steps=STEPS,
            eval_on_start=True, save_strategy="no", logging_strategy="no", disable_tqdm=True,
            learning_rate=parts.setup.lr, train_sampling_strategy="sequential", report_to=[],
        )  # fmt: skip
        trainer = transformers.Trainer(
            parts.model, arguments, train_dataset=examples(np.concatenate(parts.batches)),
            eval_dataset=examples(parts.held_out), optimizers=(parts.optimizer, parts.schedule),
            callbacks=[repro.TrainerCallback(out_dir, overwrite=True, **parts.options)],
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
