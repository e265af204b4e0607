"""Reads what a trainer printed: lines such as `iter 10: loss 2.31`, or those of a given pattern."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial

from repro.errors import UserError
from repro.importers.log_columns import LOSSES, PATTERN_HINT, REPORTED, LogOptions

_regex = partial(re.compile, flags=re.IGNORECASE)
COLOUR = _regex(r"\x1b\[[0-9;]*[a-z]")
NUMBER = _regex(r"[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity)\b)")
# A look-ahead, so that both numbers of `loss at step 10: 2.3` are found.
NAMED_NUMBER = _regex(
    r"(?<![a-z_/])(?=(?P<name>[a-z_][\w/.-]{0,60}+(?: ?\([a-z ]{1,20}\))?)['\"]?(?:(?<=loss)"
    r"(?: (?:at|after|for|on|@) [\w ]{1,30}(?=[:=])|(?! scal)(?: [a-z]+){0,3}? (?:is|was|of)))?"
    rf"(?:\s*+[:=]|\s)\s*+(?:[\w.]{{1,20}}\()?[\['\"]*\s*+(?P<value>(?>{NUMBER.pattern}))(?!%))"
)
WORD_BEFORE = _regex(r"\b[a-z]+ $")
FRACTION = _regex(r"(?<![\d/.])(\d+) ?/ *\d++(?![/.]| \d\d:)")
RANK = _regex(r"\b(?:global_|local_)?(?:rank|default|gpu|worker)\W{0,3}(\d+)\b")
SPLIT = _regex(r"(?<![\w/.-])(?:train(?:ing)?|(e?val(?:id\w*|uat\w+)?|test(?:ing)?))(?![\w/.-])")
HEADING = _regex(r"[a-z]+:\s*")
FINISHED_BAR = _regex(r"^.*(?:it/s|s/it)\](?=.{0,200}loss)")
NAMES_LOSS = _regex(r"(?<![a-z])loss(?:es)?(?![a-z]|.?scal)")
# The best loss starts at inf. An fp16 trainer gives up with an error about its loss scale.
BEST_LOSS = _regex(r"\b(?:best|min)[\w ]{0,12}loss\W*\w*|\binf\b.{0,40}\d\.\d")
NAN = _regex(r"(?<!no )\b(?:nans?|inf|infinite|non-?finite|not finite)\b(?!\W{0,3}\w*[:=] *\d)")
ERROR = _regex(r"(?:error|exception): .{0,200}(?:\bnans?\b|loss.scal)")
# Any other character, such as a torn one or a no-break space, counts as a space.
ZEROS = bytes.maketrans(b"123456789?", b"000000000 ")

Fields = dict[str, str]
# A prefix and the places of each name and its number, and the fields that need no place.
Layout = tuple[list[tuple[str, slice, slice]], Fields]


def read_console(lines: Iterable[str], options: LogOptions) -> Iterator[tuple[int, Fields]]:
    """Yields the numbers on each line whose names have a role."""
    pattern = None if options.pattern is None else _compiled(options.pattern)
    # Lines that differ only in their digits are laid out alike, so each layout is parsed once.
    layout = lru_cache(2**16)(partial(_layout, role=cache(options.role)))
    heading = ""
    for number, line in enumerate(lines, 1):
        line = COLOUR.sub("", line) if "\x1b" in line else line
        if pattern:
            fields = _match(pattern, line.rstrip("\n")) or _in_words(line)
        else:
            if line[:1] in " \t":  # it may stand under a heading, such as "Evaluation:"
                line = heading + line
            else:
                heading = line.rstrip() if HEADING.fullmatch(line) else ""
            places, fields = layout(line.encode("ascii", "replace").translate(ZEROS))
            fields = {prefix + line[name]: line[value] for prefix, name, value in places} | fields
        if fields:
            yield number, fields


def _layout(shape: bytes, role: Callable[[str], str | None]) -> Layout:
    # A progress bar without a loss of its own is only in front of the line by chance.
    line = FINISHED_BAR.sub(lambda bar: " " * len(bar[0]), shape.decode())
    places, roles, taken = list[tuple[str, slice, slice]](), dict[str, str | None](), set[int]()
    for found in NAMED_NUMBER.finditer(line):
        (start, end), value = found.span("name"), slice(*found.span("value"))
        # The word before matters in "val loss" and "best loss", but not in "at step".
        word = WORD_BEFORE.search(line, max(0, start - 20), start)
        if word and (role(line[word.start() : end]) or NAMES_LOSS.search(found["name"])):
            start = word.start()
        name, own = line[start:end], None if value.start in taken else role(line[start:end])
        taken.add(value.start)
        splits = ["", *SPLIT.findall(line, max(0, start - 200), start)]
        prefix = "val " if splits[-1] and own in ("loss", "other") else ""
        if prefix + name in roles and "0" not in name:
            prefix, own = f"repeated {len(places) % 50} ", own if own in LOSSES else None
        if own not in (None, "run", "rank") and not (own == "step" and "." in line[value]):
            roles[prefix + name] = own
            places.append((prefix, slice(start, end), value))
    said = {} if LOSSES & {*roles.values()} else _in_words(line)
    if not said and not LOSSES & {*roles.values()}:  # an LR with no step is a setting
        return places if {"step", "epoch"} & {*roles.values()} else [], {}
    count = next((each for each in FRACTION.finditer(line) if each.start() not in taken), None)
    unnamed = {"n/total": count, "rank": RANK.search(line)}
    return places + [(k, slice(0), slice(*at.span(1))) for k, at in unnamed.items() if at], said


def _in_words(line: str) -> Fields:
    """A line that names a loss and gives no number says that it died, or is `unread`."""
    names_loss = NAMES_LOSS.search(line := BEST_LOSS.sub("", line))
    if ERROR.search(line) or (names_loss and NAN.search(line)):
        return {REPORTED: "nan"}
    return {"unread": str(zlib.crc32(re.sub(r"[\d ]", "", line).encode()))} if names_loss else {}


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
        whole = {k: NUMBER.match(line, found.start(k)) for k, v in found.groupdict().items() if v}
        return {k: n[0] if n and k not in ("run", "step") else found[k] for k, n in whole.items()}
    for number in (n for n in NUMBER.finditer(line) if not n[0].replace(".", "").isdigit()):
        for digits in ("0.0000", "0.000000e+00", "0.000000E+00"):
            found = pattern.search(line[: number.start()] + digits + line[number.end() :])
            if found and found.start("loss") == number.start():
                return {k: v for k, v in found.groupdict().items() if v} | {"loss": number[0]}
    return {}
