"""Reads what a trainer printed: lines such as `iter 10: loss 2.31`, or those of a given pattern."""

import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial

from repro.errors import UserError
from repro.importers.log_columns import LOSSES, PATTERN_HINT, REPORTED, UNREAD, LogOptions

_regex = partial(re.compile, flags=re.IGNORECASE)
COLOUR = _regex(r"\x1b\[[0-9;]*[a-z]")
NUMBER = _regex(r"[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity)\b)")
# A look-ahead, so that both numbers of `loss at step 10: 2.3` are found.
NAMED_NUMBER = _regex(
    r"(?<![a-z_/])(?=(?P<name>[a-z_][\w/.-]{0,60}+(?: ?\([a-z ]{1,20}\))?)['\"]?"
    r"(?:(?<=loss) (?:at|after|for|on|@) [\w ]{1,30}(?=[:=])|(?<=loss)(?! scal)(?: [a-z]+){0,3}? (?:is|was|of))?"
    r"(?:\s*+[:=]|\s)\s*+"
    rf"(?:[\w.]{{1,20}}\()?[\['\"]*\s*+(?P<value>(?>{NUMBER.pattern}))(?!%))"
)
WORD_BEFORE = _regex(r"\b[a-z]+ $")
FRACTION = _regex(r"(?<![\d/.])(\d+) ?/ *\d++(?![/.]| \d\d:)")
RANK = _regex(r"\b(?:global_|local_)?(?:rank|default|gpu|worker)\W{0,3}(\d+)\b")
SPLIT = _regex(
    r"(?<![\w/.-])(?:train(?:ing)?|(e?val(?:id|uat\w+|idat\w+)?|test(?:ing)?))(?![\w/.-])"
)
FINISHED_BAR = _regex(r"^.*(?:it/s|s/it)\](?=.*loss)")
NAMES_LOSS = _regex(r"(?<![a-z])loss(?:es)?(?![a-z]|.?scal)")
# Words for a loss that died. An fp16 trainer gives up with an error about its loss scale.
NAN = _regex(r"(?<!no )\b(?:nans?|inf|infinite|non-?finite|not finite)\b(?!\W{0,3}\w*[:=] *\d)")
ERROR = _regex(r"(?:error|exception): .*(?:\bnans?\b|loss.scal)")
# Any other character, such as a torn one or a no-break space, counts as a space.
ZEROS = bytes.maketrans(b"123456789?", b"000000000 ")

Fields = dict[str, str]
Layout = tuple[list[tuple[str, slice, slice]], Fields]
"""A prefix and the places of each name and its number, and the fields that need no place."""


def read_console(lines: Iterable[str], options: LogOptions) -> Iterator[tuple[int, Fields]]:
    """Yields the numbers on each line whose names have a role.

    A line that names a loss and gives no number yields a NaN if it says so, or else `unread line`.
    """
    pattern = None if options.pattern is None else _compiled(options.pattern)
    # Lines that differ only in their digits are laid out alike, so each layout is parsed once.
    layout = lru_cache(2**16)(partial(_layout, options=options))
    for number, line in enumerate(lines, 1):
        line = COLOUR.sub("", line) if "\x1b" in line else line
        fields = _match(pattern, line.rstrip("\n")) if pattern else {}
        if not fields:
            places, fields = layout(line.encode("ascii", "replace").translate(ZEROS))
            fields = {prefix + line[name]: line[value] for prefix, name, value in places} | fields
        if fields:
            yield number, fields


_role = cache(LogOptions.role)


def _layout(shape: bytes, options: LogOptions) -> Layout:
    # A progress bar without a loss of its own is only in front of the line by chance.
    line = FINISHED_BAR.sub(lambda bar: " " * len(bar[0]), shape.decode())
    if options.pattern is not None:
        return [], _in_words(line)
    places, roles, taken = list[tuple[str, slice, slice]](), set[str](), set[int]()
    seen = set[str]()
    for found in NAMED_NUMBER.finditer(line):
        (start, end), value = found.span("name"), slice(*found.span("value"))
        if value.start in taken:
            continue
        taken.add(value.start)
        # The word before matters in "val loss" and "best loss", but not in "at step".
        word = WORD_BEFORE.search(line, max(0, start - 20), start)
        if word and (_role(options, line[word.start() : end]) or NAMES_LOSS.search(found["name"])):
            start = word.start()
        role, prefix = _role(options, line[start:end]), ""
        if role in (None, "run", "rank") or (role == "step" and "." in line[value]):
            continue
        if role == "loss" and [None, *SPLIT.findall(line, max(0, start - 200), start)][-1]:
            prefix = "val "
        if prefix + line[start:end] in seen:
            if role not in LOSSES:
                continue
            prefix += "" if "0" in found["name"] else f"repeated {len(places)} "
        seen.add(prefix + line[start:end])
        roles.add(role or "")
        places.append((prefix, slice(start, end), value))
    said = {} if roles & LOSSES else _in_words(line)
    if said or roles & LOSSES:
        counts = [found for found in FRACTION.finditer(line) if found.start() not in taken]
        for prefix, count in (("n/total", next(iter(counts), None)), ("rank", RANK.search(line))):
            places += [(prefix, slice(0), slice(*count.span(1)))] if count else []
    elif not roles & {"step", "epoch"}:  # an LR with no step is a setting
        places = []
    return places, said


def _in_words(line: str) -> Fields:
    """Accounts for a line with no loss that could be read."""
    names_loss = NAMES_LOSS.search(line) and not re.search(r"(?i)best|\bmin", line)
    if ERROR.search(line) or (names_loss and NAN.search(line)):
        return {REPORTED: "nan"}
    return {UNREAD: str(zlib.crc32(re.sub("[0 ]", "", line).encode()))} if names_loss else {}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--pattern is not a regular expression: {error}.") from None
    if "loss" not in compiled.groupindex:
        raise UserError(f"--pattern has no group named loss. {PATTERN_HINT}.")
    return compiled


def _match(pattern: re.Pattern[str], line: str) -> Fields:
    r"""Reads each number whole, also where the pattern allows only digits, as `[\d.]+` does."""
    if found := pattern.search(line):
        fields = {name: text for name, text in found.groupdict().items() if text}
        for name in fields.keys() - {"run", "step"}:
            if whole := NUMBER.match(line, found.start(name)):
                fields[name] = whole[0]
        return fields
    for number in (n for n in NUMBER.finditer(line) if not n[0].replace(".", "").isdigit()):
        for digits in ("0.0000", "0.000000e+00", "0.000000E+00"):
            found = pattern.search(line[: number.start()] + digits + line[number.end() :])
            if found and found.start("loss") == number.start():
                return {k: v for k, v in found.groupdict().items() if v} | {"loss": number[0]}
    return {}
