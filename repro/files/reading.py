"""Opens users' files as text, whatever their compression, encoding and line ends."""

import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from repro.errors import UserError

COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
# By content, since browsers unpack downloads and keep their names. xopen's own signatures are so
# short that text and tokens can start with them.
SIGNATURES = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<bz2>BZh.(1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd)|(?P<zip>PK\x03\x04)"
)
MAX_RECORD_CHARACTERS = 2**27


def format_suffix(path: Path) -> str:
    """Returns the extension under any compression, in lower case."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, and unpacks it if it is compressed."""
    import xopen

    damage = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
    try:
        with ExitStack() as files:
            stream: Any = files.enter_context(path.open("rb"))
            signature = SIGNATURES.match(stream.peek())
            if signature and signature["zip"]:
                archive = files.enter_context(zipfile.ZipFile(stream))
                stream = archive.open(_only_member(archive, path))
            elif signature:
                stream = xopen.xopen(stream, "rb", threads=0, format=signature.lastgroup)
            yield files.enter_context(io.BufferedReader(stream, 2**16))
    except Exception as error:
        # The decompressors that xopen may choose share no base class: IsalError, ZstdError...
        if not isinstance(error, damage) and not re.search("Isal|zlib|Zstd", str(type(error))):
            raise
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot read {path}: {reason}. Check that it exists and is whole."
        ) from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    if len(names) != 1:
        raise UserError(
            f"{path} is an archive of {len(names)} files. Unpack it or, if it is a spreadsheet, "
            "save it as CSV."
        )
    return names[0]


@contextmanager
def open_text(
    path: Path, encoding: str | None, option: str, errors: str = "strict"
) -> Iterator[IO[str]]:
    """Opens a file as text with Unix line ends. `option` is how the user would name an encoding."""
    with open_bytes(path) as stream:
        head = stream.peek()[:4096]
        marked = json.detect_encoding(head)
        has_bom = marked in ("utf-8-sig", "utf-16", "utf-32")
        if errors == "strict" and 0 in head and not (has_bom or encoding):
            raise UserError(
                f"{path} holds zero bytes, so it is either not text, or UTF-16 with no byte-order "
                f"mark. Save it as UTF-8, or name the encoding, as in {option}utf-16-le."
            )
        chosen = marked if has_bom else encoding or "utf-8"
        try:
            text = io.TextIOWrapper(stream, encoding=chosen, errors=errors)
        except LookupError:
            raise UserError(f"{option}{chosen} is not an encoding. Try cp1252 or utf-16.") from None
        try:
            yield text
        except UnicodeError as error:
            raise UserError(
                f"{path} is not valid {chosen} ({getattr(error, 'reason', error)}), and its "
                "encoding cannot be told for sure. Save it as UTF-8, or name the encoding, as in "
                f"{option}cp1252."
            ) from error


def read_lines(path: Path, encoding: str | None, option: str, is_log: bool) -> Iterator[str]:
    """A log may be damaged: a kill can tear a character, and a shared disk can leave NULs."""
    with open_text(path, encoding, option, "replace" if is_log else "strict") as stream:
        lines = bounded_lines(stream, path)
        yield from (line.replace("\0", "") for line in lines) if is_log else lines


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    while line := stream.readline(MAX_RECORD_CHARACTERS + 1):
        check_record_size(len(line), path)
        yield line


def check_record_size(characters: int, where: object) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"{where} has a line or record of more than {MAX_RECORD_CHARACTERS:,} characters, "
            "which is the limit. Split it."
        )


def parse_json(lines: Iterable[str], where: object) -> Any:
    text = io.StringIO()
    for line in lines:
        check_record_size(text.tell() + len(line), where)
        text.write(line)
    try:
        return json.loads(text.getvalue())
    except RecursionError:
        raise UserError(f"{where} is nested too deeply to read.") from None
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}. Check that it is whole.") from error


def parse_json_lines(
    lines: Iterable[str], where: object, may_be_growing: bool = False
) -> Iterator[tuple[int, Any]]:
    """Yields each line's number and value. A growing file's last line may be unfinished."""
    for number, line in enumerate(lines, start=1):
        # Joining files leaves their byte-order marks at the starts of lines.
        if text := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(text)
            except RecursionError:
                raise UserError(f"{where}, line {number} is nested too deeply to read.") from None
            except ValueError as error:
                if line.endswith("\n") or not may_be_growing:
                    raise UserError(
                        f"{where}, line {number} is not valid JSON "
                        f"({getattr(error, 'msg', error)}). Mend or remove that line."
                    ) from error
