"""Keeps rows of different settings from being averaged as the seeds of one curve."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from pathlib import Path

from repro.analysis.runs import Run
from repro.errors import UserError
from repro.files.tables import column_key
from repro.iterables import group
from repro.text import listed

# The words of a column that says where, when or by whom a run was made.
RECORDS = {
    "seed", "id", "run", "trial", "repeat", "rep", "replicate", "attempt", "index", "job", "host",
    "hostname", "node", "machine", "gpu", "device", "user", "date", "created", "updated", "at",
    "timestamp", "time", "runtime", "duration", "seconds", "minutes", "hours", "note", "notes",
    "comment", "comments", "remark", "remarks", "state", "status", "verdict", "cause", "name",
    "wall", "slurm", "wandb", "start", "end",
}  # fmt: skip
# A word of a column that may be measured. It may also be a setting, as `z_loss` is.
MEASURES = {
    "loss", "ppl", "perplexity", "bpb", "acc", "accuracy", "score", "norm", "logit", "entropy",
    "throughput", "mfu", "sec", "s", "time", "memory", "val", "eval", "test",
}  # fmt: skip

Others = Iterable[tuple[int, Mapping[str, str]]]
"""Each row's line, and its cells in the columns that no option names."""


def refuse_pooled_settings(
    path: Path, runs: Mapping[int, Run], others: Callable[[], Others], ignored: Collection[str]
) -> None:
    """Raises if an unnamed column may be a setting, and differs between rows that are averaged.

    `runs` go by their line.
    """
    curves = {line: tuple(run.settings.items()) for line, run in runs.items()}
    seeds = group(runs, lambda line: (curves[line], runs[line].seed))
    swept = {line: same[0] for same in seeds if len(same) > 1 for line in same}
    # A seed that has only one run says no more than a repeat does.
    cells = group(runs, lambda n: (curves[n], runs[n].lr, runs[n].seed if n in swept else None))
    repeats = {line: same[0] for same in cells if len(same) > 1 for line in same}
    columns = _between_repeats(repeats, others()) if repeats else []
    columns += [c for c in _between_seeds(swept, curves, others()) if c not in columns]
    skipped = set(map(column_key, ignored))
    columns = [c for c in columns if column_key(c) not in skipped and not _is_record(c)]
    if columns:
        raise UserError(
            f"{path}: rows of one curve and LR differ in {listed([*map(repr, columns)], 20)}, so "
            "they cannot be averaged as seeds. Name each such column: with --size-column, "
            "--tokens-column, --batch-column or --seed-column, with --by if it is another "
            "setting, or with --ignore-column if it is none or follows from the others."
        )


def _words(column: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()) or [""]


def _is_record(column: str) -> bool:
    """`job_id` and `data_seed` are. `model_id` and `batch_size_per_gpu` are not."""
    words = _words(column)
    return words[-1] == "seed" or (RECORDS.issuperset(words) and words != ["name"])


def _meaning(cell: str) -> float | str:
    """Makes 0.10 and 0,1 the same value."""
    text = cell.strip().casefold()
    try:
        return text if "nan" in text else float(text.replace(",", "."))
    except ValueError:
        return text


def _between_repeats(firsts: Mapping[int, int], others: Others) -> list[str]:
    """Returns the columns that differ within a repeated cell, except for names and measurements.

    `firsts` gives each repeated row the first line of its cell.
    """
    columns: dict[str, list[tuple[int, float | str]]] = defaultdict(list)
    for line, cells in others:
        for column, cell in cells.items() if line in firsts else ():
            columns[column].append((firsts[line], _meaning(cell)))
    found = []
    for column, pairs in columns.items():
        values = {value for _, value in pairs}
        is_name = len(values) == len(pairs) and all(isinstance(value, str) for value in values)
        is_measured = len(values) > len(pairs) / 2 and not MEASURES.isdisjoint(_words(column))
        if len(set(pairs)) > len(dict(pairs)) and not (is_name or is_measured):
            found.append(column)
    return found


def _between_seeds(
    firsts: Mapping[int, int], curves: Mapping[int, Hashable], others: Others
) -> list[str]:
    """Returns the columns that are fixed along each seed's LRs, but differ between a curve's seeds.

    `firsts` gives each row the first line of its curve and seed.
    """
    if len({curves[line] for line in firsts}) == len(set(firsts.values())):
        return []
    of_seed: dict[int, Mapping[str, str]] = {}
    of_curve: dict[Hashable, Mapping[str, str]] = {}
    within: dict[str, None] = {}
    between: dict[str, None] = {}
    for line, cells in (row for row in others if row[0] in firsts):
        for differing, first in (
            (within, of_seed.setdefault(firsts[line], cells)),
            (between, of_curve.setdefault(curves[line], cells)),
        ):
            for column, cell in cells.items():
                if column not in differing and _meaning(cell) != _meaning(first[column]):
                    differing[column] = None
    return [column for column in between if column not in within]
