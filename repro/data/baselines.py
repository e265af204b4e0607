"""The validation losses of models that only count tokens: a collapsed run falls to these."""

import numpy as np

SAMPLE_TOKENS = 2**22
BLOCK = 2**12
DISCOUNT = 0.75


def baseline_losses(train: np.ndarray, val: np.ndarray, vocab_size: int) -> tuple[float, float]:
    """Scores an add-one unigram and a discounted bigram model, on a sample of each side."""
    (previous, current), (val_previous, val_current) = _sample(train), _sample(val)
    unigram = (np.bincount(current, minlength=vocab_size) + 1) / (len(current) + vocab_size)

    pairs, counts = np.unique(previous * vocab_size + current, return_counts=True)
    context = np.bincount(previous, minlength=vocab_size)[val_previous]
    followers = np.bincount(pairs // vocab_size, minlength=vocab_size)[val_previous]
    wanted = val_previous * vocab_size + val_current
    found = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    kept = np.where(pairs[found] == wanted, counts[found] - DISCOUNT, 0.0)
    smoothed = (kept + DISCOUNT * followers * unigram[val_current]) / np.maximum(context, 1)
    bigram = np.where(context > 0, smoothed, unigram[val_current])
    return float(-np.log(unigram[val_current]).mean()), float(-np.log(bigram).mean())


def _sample(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stride = max(BLOCK, len(tokens) * BLOCK // SAMPLE_TOKENS)
    blocks = [np.array(tokens[at : at + BLOCK + 1]) for at in range(0, len(tokens), stride)]
    previous = np.concatenate([block[:-1] for block in blocks], dtype=np.int64)
    return previous, np.concatenate([block[1:] for block in blocks], dtype=np.int64)
