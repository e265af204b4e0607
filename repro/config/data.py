"""The settings that say which tokens to train on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from repro.config.fields import Count, Range
from repro.errors import UserError


@dataclass(frozen=True)
class DataConfig:
    source: Literal["stdlib", "hub", "files", "packages"] = "stdlib"
    path: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    column: str = "text"
    encoding: str | None = None
    tokenizer: str = "bytes"
    vocab_size: Annotated[int, Range(257)] | None = None
    max_tokens: Count | None = None
    val_fraction: Annotated[float, Range(0, 0.5, includes_low=False)] = 0.05
    held_out: bool = True
    json_key: str | None = None
    quoted: bool | None = None
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None


def check_data(data: DataConfig) -> None:
    """Refuses settings that are each valid, but do not go together."""
    is_built_in = data.source in ("stdlib", "packages")
    if not is_built_in and data.path is None:
        raise UserError(f"data={data.source} needs data.path=... to say what to read.")
    if is_built_in and data.path is not None:
        corpus = "the default corpus" if data.source == "stdlib" else "data=packages"
        raise UserError(f"data.path is set, but {corpus} ignores it. Add data=files.")
