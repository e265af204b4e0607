"""Keeps a setting that follows the LR from splitting a curve."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from repro.analysis.runs import Run
from repro.config.identity import inverse_tie, proportional_tie
from repro.curves.keys import PANEL_KEYS, curve_key, settings_key
from repro.iterables import group
from repro.store.records import Ties
from repro.text import listed

# Fewer than this many values can rise with the LR by chance.
MIN_LRS_OF_A_TREND = 4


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
    """Reads ties from the values, for runs that recorded none.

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
