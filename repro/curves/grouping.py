"""Sorts runs into curves, so that each can be judged beside the others of its curve.

Every command gets its verdicts here, so that none can disagree with the report.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal

from repro.analysis.degraded import with_degraded
from repro.analysis.runs import Run, read_run, read_runs
from repro.curves.keys import PANEL_KEYS, curve_key
from repro.curves.ties import apply_ties
from repro.iterables import group
from repro.store.run_folder import RunFolder
from repro.store.sweep_record import read_headers
from repro.text import listed

# More are a random search, in which one LR can be the rounding of another by chance.
MAX_LRS_OF_A_GRID = 100


def sort_into_curves(
    runs: Sequence[Run],
    margin: float | None,
    notes: list[str],
    panel_keys: Sequence[str] = PANEL_KEYS,
) -> list[list[Run]]:
    """Returns each curve's runs, with their final verdicts. Duplicates are marked, not dropped."""
    placed = _with_sources(apply_ties(_join_rounded_lrs(list(runs), notes), notes, panel_keys))
    return with_degraded(_mark_duplicates(group(placed, curve_key), notes), margin)


class CurveIndex:
    """Knows from the headers alone which of a sweep's runs share a curve and a seed.

    So one run gets the verdict that the report would give it, without reading every log.
    """

    def __init__(self, folders: Iterable[RunFolder]) -> None:
        runs = [Run.from_header(f, header) for f, header in read_headers(folders).items() if header]
        self._curves: dict[RunFolder | None, list[list[Run]]] = defaultdict(list)
        self._lrs = {run.folder: run.lr for run in runs}
        for curve in group(apply_ties(runs, []), lambda run: (curve_key(run), run.seed)):
            for run in curve:
                self._curves[run.folder].append(curve)

    def neighbours(self, folder: RunFolder) -> list[RunFolder]:
        """Returns the other runs of its curve and seed."""
        found = (run.folder for curve in self._curves[folder] for run in curve)
        return [other for other in dict.fromkeys(found) if other and other != folder]

    def at_lower_lrs(self, folder: RunFolder) -> list[RunFolder]:
        return [other for other in self.neighbours(folder) if self._lrs[other] < self._lrs[folder]]

    def judge(self, folder: RunFolder, margin: float | None, notes: list[str]) -> Run:
        read = {other: read_run(other, "", notes) for other in (folder, *self.at_lower_lrs(folder))}
        curves = [[read[r.folder] for r in c if r.folder in read] for c in self._curves[folder]]
        judged = with_degraded(_mark_duplicates(curves, []), margin)
        return next((run for c in judged for run in c if run.folder == folder), read[folder])


def judge_folders(
    folders: Sequence[RunFolder], margin: float | None, notes: list[str]
) -> dict[RunFolder | None, Run]:
    """Judges a whole sweep, or one run beside its sweep. Runs without a header are left out."""
    if len(folders) == 1 and folders[0].header():
        (folder,) = folders
        return {folder: CurveIndex(folder.siblings()).judge(folder, margin, notes)}
    runs, of_reading = read_runs(folders, "")
    notes += of_reading
    return {run.folder: run for curve in sort_into_curves(runs, margin, []) for run in curve}


def _with_sources(runs: list[Run]) -> list[Run]:
    """Makes the source a label, if the same run is found in two sources."""
    cells = group(runs, lambda run: (curve_key(run), run.lr, run.seed))
    if all(len({run.source for run in same}) == 1 for same in cells):
        return runs

    def label(run: Run) -> str:
        return " ".join(map(str, filter(None, [run.source, run.settings.get("source")])))

    return [replace(run, settings={**run.settings, "source": label(run)}) for run in runs]


def _mark_duplicates(curves: Sequence[Sequence[Run]], notes: list[str]) -> list[list[Run]]:
    """Lets one run count for each LR and seed: if possible, a finished one with probes."""
    marked, doubled = [], []
    for curve in curves:
        runs = []
        for same in group(curve, lambda run: (run.lr, run.seed)):
            kept = max(same, key=lambda r: (r.is_finished, r.max_attn_logit is not None))
            runs += [kept, *(replace(run, is_duplicate=True) for run in same if run is not kept)]
            doubled += [kept.name] if len({run.name for run in same}) > 1 else []
        marked.append(runs)
    if doubled:
        notes.append(
            f"{len(doubled)} run(s) are stored more than once, as a copy or with other probe "
            f"settings. Each counts once, from {listed(doubled, 3)}."
        )
    return marked


def _join_rounded_lrs(runs: list[Run], notes: list[str]) -> list[Run]:
    """Reads a table's 0.000977 as the 0.0009766 of its other rows, unless one seed has both."""
    at_lr = {same[0].lr: same for same in group(runs, lambda run: run.lr)}
    if len(at_lr) > MAX_LRS_OF_A_GRID:
        return runs
    clusters: list[list[float]] = []
    for lr in sorted(at_lr):
        if clusters and (_is_rounding(lr, clusters[-1][-1]) or _is_rounding(clusters[-1][-1], lr)):
            clusters[-1].append(lr)
        else:
            clusters.append([lr])
    exact: dict[float, float] = {}
    for cluster in (cluster for cluster in clusters if len(cluster) > 1):
        longest = max(cluster, key=_digits)
        rounded = [lr for lr in cluster if lr != longest]
        cells = [{(curve_key(run), run.seed) for run in at_lr[lr]} for lr in cluster]
        if (
            all(_is_rounding(lr, longest) for lr in rounded)
            and all(run.folder is None for lr in rounded for run in at_lr[lr])
            and sum(map(len, cells)) == len(set().union(*cells))
        ):
            exact |= dict.fromkeys(rounded, longest)
    if exact:
        pairs = [f"{short:g} as {long:g}" for short, long in exact.items()]
        notes.append(f"LRs that differ only by rounding are read as one: {listed(pairs)}.")
    return [replace(run, lr=exact[run.lr]) if run.lr in exact else run for run in runs]


def _is_rounding(short: float, long: float) -> bool:
    """Tells whether `short` is `long` with fewer digits.

    A lone digit counts as three, since 0.01 and 0.012 are both LRs that people choose.
    """
    digits = 3 if _digits(short) == 1 else _digits(short)
    half_unit = 0.5 * 10.0 ** (math.floor(math.log10(long)) + 1 - digits)
    return digits < _digits(long) and abs(short - long) <= half_unit * (1 + 1e-9)


def _digits(lr: float) -> int:
    return len(Decimal(repr(lr)).normalize().as_tuple().digits)
