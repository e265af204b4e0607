"""Sorts runs into curves, and gives each the verdict that takes its whole curve.

Every command gets its verdicts here, so that none can disagree with the report.
"""

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any

from repro.analysis.runs import Run, departure_step, read_run, read_runs
from repro.analysis.verdict import degraded_if_worse
from repro.config.identity import inverse_tie, keys_with, panel_keys, proportional_tie
from repro.config.schema import Role
from repro.curves.curve import capped_loss
from repro.iterables import group
from repro.store.records import Ties
from repro.store.run_folder import RunFolder
from repro.text import listed

SHAPE_KEYS = keys_with(Role.SIZE)
# From a Recorder, a table, and a report's own runs.csv.
OUTSIDE_SIZE_KEYS = ("model.size", "size", "panel")
# What may differ between the sizes of one setting.
SIZE_KEYS = (*SHAPE_KEYS, *OUTSIDE_SIZE_KEYS)
PANEL_KEYS = (*panel_keys(), *OUTSIDE_SIZE_KEYS)

# More are a random search, in which one LR can be the rounding of another by chance.
MAX_LRS_OF_A_GRID = 100

# Fewer than this many values can rise with the LR by chance.
MIN_LRS_OF_A_TREND = 4


def settings_key(settings: Mapping[str, Any], keys: Iterable[str] | None = None) -> str:
    """Returns a key that is equal where the values under `keys`, or under all keys, are."""
    chosen = sorted(settings) if keys is None else keys
    return json.dumps({key: settings[key] for key in chosen if settings.get(key) is not None})


def curve_key(run: Run) -> str:
    """Returns a key that is equal for the runs of one curve, once `apply_ties` has seen them."""
    return settings_key(run.settings)


def size_free_key(run: Run) -> str:
    """Returns a key that is equal for the curves of one setting at different model sizes."""
    return settings_key(run.settings, sorted(run.settings.keys() - set(SIZE_KEYS)))


def sort_into_curves(
    runs: Sequence[Run], margin: float, notes: list[str], panel_keys: Sequence[str] = PANEL_KEYS
) -> list[list[Run]]:
    """Returns each curve's runs, with their final verdicts. Duplicates are marked, not dropped."""
    placed = _with_sources(apply_ties(_join_rounded_lrs(list(runs), notes), notes, panel_keys))
    return with_degraded(_mark_duplicates(group(placed, curve_key), notes), margin)


class CurveIndex:
    """Knows from the headers alone which of a sweep's runs share a curve and a seed.

    So one run gets the verdict that the report would give it, without reading every log.
    """

    def __init__(self, folders: Iterable[RunFolder]) -> None:
        runs = [Run.from_header(f, header) for f in folders if (header := f.header())]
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

    def judge(self, folder: RunFolder, margin: float, notes: list[str]) -> Run:
        read = {other: read_run(other, "", notes) for other in (folder, *self.at_lower_lrs(folder))}
        curves = [[read[r.folder] for r in c if r.folder in read] for c in self._curves[folder]]
        judged = with_degraded(_mark_duplicates(curves, []), margin)
        return next((run for c in judged for run in c if run.folder == folder), read[folder])


def judge_folders(
    folders: Sequence[RunFolder], margin: float, notes: list[str]
) -> dict[RunFolder | None, Run]:
    """Judges a whole sweep, or one run beside its sweep. Runs without a header are left out."""
    if len(folders) == 1 and folders[0].header():
        (folder,) = folders
        return {folder: CurveIndex(folder.siblings()).judge(folder, margin, notes)}
    runs, of_reading = read_runs(folders, "")
    notes += of_reading
    return {run.folder: run for curve in sort_into_curves(runs, margin, []) for run in curve}


def with_degraded(curves: Sequence[Sequence[Run]], margin: float) -> list[list[Run]]:
    """Marks each run that ends `margin` above the best run of its curve and seed at a lower LR."""
    # A run on two curves has one verdict, from the better of its two rivals.
    rivals: dict[Hashable, list[Run]] = defaultdict(list)
    for curve in curves:
        for run, rival in _best_at_lower_lrs(curve):
            rivals[run.folder or id(run)].append(rival)

    def judged(run: Run) -> Run:
        found = rivals[run.folder or id(run)]
        if not found or run.verdict is None or run.final_loss is None:
            return run
        best = min(found, key=_rank)
        departure, where = partial(departure_step, run, best, margin), f"at LR {best.lr:g}"
        verdict = degraded_if_worse(
            run.verdict, run.final_loss, _rank(best)[0], where, margin, departure
        )
        if verdict is not run.verdict:
            run = replace(run)
            run.set_verdict(verdict)
        return run

    return [[judged(run) for run in curve] for curve in curves]


