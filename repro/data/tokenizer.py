"""Loads the tokenizer: bytes, a Hugging Face tokenizer, or a BPE trained on the corpus."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repro.config.schema import DataConfig
from repro.data.documents import Piece
from repro.errors import UserError, first_line

# No UTF-8 text holds this byte, so the vocabulary stays at 256.
BYTE_END_TOKEN = 0xFF
END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
DEFAULT_BPE_SIZE = 4096
BPE_SAMPLE_CHARACTERS = 20_000_000

HUB_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Tokenizer:
    vocab_size: int
    end_token: int
    encode: Callable[[list[str]], list[np.ndarray]]


def tokenizer_file(name: str) -> Path | None:
    """Returns the local file that `data.tokenizer` names, if it names one."""
    if name in ("bytes", "bpe"):
        return None
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file() and path.suffix.lower() == ".json":
        raise UserError(f"data.tokenizer: there is no file {path}.")
    return path if path.is_file() else None


def load_tokenizer(
    data: DataConfig, read_corpus: Callable[[], Iterator[Piece]], folder: Path
) -> Tokenizer:
    """Loads or trains the tokenizer. Any but bytes is saved in `folder`, beside its tokens."""
    if data.vocab_size is not None and data.tokenizer != "bpe":
        raise UserError("data.vocab_size applies to data.tokenizer=bpe and to token files only.")
    if data.tokenizer == "bytes":
        return Tokenizer(
            256, BYTE_END_TOKEN, lambda texts: [np.frombuffer(t.encode(), np.uint8) for t in texts]
        )
    if data.tokenizer == "bpe":
        backend = _train_bpe(read_corpus(), data.vocab_size or DEFAULT_BPE_SIZE)
    else:
        backend = _load(data.tokenizer)
    end = _set_up(backend)
    if _spells(backend, end):
        _cut_inside(backend, end)
    if tokenizer_file(data.tokenizer) != folder / "tokenizer.json":
        backend.save(str(folder / "tokenizer.json"))

    def encode(texts: list[str]) -> list[np.ndarray]:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    return Tokenizer(max(backend.get_vocab().values()) + 1, backend.token_to_id(end), encode)


def misread_end_token(saved: Path) -> str | None:
    """Returns the end token of a saved tokenizer, if text that spells it would be taken for it."""
    if not saved.is_file():
        return None
    backend = _load(str(saved))
    end = _set_up(backend)
    return end if _spells(backend, end) else None


def _set_up(backend: Any) -> str:
    """Returns the end token."""
    backend.no_truncation()
    backend.no_padding()
    vocabulary = backend.get_vocab()
    end = next((token for token in END_TOKENS if token in vocabulary), END_TOKENS[0])
    backend.add_special_tokens([end])
    # A literal "</s>" in a document is text, not the end of it.
    backend.encode_special_tokens = True
    return end


def _spells(backend: Any, end: str) -> bool:
    """Tells whether plain text can spell the end token.

    T5's model has "</s>" among its own pieces, so it matches text that is not special too.
    """
    return backend.token_to_id(end) in backend.encode(end, add_special_tokens=False).ids


def _cut_inside(backend: Any, end: str) -> None:
    """Splits a literal end token after its first character, so that it is encoded as text."""
    from tokenizers import Regex, pre_tokenizers

    first = Regex(f"{re.escape(end[0])}(?={re.escape(end[1:])})")
    steps = [backend.pre_tokenizer, pre_tokenizers.Split(first, "merged_with_previous")]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])


def _load(name: str) -> Any:
    import tokenizers

    path = tokenizer_file(name)
    try:
        path = path or _download(name)
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:
        raise UserError(
            f"Cannot load data.tokenizer={name} ({first_line(error)}). Use bytes, bpe, the path of "
            "a tokenizer.json, or the name of a Hub model that has one."
        ) from error


def _download(name: str) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, "tokenizer.json")
    if isinstance(cached, str):
        return Path(cached)
    # The download would retry for half a minute before saying that the Hub is out of reach.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, "tokenizer.json"), timeout=HUB_TIMEOUT_SECONDS)
    return Path(hub.hf_hub_download(name, "tokenizer.json"))


def _train_bpe(pieces: Iterator[Piece], vocab_size: int) -> Any:
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers, trainers

    sample, size = [], 0
    for piece in pieces:
        sample.append(piece.text)
        size += len(piece.text)
        if size >= BPE_SAMPLE_CHARACTERS:
            break
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKENS[0]],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return backend
