"""Sorts runs into curves, and curves into panels whose losses can be compared."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from repro.analysis import cautions
from repro.analysis.curves import Curve, Difference, paired_difference, shared_lrs
from repro.analysis.degradation import with_degraded
from repro.analysis.grouping import align, by_curve, group, identity
from repro.analysis.naming import NAME_KEYS, SHAPE_KEYS, curve_name, listed, panel_title
from repro.analysis.naming import size_label as size_label
from repro.analysis.pairing import BASELINE_NORM as BASELINE_NORM
from repro.analysis.pairing import baseline_rank, twins
from repro.analysis.runs import Run
from repro.config.identity import panel_keys
from repro.errors import UserError

DEFAULT_MARGIN = 0.2
# From a Recorder, a table, and a report's own runs.csv.
OUTSIDE_SIZE_KEYS = ("model.size", "size", "panel")
# What may differ between the sizes of one setting.
SIZE_KEYS = (*SHAPE_KEYS, *OUTSIDE_SIZE_KEYS)
PANEL_KEYS = (*panel_keys(), *OUTSIDE_SIZE_KEYS)


@dataclass
class Panel:
    title: str
    size: int | None
    """That of its smallest curve."""
    curves: list[Curve]
    margin: float

    @cached_property
    def ceiling(self) -> float:
        """The highest loss that still counts as usable."""
        best = [curve.best_loss.mean for curve in self.curves if curve.best_loss]
        return min(best, default=0.0) + self.margin

    @cached_property
    def differences(self) -> list[Difference]:
        pairs = twins(self.curves, _swept_keys([curve.runs[0] for curve in self.curves]))
        # Where all runs diverged, the sensitivity is 0 and would look like a gain.
        found = (paired_difference(a, b) for a, b in pairs if a.best_lr and b.best_lr)
        return [difference for difference in found if difference]


@dataclass
class Study:
    panels: list[Panel]
    margin: float
    notes: list[str]

    @property
    def curves(self) -> list[Curve]:
        return [curve for panel in self.panels for curve in panel.curves]

    @property
    def runs(self) -> list[Run]:
        return [run for curve in self.curves for run in curve.runs]

    @property
    def size_lines(self) -> list[list[tuple[int, Curve]]]:
        """The curves of each setting by size. Empty unless some setting has several sizes."""

        def setting(point: tuple[int, Curve]) -> str:
            settings = point[1].runs[0].settings
            return identity(settings, sorted(settings.keys() - set(SIZE_KEYS)))

        points = [(c.size, c) for c in self.curves if c.size and c.has_sensitivity and c.best_lr]
        lines = group(sorted(points, key=lambda point: point[0]), setting)
        return lines if any(len(dict(line)) > 1 for line in lines) else []

    @property
    def size_lrs(self) -> list[float] | None:
        """The LRs on which sizes are compared: those that all have, if there are two or more."""
        return shared_lrs(curve for line in self.size_lines for _, curve in line)


def make_study(
    runs: list[Run],
    notes: Iterable[str] = (),
    margin: float = DEFAULT_MARGIN,
    panel_by: Sequence[str] = (),
) -> Study:
    """`panel_by` names more settings whose values each get a panel."""
    notes, splitting = list(notes), (*PANEL_KEYS, *panel_by)
    on_curves = by_curve(align(runs, splitting, notes))
    swept = _swept_keys([on_curve[0] for on_curve in on_curves])
    unknown = [key for key in panel_by if not any(key in c[0].settings for c in on_curves)]
    if unknown and all(run.folder for run in runs):  # a table's reader checks its own columns
        raise UserError(
            f"--panel-by: these runs have no setting {unknown[0]!r}. They differ in: "
            f"{listed(swept) or 'nothing but the norm, LR and seed'}."
        )
    keys = [key for key in swept if key in splitting]
    panels = [
        _panel(in_panel, swept, keys, panel_by, margin)
        for in_panel in group(on_curves, lambda on_curve: identity(on_curve[0].settings, keys))
    ]
    titles = Counter(panel.title for panel in panels)
    for panel in (panel for panel in panels if titles[panel.title] > 1):
        panel.title = f"{panel.title} from {panel.curves[0].runs[0].source}".strip()
    # A table keeps its own order: small, medium, large.
    panels.sort(key=lambda p: (p.size or 0, p.title if p.curves[0].runs[0].folder else ""))
    notes += [note for panel in panels for note in cautions.about_panel(panel.title, panel.curves)]
    study = Study(panels, margin, notes)
    notes += cautions.about_fallbacks(study.runs)
    if len({tuple(c.sensitivity_lrs) for line in study.size_lines for _, c in line}) > 1:
        shared = study.size_lrs
        notes.append(
            "The sizes have different LR grids, so their tables' sensitivities cannot be compared."
            + (f" The figure of sizes uses LR {cautions.lr_list(shared)}." if shared else "")
        )
    return study


def _panel(
    on_curves: list[list[Run]],
    swept: list[str],
    keys: list[str],
    panel_by: Sequence[str],
    margin: float,
) -> Panel:
    own_keys = _swept_keys([runs[0] for runs in on_curves])
    curves = [_curve(runs, swept, own_keys, margin) for runs in on_curves]
    curves.sort(key=lambda c: (baseline_rank(c), [*map(_order, c.labels.values())]))
    shared = shared_lrs(curves)
    curves = [replace(c, shared_lrs=shared) if c.has_sensitivity else c for c in curves]
    first, sizes = curves[0].runs[0], [curve.size for curve in curves if curve.size]
    if first.facts.get("own_table"):
        keys = ["panel", *(key for key in keys if key in panel_by)]
    return Panel(panel_title(first, sizes, keys), min(sizes, default=None), curves, margin)


def _curve(runs: list[Run], swept: list[str], own_keys: list[str], margin: float) -> Curve:
    settings = runs[0].settings
    labels = {key: settings.get(key) for key in swept if key not in NAME_KEYS}
    runs = with_degraded(sorted(runs, key=lambda run: (run.lr, _order(run.seed))), margin)
    return Curve(curve_name(runs[0], own_keys), {"norm": settings["norm.name"], **labels}, runs)


def _order(value: Any) -> tuple[int, float, str]:
    is_number = isinstance(value, int | float)
    return (0 if value is None else 1, value if is_number else 0, str(value))


def _swept_keys(runs: list[Run]) -> list[str]:
    """A variant's or a design's own keys count only where they vary under one name."""
    by_norm = group(runs, lambda run: run.settings["norm.name"])
    by_arch = group(runs, lambda run: run.settings.get("arch.name"))

    def varies(key: str) -> bool:
        groups = by_norm if key.startswith("norm.") else [runs]
        if key != "arch.name" and key.startswith(("arch.", "model.tie_embeddings")):
            groups = by_arch
        return any(len({identity(run.settings, [key]) for run in same}) > 1 for same in groups)

    return [key for key in {key: None for run in runs for key in run.settings} if varies(key)]
