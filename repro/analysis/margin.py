"""Says how much higher a loss must be to count as clearly worse."""

from repro.analysis.verdict import MIN_PROGRESS_SHARE, starts_trained

DEFAULT_MARGIN = 0.2
# In nats. No smaller gain counts as learning, and no default margin is smaller.
MIN_GAIN = 0.01


def default_margin(init_loss: float | None, best_loss: float) -> float:
    """Returns 0.2 nats, or half of what training gained if that is less, as in fine-tuning."""
    if init_loss is None:
        return DEFAULT_MARGIN
    return min(DEFAULT_MARGIN, max(MIN_GAIN, (init_loss - best_loss) / 2))


def has_learned(init_loss: float | None, best_loss: float, unigram_loss: float | None) -> bool:
    if init_loss is None:
        return True
    is_trained = starts_trained(init_loss, unigram_loss)
    return init_loss - best_loss > (MIN_GAIN if is_trained else MIN_PROGRESS_SHARE * init_loss)
