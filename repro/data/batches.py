"""Batches as pure functions, so that runs are paired and a resumed run needs no loader state."""

from functools import lru_cache

import numpy as np

# Array operations pay only on many windows at once, so the order is worked out in pages.
PAGE = 4096


def window_count(tokens: int, seq_len: int) -> int:
    """Counts the windows. Each holds seq_len + 1 tokens, and shares one with the next."""
    return (tokens - 1) // seq_len


def training_batch(
    tokens: np.ndarray, seed: int, step: int, batch_size: int, seq_len: int
) -> np.ndarray:
    """Returns the windows of a step (counted from 1). Each epoch visits every window once."""
    count = window_count(len(tokens), seq_len)
    page, start = divmod((step - 1) * batch_size, PAGE)
    pages = range(page, page - (-(start + batch_size) // PAGE))
    order = np.concatenate([_page_of_order(count, seed, number) for number in pages])
    return _windows(tokens, order[start : start + batch_size], seq_len)


def validation_windows(tokens: np.ndarray, count: int, seq_len: int) -> np.ndarray:
    """Returns up to `count` windows, spread evenly."""
    available = window_count(len(tokens), seq_len)
    count = min(count, available)
    return _windows(tokens, (2 * np.arange(count) + 1) * available // (2 * count), seq_len)


def _windows(tokens: np.ndarray, indices: np.ndarray, seq_len: int) -> np.ndarray:
    return tokens[indices[:, None] * seq_len + np.arange(seq_len + 1)].astype(np.int64)


@lru_cache(maxsize=256)
def _page_of_order(count: int, seed: int, page: int) -> np.ndarray:
    """Returns the PAGE windows that a run takes from position `page` x PAGE on."""
    epochs, indices = divmod(page * PAGE + np.arange(PAGE, dtype=np.uint64), count)
    return _permute(indices, count, seed << 32 | epochs).astype(np.int64)


def _permute(indices: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Permutes range(count) by a key, with a cycle-walking Feistel network that needs no table."""
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask, keys, indices = (1 << half_bits) - 1, _mix(keys), indices.copy()
    walking = np.arange(len(indices))
    while len(walking):
        left, right = indices[walking] >> half_bits, indices[walking] & mask
        for round_number in range(4):
            left, right = right, left ^ (_mix(keys[walking] + 4 * right + round_number) & mask)
        indices[walking] = left << half_bits | right
        walking = walking[indices[walking] >= count]
    return indices


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies the SplitMix64 finaliser. It relies on uint64 wrapping round."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
