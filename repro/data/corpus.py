"""A tokenised corpus in the cache."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from repro.errors import UserError

CACHE_FORMAT = 1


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
