"""Estimates of one run's arithmetic, memory and disk, from its model's counts."""

import math

from repro.config.schema import OPTIMIZERS, Config
from repro.custom.summary import summarise
from repro.model.loss import MAX_LOGITS_PER_RUN

FP32 = 4
# Weights, gradient, two moments and the optimiser's temporaries.
COPIES_OF_WEIGHTS = 7
# A probe's temporaries. A GPU has no swap to absorb such a peak.
COPIES_FOR_PROBE = 3
# The weights and both moments, before and after the step with which a CUDA graph is checked.
COPIES_FOR_GRAPH = 6
# The weights and gradient that a user's optimiser works on, and their last change.
COPIES_FOR_USER_OPTIMIZER = 3
# For each number that enters or leaves a matrix. The norms' inputs make it more than one.
ACTIVATIONS_PER_CHANNEL = 10 / 9
COPIES_OF_LOGITS = 3
PROCESS_BYTES = 600 * 2**20
# On a GPU, for a CUDA context and its libraries.
GPU_PROCESS_BYTES = 2**30


def parameter_count(config: Config, vocab_size: int) -> int:
    return summarise(config, vocab_size).parameters


def step_flops(config: Config, vocab_size: int) -> int:
    """Counts a step's forward and backward FLOPs, with attention over all T x T pairs."""
    train = config.train
    return summarise(config, vocab_size).flops_per_token * train.batch_size * train.seq_len


def activation_bytes(config: Config, vocab_size: int) -> int:
    model, train = summarise(config, vocab_size), config.train
    tokens = train.micro_batch * train.seq_len
    # Attention counts as eager on any device, since the fused kernel may fall back to it.
    logits = model.behaviour.heads * train.seq_len
    per_token = round(ACTIVATIONS_PER_CHANNEL * model.channels) + COPIES_OF_LOGITS * logits
    held = math.inf if config.arch.factory else MAX_LOGITS_PER_RUN
    return FP32 * (tokens * per_token + COPIES_OF_LOGITS * int(min(tokens * vocab_size, held)))


def run_bytes(config: Config, vocab_size: int) -> int:
    copies = COPIES_OF_WEIGHTS + COPIES_FOR_PROBE * (config.run.device == "cuda")
    copies += COPIES_FOR_GRAPH * config.tries_graph
    copies += COPIES_FOR_USER_OPTIMIZER * (config.optim.name not in OPTIMIZERS)
    weights = FP32 * copies * parameter_count(config, vocab_size)
    # A graph keeps a step's activations for good, so validation needs its own beside them.
    return weights + (1 + config.tries_graph) * activation_bytes(config, vocab_size)


def log_bytes(config: Config) -> int:
    probes = config.probe.enabled * (config.train.steps // config.probe_every + 2)
    probe = 600 + 11 * config.model.depth * (13 * config.model.heads + 55)
    step = 180 + config.probes_each_step * (140 + 8 * config.model.depth * config.model.heads)
    return 8_000 + step * config.train.steps + probes * probe


def checkpoint_bytes(config: Config, vocab_size: int) -> int:
    """Counts the weights and both moments, in two checkpoints and the draft of a third."""
    return 3 * 3 * FP32 * parameter_count(config, vocab_size)


def kept_bytes(config: Config, vocab_size: int) -> int:
    """Counts what a finished run keeps: its weights, and on request a checkpoint."""
    copies = config.run.keep_weights + 3 * config.run.keep_checkpoints
    return copies * FP32 * parameter_count(config, vocab_size)
