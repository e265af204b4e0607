"""Fits a config to the machine, the model and the corpus, or refuses it with the fix."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from repro.config.schema import Config
from repro.custom.causality import check_causal
from repro.custom.optimizer_check import check_optimizer, check_schedule
from repro.custom.summary import summarise
from repro.data.batches import window_count
from repro.data.corpus import Corpus
from repro.errors import UserError
from repro.sweep.costs import run_bytes
from repro.sweep.machine import Machine
from repro.training.precision import PRECISIONS

log = logging.getLogger(__name__)


def resolve(config: Config, machine: Machine) -> Config:
    """Replaces each `auto` by what this machine offers."""
    run, train = config.run, config.train
    if run.device == "auto":
        run = replace(run, device="cuda" if machine.gpus or machine.gpu_problems else "cpu")
    if run.device == "cuda":
        check_gpus(machine)
    if run.compile and (lacking := machine.lacks_to_compile(run.device)):
        _warn_once(f"There is no {lacking}, so training runs eagerly, which is slower.")
        run = replace(run, compile=False)
    if train.precision == "auto":
        fast = machine.gpu_has_bf16 if run.device == "cuda" else machine.cpu_has_bf16
        train = replace(train, precision="bf16" if fast else "fp32")
    if PRECISIONS[train.precision].needs_bf16 and run.device == "cuda" and not machine.gpu_has_bf16:
        raise UserError(
            f"train.precision={train.precision}, but a GPU here has no bf16. Add "
            "train.precision=fp32, or hide that GPU with CUDA_VISIBLE_DEVICES."
        )
    return replace(config, run=run, train=train)


def check_gpus(machine: Machine) -> None:
    """Refuses a machine with no GPU that works, and warns of any other that does not."""
    if not machine.gpus:
        reasons = machine.gpu_problems or (
            "PyTorch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that this is not "
            "PyTorch's build for CPUs.",
        )
        raise UserError(" ".join([*reasons, "To train on the CPU, add run.device=cpu."]))
    for problem in machine.gpu_problems:
        _warn_once(f"One GPU sits out. {problem}")


def check_model(config: Config, vocab_size: int, machine: Machine) -> None:
    """Builds the model, the schedule and the optimiser, so that mistakes show before training."""
    check_schedule(config)
    check_settings(config, vocab_size)
    _check_memory(config, vocab_size, machine)
    check_causal(config, vocab_size)
    if about := check_optimizer(config, vocab_size):
        _say_once(
            f"{config.optim.name} applies its own weight decay, and optim.weight_decay is not used."
            if about.decays_itself
            else f"repro applies optim.weight_decay, and {config.optim.name} no decay of its own."
        )
    behaviour = summarise(config, vocab_size).behaviour
    name = config.arch.factory or config.arch.block
    for caution in behaviour.cautions:
        _warn_once(f"{name}: {caution}")
    if behaviour.cannot_stack:
        _warn_once(
            f"{name} does not run under vmap, so its runs train one at a time "
            f"({behaviour.cannot_stack})."
        )


def check_settings(config: Config, vocab_size: int) -> None:
    """Refuses a setting that acts on weights that the model does not have."""
    parts, optim, loss = summarise(config, vocab_size).parts, config.optim, config.loss
    on_own_head = {
        "optim.head_lr_factor": optim.head_lr_factor != 1,
        "optim.mup_base_width": optim.mup_base_width,
    }
    on_head = {**on_own_head, "loss.center": loss.center, "loss.mu_loss": loss.mu_loss}
    for key in (key for key, is_set in on_head.items() if is_set):
        if parts.head is None:
            raise UserError(f"{key} needs the head, but the model ends in no nn.Linear. Unset it.")
        if key in on_own_head and parts.head in parts.embeddings:
            raise UserError(
                f"{key} gives the head an LR of its own, but it is tied to the embedding. Unset "
                "it, or untie them (model.tie_embeddings=false)."
            )
    if loss.router_z and not summarise(config, vocab_size).behaviour.routers_train:
        raise UserError(
            "loss.router_z needs router_logits with gradients, but the model gives none. Return "
            "them beside its output, or unset it."
        )
    for group, names in parts.lr_groups.items():
        if optim.lr_factor(group) != 1 and not names:
            raise UserError(
                f"optim.{group}_lr_factor finds no such weights in the model. Unset it."
            )


def check_decays(runs: Sequence[tuple[Config, int]]) -> None:
    """Refuses to sweep our decay over an optimiser that ignores it, which would mislabel curves."""
    if len({config.optim.weight_decay for config, _ in runs}) > 1:
        for config, vocab_size in runs:
            if (about := check_optimizer(config, vocab_size)) and about.decays_itself:
                raise UserError(
                    f"optim.weight_decay is swept, but optim.name={config.optim.name} applies its "
                    "own decay instead. Sweep that, under optim.arguments."
                )


def _check_memory(config: Config, vocab_size: int, machine: Machine) -> None:
    on_gpu = config.run.device == "cuda"
    available = machine.gpu_memory if on_gpu else machine.memory
    # A run trains without its graph if need be.
    needed = run_bytes(replace(config, run=replace(config.run, cuda_graph=False)), vocab_size)
    if needed > available and not machine.is_remote:
        gb = f"{available / 2**30:,.1f} GB"
        has = f"the GPU has {gb} free" if on_gpu else f"the machine has {gb}"
        others = " nvidia-smi shows what else is using it, and run.device=cpu does without it."
        raise UserError(
            f"One run needs about {needed / 2**30:,.1f} GB of memory, but {has}. Split the batch "
            "with train.accumulation, or lower train.batch_size, train.seq_len or the model's "
            f"size.{others * on_gpu}"
        )


def check_corpus(config: Config, corpus: Corpus) -> None:
    """Refuses a corpus that is too small, and warns if runs will repeat it."""
    train, name = config.train, config.data.path or "The corpus"
    if window_count(corpus.train_tokens, train.seq_len) < train.batch_size:
        raise UserError(
            f"{name} is too small: {corpus.train_tokens:,} training tokens do not fill one batch "
            f"of {train.batch_size} x {train.seq_len}. Add text, or lower train.batch_size or "
            "train.seq_len."
        )
    if window_count(corpus.val_tokens, train.seq_len) < 1:
        raise UserError(
            f"{name} is too small: {corpus.val_tokens:,} validation tokens do not fill one "
            f"sequence of {train.seq_len}. Add text, or raise data.val_fraction."
        )
    if train.tokens > corpus.train_tokens:
        _warn_once(
            f"Runs will repeat data: {train.tokens:,} tokens are "
            f"{train.tokens / corpus.train_tokens:.1f} passes over the corpus."
        )


@cache
def _say_once(message: str) -> None:
    log.info(message)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
