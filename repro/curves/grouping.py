"""Puts runs that belong on one curve there, and each of them once."""

import json
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from repro.analysis.runs import Run, departure_step
from repro.analysis.verdict import beside
from repro.config.identity import curve_settings
from repro.curves.curve import capped_loss
from repro.iterables import group
from repro.text import listed

# Fewer than this many values can rise with the LR by chance.
MIN_LRS_OF_A_TREND = 4
# More are a random search, in which one LR can be the rounding of another by chance.
MAX_LRS_OF_A_GRID = 100


def identity(settings: Mapping[str, Any], keys: Iterable[str] | None = None) -> str:
    """Equal where the values under `keys`, or under all keys, are."""
    chosen = sorted(settings) if keys is None else keys
    return json.dumps({key: settings[key] for key in chosen if settings.get(key) is not None})


def by_curve(runs: Iterable[Run]) -> list[list[Run]]:
    return group(runs, lambda run: identity(run.settings))


def align(runs: Sequence[Run], panel_keys: Sequence[str], notes: list[str]) -> list[Run]:
    """The runs that count, with equal settings where they share a curve."""
    # A runs.csv of the first release can have probe settings among its labels.
    runs = [
        replace(run, settings=curve_settings(run.settings)) if run.facts.get("own_table") else run
        for run in runs
    ]
    runs = _join_rounded_lrs(runs, notes)
    runs = _count_once(runs, notes)
    return _join_derived(runs, panel_keys, notes)


def _digits(lr: float) -> int:
    return len(Decimal(repr(lr)).normalize().as_tuple().digits)


def _is_rounding(short: float, long: float) -> bool:
    """A lone digit counts as three, since 0.01 and 0.012 are both LRs that people choose."""
    digits = 3 if _digits(short) == 1 else _digits(short)
    half_unit = 0.5 * 10.0 ** (math.floor(math.log10(long)) + 1 - digits)
    return digits < _digits(long) and abs(short - long) <= half_unit * (1 + 1e-9)


def _join_rounded_lrs(runs: list[Run], notes: list[str]) -> list[Run]:
    """A table's 0.000977 is the 0.0009766 of its other rows, unless one seed's curve has both."""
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
        cells = [{(identity(run.settings), run.seed) for run in at_lr[lr]} for lr in cluster]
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


def _count_once(runs: list[Run], notes: list[str]) -> list[Run]:
    """The same run in two sources makes the source a label; twice in one, it counts once."""

    def cell(run: Run) -> Hashable:
        return identity(run.settings), run.lr, run.seed

    def with_source(run: Run) -> Run:
        source = " ".join(map(str, filter(None, [run.source, run.settings.get("source")])))
        return replace(run, settings={**run.settings, "source": source})

    cells = group(runs, cell)
    if any(len({run.source for run in twins}) > 1 for twins in cells):
        cells = group(map(with_source, runs), cell)
    kept = [
        max(twins, key=lambda run: (run.status == "finished", run.max_attn_logit is not None))
        for twins in cells
    ]
    if doubled := [
        run.name for run, twins in zip(kept, cells, strict=True) if len({t.name for t in twins}) > 1
    ]:
        notes.append(
            f"{len(doubled)} run(s) are stored more than once, as a copy or with other probe "
            f"settings. Each counts once, from {listed(doubled, 3)}."
        )
    return kept


def _join_derived(runs: list[Run], panel_keys: Sequence[str], notes: list[str]) -> list[Run]:
    """Run folders hold only values, so a setting such as `min_lr: ${optim.lr}` is told by them.

    Runs go to the longest curve on offer, and on a tie to the one that keeps their values.
    """
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in panel_keys)
    laws = {key: law for key in keys if (law := _law(runs, key))}
    if not laws:
        return runs
    offers = []
    for derived in dict.fromkeys([(), *((key,) for key in laws), tuple(laws)]):
        versions = [
            run.settings | {key: laws[key][at] for key in derived if at in laws[key]}
            for at, run in enumerate(runs)
        ]
        for same in group(enumerate(versions), lambda version: identity(version[1])):
            offers.append((len({runs[at].lr for at, _ in same}), same))
    chosen: dict[int, dict[str, Any]] = {}
    for _, same in sorted(offers, key=lambda offer: -offer[0]):
        free = {at: settings for at, settings in same if at not in chosen}
        if len({runs[at].lr for at in free}) > 1:
            chosen |= free
    found = {
        f"{key} ({settings[key]})": None
        for at, settings in chosen.items()
        for key in laws
        if settings.get(key) != runs[at].settings.get(key)
    }
    if found:
        notes.append(f"What follows the LR does not split a curve: {listed(list(found))}.")
    return [replace(run, settings=chosen.get(at, run.settings)) for at, run in enumerate(runs)]


def _law(runs: list[Run], key: str) -> dict[int, str]:
    """The setting in terms of the LR, by the run's position. Empty if no two LRs agree on one."""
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
        {at: f"{value / lr:.4g} x LR" for at, (lr, value) in points.items()},
        {at: f"{value * lr:.4g} / LR" for at, (lr, value) in points.items()},
        key=reach,
    )
    pairs = sorted(set(points.values()))
    if len(pairs) >= MIN_LRS_OF_A_TREND and reach(best) < len(pairs):
        for sign, words in ((1, "rises with the LR"), (-1, "falls with the LR")):
            if all(a[0] < b[0] and sign * (b[1] - a[1]) > 0 for a, b in pairwise(pairs)):
                return dict.fromkeys(points, words)
    return best if reach(best) > 1 else {}


def with_degraded(runs: Sequence[Run], margin: float) -> list[Run]:
    """The runs of one curve, each judged beside the best one of its seed at a lower LR."""
    judged = list(runs)
    best: dict[int | str, tuple[float, Run]] = {}
    for _, same_lr in groupby(sorted(enumerate(runs), key=lambda x: x[1].lr), lambda x: x[1].lr):
        at_lr = [(i, run, run.final_loss) for i, run in same_lr if run.final_loss is not None]
        for index, run, loss in at_lr:
            if run.verdict and run.seed in best:
                lowest, better = best[run.seed]
                departure = partial(departure_step, run, better, margin)
                where = f"at LR {better.lr:g}"
                verdict = beside(run.verdict, loss, lowest, where, margin, departure)
                if verdict is not run.verdict:
                    judged[index] = replace(run)
                    judged[index].set_verdict(verdict)
        for _, run, loss in at_lr:
            capped = math.inf if run.init_loss is None else capped_loss(loss, run.init_loss)
            if capped < best.get(run.seed, (math.inf,))[0]:
                best[run.seed] = capped, run
    return judged
