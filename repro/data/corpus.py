"""A tokenised corpus in the cache, and the losses on it of models that only count tokens."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from repro.errors import UserError

CACHE_FORMAT = 1

SAMPLE_TOKENS = 2**22
BLOCK = 2**12
DISCOUNT = 0.75


@dataclass(frozen=True)
class Corpus:
    """The training and validation tokens in one folder of the cache."""

    folder: Path
    fingerprint: str
    """A hash of the tokens themselves, whatever files they came from."""
    vocab_size: int
    dtype: str
    train_tokens: int
    val_tokens: int
    split_by: str
    unigram_loss: float
    bigram_loss: float

    @classmethod
    def open(cls, folder: Path) -> "Corpus | None":
        """Returns None if the folder holds no whole corpus."""
        try:
            meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
            if meta.pop("format") != CACHE_FORMAT:
                return None
            corpus = cls(folder, **meta)
            width = np.dtype(corpus.dtype).itemsize
            sizes = [(folder / f"{side}.bin").stat().st_size for side in ("train", "val")]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        except OSError as error:  # it may pass, and is no reason to tokenise again
            raise UserError(
                f"Cannot read the token cache {folder}: {error.strerror}. Try again, or choose "
                "another folder with run.cache_dir=..."
            ) from error
        return corpus if sizes == [corpus.train_tokens * width, corpus.val_tokens * width] else None

    @cached_property
    def train(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "train.bin", self.dtype, mode="r"))

    @cached_property
    def val(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "val.bin", self.dtype, mode="r"))

    def __getstate__(self) -> dict[str, object]:
        # A worker maps the files itself; pickling a map would copy the corpus.
        return {key: value for key, value in vars(self).items() if key not in ("train", "val")}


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