def _best_at_lower_lrs(curve: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Pairs each run with the best one of its seed at a lower LR, if there is one."""
    best: dict[int | str, Run] = {}
    for at_lr in group(sorted(curve, key=lambda run: run.lr), lambda run: run.lr):
        yield from ((run, best[run.seed]) for run in at_lr if run.seed in best)
        for run in at_lr:
            if not run.is_duplicate:
                best[run.seed] = min(run, best.get(run.seed, run), key=_rank)


def _rank(run: Run) -> tuple[float, float]:
    """Orders runs by their capped loss, and then by LR. One without a result comes last."""
    if run.final_loss is None:
        return math.inf, run.lr
    return capped_loss(run.final_loss, run.init_loss), run.lr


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
            kept = max(same, key=lambda r: (r.status == "finished", r.max_attn_logit is not None))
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


def apply_ties(
    runs: Sequence[Run], notes: list[str], panel_keys: Sequence[str] = PANEL_KEYS
) -> list[Run]:
    """Replaces the value of each tied setting by its tie, such as "0.1 x LR".

    A run that two sweeps asked for in different ways lies on both curves, so it comes out twice.
    """
    placed: list[tuple[Run, Ties | None]] = []
    for run in runs:
        placed += [(run, ties) for ties in run.lr_ties] if run.lr_ties else [(run, None)]
    inferred = _infer_ties(placed, panel_keys) if not all(run.lr_ties for run in runs) else {}
    copies, named = [], dict[str, None]()
    for at, (run, recorded) in enumerate(placed):
        ties = inferred.get(at, {}) if recorded is None else recorded
        ties = {key: tie for key, tie in ties.items() if key in run.settings.keys() - {*panel_keys}}
        named |= dict.fromkeys(f"{key} ({tie})" for key, tie in ties.items())
        copies.append(replace(run, settings=run.settings | ties))
    if named:
        notes.append(f"What follows the LR does not split a curve: {listed(list(named))}.")
    return _without_lone_copies(copies) if len(copies) > len(runs) else copies


def _without_lone_copies(copies: list[Run]) -> list[Run]:
    """Takes a run off a curve that has no other LR, unless it has no other curve."""
    lrs = {curve_key(curve[0]): {run.lr for run in curve} for curve in group(copies, curve_key)}
    kept = []
    for same in group(copies, lambda run: run.folder or id(run)):
        kept += [run for run in same if len(lrs[curve_key(run)]) > 1] or same[-1:]
    return kept


def _infer_ties(
    placed: list[tuple[Run, Ties | None]], panel_keys: Sequence[str]
) -> dict[int, Ties]:
    """Reads ties from the values, for runs that recorded none, as those before 0.3.0.

    Each such run goes to the longest curve that it can join. Between equals it keeps its values.
    """
    runs = [run for run, _ in placed]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in panel_keys)
    laws = {key: law for key in keys if (law := _law(runs, key))}
    offers = []
    for tried in dict.fromkeys([(), *((key,) for key in laws), tuple(laws)]):
        each = [
            {key: laws[key][at] for key in tried if at in laws[key]} if ties is None else ties
            for at, (_, ties) in enumerate(placed)
        ]
        for same in group(enumerate(each), lambda x: settings_key(runs[x[0]].settings | x[1])):
            offers.append((len({runs[at].lr for at, _ in same}), same))
    chosen: dict[int, Ties] = {}
    for _, same in sorted(offers, key=lambda offer: -offer[0]):
        free = {at: ties for at, ties in same if at not in chosen or placed[at][1] is not None}
        if len({runs[at].lr for at in free}) > 1:
            chosen |= free
    return chosen


def _law(runs: list[Run], key: str) -> dict[int, str]:
    """Expresses a setting in terms of the LR, by the run's position.

    Empty if no two LRs agree on a form.
    """
    points = {
        at: (run.lr, value)
        for at, run in enumerate(runs)
        if type(value := run.settings.get(key)) in (int, float) and value
    }
    if len({value for _, value in points.values()}) < 2:
        return {}

    def reach(law: dict[int, str]) -> int:
        return max(len({points[at][0] for at in same}) for same in group(law, law.get))

    best = max(
        {at: proportional_tie(value, lr) for at, (lr, value) in points.items()},
        {at: inverse_tie(value, lr) for at, (lr, value) in points.items()},
        key=reach,
    )
    pairs = sorted(set(points.values()))
    if len(pairs) >= MIN_LRS_OF_A_TREND and reach(best) < len(pairs):
        for sign, words in ((1, "rises with the LR"), (-1, "falls with the LR")):
            if all(a[0] < b[0] and sign * (b[1] - a[1]) > 0 for a, b in pairwise(pairs)):
                return dict.fromkeys(points, words)
    return best if reach(best) > 1 else {}
