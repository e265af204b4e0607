"""Puts a stack together: the core, and around it whatever its configs ask for."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from repro.config.identity import program_key
from repro.config.schema import Config
from repro.custom.build import make_model
from repro.custom.optimizer import UserOptimizer
from repro.custom.run_optimizer import rule_class
from repro.data.corpus import Corpus
from repro.gpu.stack import GpuStack
from repro.model.interface import Model
from repro.training.formats import LossScaled, Rounded
from repro.training.guards import Guarded, StableAdamW, is_guarded
from repro.training.optimizer import AdamW, Optimizer
from repro.training.precision import PRECISIONS
from repro.training.signals import Record
from repro.training.step import Stack


def make_stack(
    configs: Sequence[Config], corpus: Corpus, width: int = 1, execution: Record | None = None
) -> Stack:
    """Copies of the first run fill the stack up to `width`.

    `execution` is kept up to date with how the stack trains, for the runs' provenance.
    """
    config, configs = configs[0], [*configs, *[configs[0]] * (width - len(configs))]
    execution = {} if execution is None else execution
    execution |= {"attention": "written_out", "cuda_graph": False}
    execution.setdefault("fallbacks", [])
    if config.run.compile:
        _keep_only_code_of(program_key(config, corpus.fingerprint), len(configs))
    parts = (
        partial(make_model, config, corpus.vocab_size),
        partial(_make_optimizer, vocab_size=corpus.vocab_size),
    )
    if config.run.device == "cuda" or config.run.attention == "fused":
        return GpuStack(configs, corpus, *parts, execution=execution)
    return Stack(configs, corpus, *parts)


def _make_optimizer(
    configs: Sequence[Config], model: Model, params: Tensor, vocab_size: int
) -> Optimizer:
    optimizer: Optimizer
    if rule := rule_class(configs[0].optim):
        kind = StableAdamW if any(config.optim.update_clip for config in configs) else AdamW
        optimizer = kind(configs, model, params, rule(configs[0].optim))
    else:
        optimizer = UserOptimizer(configs, model, params, vocab_size)
    precision = PRECISIONS[configs[0].train.precision]
    if precision.scales_loss:
        return LossScaled(Guarded(optimizer, configs))
    if any(map(is_guarded, configs)):
        optimizer = Guarded(optimizer, configs)
    return Rounded(optimizer, params, precision.dtype) if precision.rounds_weights else optimizer


@lru_cache(maxsize=1)
def _keep_only_code_of(key: str, width: int) -> None:
    """Forgets the code compiled for other stacks, since dynamo turns eager after 8 versions."""
    torch.compiler.reset()


def width_for(config: Config, runs: int, width: int) -> int:
    """Returns how wide a stack of `width` should be once only `runs` of it are left.

    On the CPU a run's rounding must not depend on which neighbours have ended. Eager stacks round
    alike at every width above one; compiled code makes no such promise.
    """
    if config.run.device == "cpu":
        return width if config.run.compile else max(runs, min(width, 2))
    # A narrower stack compiles afresh, which pays only once half the runs have ended.
    return width if config.run.compile and 2 * runs > width else runs
