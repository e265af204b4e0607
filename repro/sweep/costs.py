"""Estimates of one run's arithmetic, memory and disk, from its shapes."""

from repro.config.schema import Config

FP32 = 4
# Weights, gradient, two moments and the optimiser's temporaries.
COPIES_OF_WEIGHTS = 7
# The weights and moments that a stack on a fused kernel can go back to.
COPIES_IN_SNAPSHOT = 3
ACTIVATIONS_PER_CHANNEL = 20
COPIES_OF_LOGITS = 3
PROCESS_BYTES = 600 * 2**20


def parameter_count(config: Config, vocab_size: int) -> int:
    return config.model.size + 2 * vocab_size * config.model.width


def step_flops(config: Config, vocab_size: int) -> int:
    """Forward and backward, with attention counted over all T x T pairs."""
    model, train = config.model, config.train
    per_token = 6 * (model.size + vocab_size * model.width)
    per_token += 12 * model.depth * model.width * train.seq_len
    return per_token * train.batch_size * train.seq_len


def activation_bytes(config: Config, vocab_size: int) -> int:
    from repro.model.loss import MAX_LOGITS_PER_RUN

    model, train = config.model, config.train
    tokens = train.micro_batch * train.seq_len
    # Attention counts as written out on any device, since every fused kernel may fall back to it.
    per_layer = ACTIVATIONS_PER_CHANNEL * model.width
    per_layer += COPIES_OF_LOGITS * model.heads * train.seq_len
    output = COPIES_OF_LOGITS * min(tokens * vocab_size, MAX_LOGITS_PER_RUN)
    return FP32 * (tokens * model.depth * per_layer + output)


def run_bytes(config: Config, vocab_size: int) -> int:
    copies = COPIES_OF_WEIGHTS + COPIES_IN_SNAPSHOT * (config.run.device == "cuda")
    weights = FP32 * copies * parameter_count(config, vocab_size)
    return weights + activation_bytes(config, vocab_size)


def log_bytes(config: Config) -> int:
    probes = config.probe.enabled * (config.train.steps // config.probe_every + 2)
    probe = 600 + 11 * config.model.depth * (13 * config.model.heads + 55)
    return 8_000 + 180 * config.train.steps + probes * probe


def checkpoint_bytes(config: Config, vocab_size: int) -> int:
    """Two generations and a draft, of the weights and both moments."""
    return 3 * 3 * FP32 * parameter_count(config, vocab_size)
