"""Turns loss logs into the runs of a sweep, for the report."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from repro.analysis.diagnosis import diagnose_log
from repro.analysis.runs import Run, grid_lr
from repro.errors import UserError
from repro.files.reading import format_suffix
from repro.files.tables import read_table
from repro.importers.log_columns import LogOptions
from repro.importers.log_files import find_logs
from repro.importers.log_verdicts import ask_for_lrs, judge_log, peak_lrs, with_peers
from repro.importers.loss_logs import LossLog, read_log_source
from repro.importers.results_table import REQUIRED, TableOptions
from repro.iterables import group
from repro.store.outcome import DIVERGED, UNCLEAR, Verdict
from repro.store.run_folder import find_runs

SEED = re.compile(r"(?i)(?<![a-z])seed[-_=]?(\d+)")
NUMBER = re.compile(r"(?i)((?<![a-z])lr[-_=]?)?(\d+(?:\.\d+)?(?:e-?\d+)?)")
# Logs whose last steps are within this share of each other had the same budget.
SAME_LENGTH = 0.02


class _Logged(NamedTuple):
    curve: str
    lr: float
    log: LossLog
    verdict: Verdict


def read_log_sweep(
    sources: Sequence[Path], table: TableOptions, options: LogOptions
) -> tuple[list[Run], list[str], list[Path]]:
    """Returns the runs of those sources that are logs, notes on them, and the other sources."""
    found = {source: _logs_in(source, table, options) for source in sources}
    logs = with_peers([log for own in found.values() for log in own])
    if len(logs) == len(sources) == 1:
        raise UserError(
            f"{sources[0]} reads as the log of one run, and a report needs several LRs. If it is a "
            "table of results, name its --lr-column and --final-loss-column."
        )
    lrs = peak_lrs(logs, options.lrs)
    if not all(lrs):
        raise UserError(f"{logs[lrs.index(0)].name} has no LR. {ask_for_lrs(logs)}.")
    logged = [*map(_Logged, _curve_names(logs, lrs), lrs, logs, map(judge_log, logs))]
    sound = [each for each in logged if each.verdict.name not in (DIVERGED, UNCLEAR)]
    runs, notes = [], list[str]()
    if len({each.log.final_loss is None for each in sound}) > 1:
        notes.append("Only some logs end in a validation, so their training losses are compared.")
        logged = [each._replace(log=replace(each.log, final_loss=None)) for each in logged]
    # Losses after different numbers of steps do not compete. A failed run shows no budget.
    ends = sorted((int(each.log.steps[-1]), each.curve) for each in sound or logged)
    lengths, longest = {curve: end for end, curve in ends}, ends[-1][0] if ends else 0
    has_panels = any(length < (1 - SAME_LENGTH) * longest for length in lengths.values())
    for curve in group(logged, lambda each: each.curve):
        length = lengths.get(curve[0].curve, longest)
        panel = {"panel": f"{length:,} steps"} if has_panels else {}
        runs += _runs(curve, length, panel, table, notes)
    return runs, notes, [source for source in sources if not found[source]]


def _logs_in(source: Path, table: TableOptions, options: LogOptions) -> list[LossLog]:
    """Returns nothing for a sweep's folder or a table of results."""
    if source.is_dir():
        is_logs = not find_runs(source) and find_logs(source)
        return read_log_source(source, options) if is_logs else []
    with suppress(UserError):
        columns = {name: table.columns.get(name, name) for name in REQUIRED}
        next(read_table(source, columns, REQUIRED, table.encoding, "", "", is_log=True), None)
        return []
    try:
        return read_log_source(source, options)
    except UserError:
        is_csv = format_suffix(source) in (".csv", ".tsv")
        if is_csv and options == LogOptions(encoding=table.encoding):
            return []  # the table's reader says which columns it needs
        raise


def _curve_names(logs: Sequence[LossLog], lrs: Sequence[float]) -> list[str]:
    """Logs are on one curve if their names differ only in the LR and the seed."""

    def without(lr: float, name: str) -> str:
        # Another number may equal the LR by chance, so one that is marked `lr` goes first.
        is_marked = any(mark for mark, _ in NUMBER.findall(name))

        def is_lr(found: re.Match[str]) -> bool:
            return bool(found[1]) if is_marked else math.isclose(float(found[2]), lr)

        return SEED.sub("", NUMBER.sub(lambda found: "" if is_lr(found) else found[0], name))

    # The folder that holds them all says nothing. A name need not be a path, so this compares text.
    start = os.path.commonprefix([log.name for log in logs]).rfind("/") + 1  # noqa: RUF071
    names = [without(lr, log.name[start:]) for log, lr in zip(logs, lrs, strict=True)]
    if len(set(zip(names, lrs, strict=True))) == len(set(names)):  # no name has two LRs
        return ["logs"] * len(logs)
    words = [re.findall(r"[^\W_]+(?:\.\d+)?", name) for name in names]
    for end in 0, -1:  # the words that all names start or end with say nothing
        while all(words) and len({own[end] for own in words}) == 1:
            for own in words:
                own.pop(end)
    short = [" ".join(own) or "logs" for own in words]
    return short if len(set(short)) == len(set(names)) else names


def _runs(
    curve: list[_Logged], length: int, panel: dict[str, str], table: TableOptions, notes: list[str]
) -> list[Run]:
    # The first loss is logged after some steps, in which the lowest LR has moved it least.
    first = float(min(curve, key=lambda each: each.lr).log.losses[0])
    init_loss = table.init_loss or (first if math.isfinite(first) else None)
    runs, seen = [], Counter[tuple[float, str]]()
    for name, lr, log, verdict in curve:
        seed = "".join(SEED.findall(log.name)[-1:])
        if (repeat := seen[lr, seed]) and not table.repeats:
            raise UserError(
                f"{log.name} has the same LR as another log of its curve. Put `seed1` and so on, "
                "or the setting, in their names, or pass --repeats if they are repeats."
            )
        seen[lr, seed] += 1
        seed += f" repeat {repeat + 1}" * bool(repeat)
        run = Run(
            log.name, str(log.path), {"norm.name": name, **panel}, grid_lr(lr),
            int(seed) if seed.isdecimal() else seed.strip(), init_loss=init_loss, lr_ties=[{}],
        )  # fmt: skip
        if verdict.name != DIVERGED and log.steps[-1] < (1 - SAME_LENGTH) * length:
            notes.append(
                f"{log.name} counts as missing: it ends at step {log.steps[-1]} of {length}."
            )
        elif verdict.name == UNCLEAR:
            notes.append(f"{log.name} counts as missing: {verdict.reason}.")
        else:
            run.status, run.verdict, run.final_loss = "finished", verdict, log.ending
            run.cause, run.evidence = diagnose_log(log.steps, log.losses, log.lrs, verdict)
        runs.append(run)
    return runs
