"""Finds out whether a model sees the tokens that it is to predict."""

from contextlib import suppress

from torch import Tensor, nn

from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.errors import UserError
from repro.model import trial
from repro.model.build import model_key

# Far enough to open a branch that starts at zero, and too little to saturate a softmax.
STEP_SIZE = 0.3

_passed: set[str] = set()


def check_causal(config: Config, vocab_size: int) -> None:
    """Refuses a model that would see later tokens once training has moved its weights."""
    targets, key = model_targets(config), model_key(config, vocab_size)
    if not targets or key in _passed:
        return
    model, leaks = trial.trial_model(config, vocab_size), False
    weights = trial.weights_of(model)
    weights |= {n: weights[n] + STEP_SIZE * step for n, step in trial.random_steps(model).items()}
    # A Block may run only on a GPU. Training checks it again, and reports any error.
    with suppress(Exception), noting_files(*targets):
        leaks = sees_later_tokens(
            model, weights, trial.trial_tokens(config, vocab_size), vocab_size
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
    model: nn.Module, weights: trial.Weights, tokens_BT: Tensor, vocab_size: int
) -> bool:
    """Changes the end of a sequence, and tells whether an output before it moves."""

    def leaks(training: bool) -> bool:
        def run(weights: trial.Weights, tokens_BT: Tensor) -> Tensor:
            return trial.outputs(model, weights, tokens_BT, training)[-1]

        usual, length, moved = run(weights, tokens_BT), tokens_BT.shape[1], 0.0
        for cut in {1, (length + 1) // 2, length - 1}:
            changed = tokens_BT.clone()
            changed[-1, cut:] = (changed[-1, cut:] + 1) % vocab_size
            moved = max(moved, trial.largest((run(weights, changed) - usual)[:cut]))
        if moved <= trial.TOLERANCE * trial.largest(usual):
            return False
        # Routing to experts, or an FFT, lets later tokens change how earlier ones are rounded.
        rounding = trial.largest(run(trial.jittered(model, weights), tokens_BT) - usual)
        return moved > trial.JITTER_MARGIN * rounding

    # BatchNorm leaks in training mode alone. A hook on a gradient would raise there, with no graph.
    with suppress(RuntimeError):
        if leaks(training=True):
            return True
    return leaks(training=False)
