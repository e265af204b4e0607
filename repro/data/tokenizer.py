"""Loads the tokenizer: bytes, a Hugging Face tokenizer, or a BPE trained on the corpus."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repro.config.schema import DataConfig
from repro.data.documents import Piece
from repro.errors import UserError

# No UTF-8 text holds this byte, so the vocabulary stays at 256.
BYTE_END_TOKEN = 0xFF
NEW_END_TOKEN = "<|endoftext|>"
# How end tokens are spelt, for a tokenizer that comes with no settings to name its own.
END_TOKEN = re.compile(r"</s>|[<\[]\W?(eos|eod|end.?of.?(text|sentence))\W?[>\]]", re.IGNORECASE)
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
DEFAULT_BPE_SIZE = 4096
BPE_SAMPLE_CHARACTERS = 20_000_000

HUB_TIMEOUT_SECONDS = 15

Backend = Any  # a tokenizers.Tokenizer, which is imported only when it is needed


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
    saved = folder / "tokenizer.json"
    if saved.is_file():  # an unfinished read goes on with the tokenizer that it began with
        backend = read_backend(str(saved))
        was_named = declared_end_token(str(saved))
        end = was_named or (NEW_END_TOKEN if data.tokenizer == "bpe" else load(data.tokenizer)[1])
        set_up(backend, end)
    else:
        if data.tokenizer == "bpe":
            backend = _train_bpe(read_corpus(), data.vocab_size or DEFAULT_BPE_SIZE)
            end = set_up(backend, NEW_END_TOKEN)
        else:
            backend, end = load(data.tokenizer)
        if can_spell(backend, end):
            _cut_inside(backend, end)
        backend.save(str(saved))
        (folder / SETTINGS_FILES[0]).write_text(json.dumps({"eos_token": end}), "utf-8")

    def encode(texts: list[str]) -> list[np.ndarray]:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    return Tokenizer(max(backend.get_vocab().values()) + 1, backend.token_to_id(end), encode)


def load(name: str) -> tuple[Backend, str]:
    """Returns a tokenizer from a file or the Hub, and its end token."""
    backend = read_backend(name)
    try:
        end = declared_end_token(name)
    except UserError:
        # Offline, a downloaded tokenizer.json is enough if it leaves no choice, as GPT-2's does.
        special = _special_tokens(backend)
        only = [*special] if len(special) == 1 else backend.encode("").tokens[-1:]
        if tokenizer_file(name) or not (only and END_TOKEN.fullmatch(only[0])):
            raise
        end = only[0]
    return backend, set_up(backend, end or _evident_end_token(backend, name))


def declared_end_token(name: str) -> str | None:
    """Returns the end token that the settings beside a tokenizer.json name, if any do."""
    local = tokenizer_file(name)
    if local and local.name != "tokenizer.json":  # such settings would be another tokenizer's
        return None
    for file_name in SETTINGS_FILES:
        with _loading(name, file_name):
            path = local.with_name(file_name) if local else _download_if_present(name, file_name)
            settings = json.loads(path.read_bytes()) if path and path.is_file() else {}
            if token := settings.get("eos_token"):
                return token if isinstance(token, str) else token["content"]
    return None


def _evident_end_token(backend: Backend, name: str) -> str:
    """Finds the end token by its spelling. A tokenizer with none gets a new one."""
    # Special tokens come first: Gemma's "</s>" is an HTML tag, and its end token is "<eos>".
    for tokens in (_special_tokens(backend), backend.get_vocab()):
        found = sorted(filter(END_TOKEN.fullmatch, tokens))
        if len(found) > 1:
            appended = backend.encode("").tokens[-1:]
            if not set(appended) & set(found):
                raise UserError(
                    f"data.tokenizer={name} does not say which of {', '.join(found)} ends a "
                    "document. Save it as tokenizer.json, beside a tokenizer_config.json such as "
                    f'{{"eos_token": "{found[0]}"}}.'
                )
            return appended[0]
        if found or "[SEP]" in tokens:  # BERT has no other
            return found[0] if found else "[SEP]"
    return NEW_END_TOKEN


def _special_tokens(backend: Backend) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values() if token.special}


def set_up(backend: Backend, end: str) -> str:
    """Readies a tokenizer for whole documents, and returns `end`."""
    backend.add_special_tokens([end])
    # A literal "</s>" in a document is text, not the end of it.
    backend.encode_special_tokens = True
    return end


def can_spell(backend: Backend, end: str) -> bool:
    """Tells whether plain text can spell the end token.

    T5's model has "</s>" among its own pieces, so it matches text that is not special too.
    """
    return backend.token_to_id(end) in backend.encode(end, add_special_tokens=False).ids


def _cut_inside(backend: Backend, end: str) -> None:
    """Splits a literal end token after its first character, so that it is encoded as text."""
    from tokenizers import Regex, pre_tokenizers

    first = Regex(f"{re.escape(end[0])}(?={re.escape(end[1:])})")
    steps = [backend.pre_tokenizer, pre_tokenizers.Split(first, "merged_with_previous")]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])


def read_backend(name: str) -> Backend:
    import tokenizers

    path = tokenizer_file(name)
    with _loading(name, "tokenizer.json"):
        path = path or _download(name, "tokenizer.json")
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    return backend


@contextmanager
def _loading(name: str, file_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"Cannot load data.tokenizer={name} ({file_name}). {whole_message(error)}\nUse bytes, "
            "bpe, the path of a tokenizer.json, or the name of a Hub model that has one."
        ) from error


def whole_message(error: Exception) -> str:
    """The Hub gives the cause and the fix after its first line, so nothing is cut."""
    return f"{type(error).__name__}: " + re.sub(r"\n\s*\n", "\n", str(error).strip())


def _download(name: str, file_name: str) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, file_name)
    if isinstance(cached, str):
        return Path(cached)
    # The download would retry for half a minute before saying that the Hub is out of reach.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, file_name), timeout=HUB_TIMEOUT_SECONDS)
    return Path(hub.hf_hub_download(name, file_name))


def _download_if_present(name: str, file_name: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    if not isinstance(hub.try_to_load_from_cache(name, file_name), str | None):
        return None  # the cache knows that there is no such file
    try:
        return _download(name, file_name)
    except HfHubHTTPError as error:
        if error.response.status_code != 404:  # by status, since mirrors send no error code
            raise
        with suppress(Exception):  # this only notes the absence in the cache, for use offline
            hub.hf_hub_download(name, file_name)
        return None


def _train_bpe(pieces: Iterator[Piece], vocab_size: int) -> Backend:
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, trainers

    sample, size = [], 0
    for piece in pieces:
        sample.append(piece.text)
        size += len(piece.text)
        if size >= BPE_SAMPLE_CHARACTERS:
            break
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[NEW_END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return backend
