"""Reads what a trainer printed: lines such as `iter 10: loss 2.31`, or those of a given pattern."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from repro.errors import UserError
from repro.importers.log_columns import HELD_OUT_WORDS, LogOptions, choose_step, words_of

MAX_LINE_CHARACTERS = 2000
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
NOT_FINITE = re.compile(r"[-+]?\b(?:nan|inf)\b", re.IGNORECASE)
NUMBER = (
    rf"\d{{1,3}}(?:,\d{{3}})+(?![\d.])|[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE.pattern}"
)
# A name, perhaps with a word before it, and then a number.
NAMED_NUMBER = re.compile(
    rf"(?<![\w/.-])(?:([a-z]{{1,20}})\s)?([a-z_][\w/-]{{0,60}})['\"]?(?:\s*[:=]\s*|\s+)"
    rf"(?:tensor\(|['\"\[])?\s*({NUMBER})(?!\w)",
    re.IGNORECASE,
)
RANK = re.compile(r"rank ?[:=]? ?(\d+)", re.IGNORECASE)
PATTERN_HINT = (
    "Give --pattern a regular expression with the named groups step and loss, such as "
    r"'(?P<step>\d+) train (?P<loss>\S+)'."
)

Lines = Callable[[], Iterable[str]]
"""Opens the log afresh."""
Fields = dict[str, str]
Role = Callable[[str], str | None]


class _Form(NamedTuple):
    """The names that a line gives its step and its losses."""

    step: str | None
    losses: tuple[str, ...]


def read_console(
    path: Path, lines: Lines, options: LogOptions
) -> Iterator[tuple[int, Fields]] | None:
    """Returns the records of a log, or None if its lines name no loss."""
    if options.pattern is not None:
        found = _by_pattern(path, lines, options.pattern)
        return _merged(found, "step")
    role = cache(options.role)
    forms = Counter(_form(fields, role) for _, fields in _named_numbers(lines, role))
    # Trainers also print their settings, summaries and even their source. Steps outnumber those.
    usual = [form for form, count in forms.most_common() if form.losses and count > 1]
    if not usual:
        return None
    with_steps = [form for form in usual if form.step and forms[form] * 1000 > forms[usual[0]]]
    training = [form for form in with_steps if role(form.losses[0]) == "loss"]
    form = (training or with_steps or usual)[0] if options.step_column != "" else usual[0]
    if form.step is None and options.step_column != "":
        raise UserError(
            f"The lines of {path} name a loss but no step. Pass --step-column '' to number them."
        )
    return _merged(_of_form(_named_numbers(lines, role), form, role), form.step)


def _cleaned(lines: Lines) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines(), 1):
        yield number, COLOUR.sub("", line[:MAX_LINE_CHARACTERS]).rstrip("\n")


def _named_numbers(lines: Lines, role: Role) -> Iterator[tuple[int, Fields]]:
    """Yields the numbers on each line whose names have a role."""
    first_rank = None
    for number, line in _cleaned(lines):
        fields = _fields(line, role)
        roles = set(map(role, fields))
        # Ranks print the same steps, and can overtake each other.
        if roles & {"loss", "held_out"} and (rank := RANK.search(line)):
            first_rank = first_rank or rank[1]
            if rank[1] != first_rank:
                continue
        if "loss" in roles and "held_out" not in roles and _is_about_validation(line):
            fields = {f"val {k}" if role(k) == "loss" else k: v for k, v in fields.items()}
        if fields:
            yield number, fields


def _fields(line: str, role: Role) -> Fields:
    fields: Fields = {}
    for before, word, value in NAMED_NUMBER.findall(line):
        # The word before matters in "val loss" and "best loss", but not in "at step".
        name = f"{before} {word}".strip()
        if not role(name) and role(word) != "loss":
            name = word
        is_fraction = role(name) == "step" and "." in value  # as a Trainer's epoch is
        if role(name) not in (None, "run") and not is_fraction:
            fields.setdefault(name, value.replace(",", ""))
    return fields


def _is_about_validation(line: str) -> bool:
    words = words_of(line)
    return bool(words & HELD_OUT_WORDS) and not words & {"train", "training"}


def _form(fields: Fields, role: Role) -> _Form:
    def named(wanted: str) -> tuple[str, ...]:
        return tuple(name for name in fields if role(name) == wanted)

    steps = named("step")
    return _Form(choose_step(steps) if steps else None, named("loss") or named("held_out"))


def _of_form(
    found: Iterable[tuple[int, Fields]], form: _Form, role: Role
) -> Iterator[tuple[int, Fields]]:
    """Keeps the lines of the usual form, validations, and the steps that follow the last loss."""
    after: list[tuple[int, Fields]] = []
    for number, fields in found:
        own = _form(fields, role)
        step = {form.step: fields[own.step]} if form.step and own.step else {}
        kept = {k: v for k, v in fields.items() if role(k) in ("held_out", "lr", "grad_norm")}
        losses = {name: fields[name] for name in form.losses if name in fields}
        if losses and own.step == form.step:
            after.clear()
            yield number, step | kept | losses
        elif step and any(role(name) == "held_out" for name in kept):
            if "epoch" not in (own.step or "").lower() or own.step == form.step:
                yield number, step | kept
        elif step and own.step == form.step:
            after.append((number, step | kept | dict.fromkeys(form.losses, "")))
    yield from after


def _by_pattern(path: Path, lines: Lines, pattern: str) -> Iterator[tuple[int, Fields]]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--pattern is not a regular expression: {error}.") from None
    if "loss" not in compiled.groupindex:
        raise UserError(f"--pattern has no group named loss. {PATTERN_HINT}")
    has_matched = False
    for number, line in _cleaned(lines):
        if fields := _match(compiled, line):
            has_matched = True
            yield number, fields
    if not has_matched:
        raise UserError(f"--pattern matches no line of {path}.")


def _match(pattern: re.Pattern[str], line: str) -> Fields | None:
    r"""Also finds a NaN where the pattern allows only digits, as `[\d.]+` does."""
    for word in NOT_FINITE.finditer(line):
        for digits in ("0.0000", "0.000000e+00", "0.000000E+00"):
            found = pattern.search(line[: word.start()] + digits + line[word.end() :])
            if found and found.start("loss") == word.start():
                return {k: v for k, v in found.groupdict().items() if v} | {"loss": "nan"}
    found = pattern.search(line)
    return {name: value for name, value in found.groupdict().items() if value} if found else None


def _merged(
    records: Iterable[tuple[int, Fields]], step: str | None
) -> Iterator[tuple[int, Fields]]:
    """Averages the lines that ranks or micro-batches print for one step, one after the other."""

    def key(record: tuple[int, Fields]) -> object:
        return record[1].get(step or "", record[0]), record[1].get("run")

    for _, lines in groupby(records, key):
        same = list(lines)
        fields = {name: value for _, each in same for name, value in each.items() if value}
        for name in fields.keys() - {step, "run"} if len(same) > 1 else ():
            with suppress(ValueError):  # the reader of the column says what is wrong with it
                values = [float(each[name]) for _, each in same if each.get(name)]
                fields[name] = str(sum(values) / len(values))
        yield same[0][0], same[0][1] | fields
