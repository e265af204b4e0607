"""Finds out whether a model sees the tokens that it is to predict."""

from contextlib import suppress

from torch import Tensor, nn

from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.custom import dry_run
from repro.custom.build import model_key
from repro.data.batches import validation_windows
from repro.errors import UserError
from repro.training.step import Stack

# Far enough to open a branch that starts at zero, and too little to saturate a softmax.
STEP_SIZE = 0.3

_passed: set[str] = set()


def check_causal(config: Config, vocab_size: int) -> None:
    """Refuses a model that would see later tokens once training has moved its weights."""
    targets, key = model_targets(config), model_key(config, vocab_size)
    if not targets or key in _passed:
        return
    model, leaks = dry_run.sample_model(config, vocab_size), False
    weights = dry_run.weights_of(model)
    weights |= {n: weights[n] + STEP_SIZE * step for n, step in dry_run.random_steps(model).items()}
    # A Block may run only on a GPU. Training checks it again, and reports any error.
    with suppress(Exception), noting_files(*targets):
        leaks = sees_later_tokens(
            model, weights, dry_run.sample_tokens(config, vocab_size), vocab_size
        )
    if leaks:
        raise UserError(leak_message(config))
    _passed.add(key)


def leak_message(config: Config) -> str:
    return (
        f"The outputs of {' with '.join(model_targets(config))} depend on later tokens, so its "
        "loss would mean nothing. Mask attention with is_causal=True or -inf, and take no mean, "
        "norm or convolution over later positions."
    )


def sees_later_tokens(
    model: nn.Module, weights: dry_run.Weights, tokens_BT: Tensor, vocab_size: int
) -> bool:
    """Changes the end of a sequence, and tells whether an output before it moves."""

    def leaks(training: bool) -> bool:
        def run(weights: dry_run.Weights, tokens_BT: Tensor) -> Tensor:
            return dry_run.outputs(model, weights, tokens_BT, training)[-1]

        usual, length, moved = run(weights, tokens_BT), tokens_BT.shape[1], 0.0
        for cut in {1, (length + 1) // 2, length - 1}:
            changed = tokens_BT.clone()
            changed[-1, cut:] = (changed[-1, cut:] + 1) % vocab_size
            moved = max(moved, dry_run.largest((run(weights, changed) - usual)[:cut]))
        if moved <= dry_run.TOLERANCE * dry_run.largest(usual):
            return False
        # Routing to experts, or an FFT, lets later tokens change how earlier ones are rounded.
        rounding = dry_run.largest(run(dry_run.jittered(model, weights), tokens_BT) - usual)
        return moved > dry_run.JITTER_MARGIN * rounding

    # BatchNorm leaks in training mode alone. A hook on a gradient would raise there, with no graph.
    with suppress(RuntimeError):
        if leaks(training=True):
            return True
    return leaks(training=False)


def stack_leaks(stack: Stack, run: int) -> bool:
    """Tests one run of a stack, on its weights of this moment."""
    windows = validation_windows(stack.corpus.val, 2, stack.config.train.seq_len)
    weights = {name: tensor[run] for name, tensor in stack.weights().items()}
    tokens_BT = stack.upload(windows)[:, :-1]
    return sees_later_tokens(stack.model, weights, tokens_BT, stack.corpus.vocab_size)
