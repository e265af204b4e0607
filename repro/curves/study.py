"""Sorts curves into panels whose losses compete, names them, and pairs each with a baseline."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from repro.analysis.margin import DEFAULT_MARGIN
from repro.analysis.names import override, swept_keys
from repro.analysis.runs import Run, read_folder
from repro.config.identity import CODE_KEYS, SIZE_FILES
from repro.curves.curve import Curve, Difference, paired_difference, pool_noise, shared_lrs
from repro.curves.grouping import sort_into_curves
from repro.curves.keys import PANEL_KEYS, SHAPE_KEYS, settings_key, size_free_key
from repro.curves.labels import VERSION, give_labels, versions
from repro.curves.notes import about_comparisons, about_fallbacks, lr_list
from repro.errors import UserError
from repro.importers.log_columns import LogOptions
from repro.importers.results_table import TableOptions, read_results
from repro.iterables import group
from repro.store.run_folder import RunFolder
from repro.text import listed, size_label

BASELINE_NORM, NO_NORM = "none", "no norm"
BASELINE_LABELS = (BASELINE_NORM, "baseline")

# These settings hold a ready-made name, not a value.
NAME_KEYS = ("panel", "curve")


@dataclass
class Panel:
    """Curves with the same model size, data and budget, so that their losses compete."""

    title: str
    size: int | None
    """That of its smallest curve."""
    curves: list[Curve]

    @property
    def margin(self) -> float:
        """Returns the largest of its curves' margins, which differ where little is gained."""
        return _margin(self.curves)

    @cached_property
    def ranked(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.is_ranked]

    @cached_property
    def differences(self) -> list[Difference]:
        pairs = baseline_pairs(self.ranked, _swept_keys([curve.runs[0] for curve in self.ranked]))
        # Where all runs diverged, the sensitivity is 0 and would look like a gain.
        found = (paired_difference(a, b) for a, b in pairs if a.best_lr and b.best_lr)
        return [difference for difference in found if difference]


@dataclass
class Study:
    """All the runs of a report, as panels of curves."""

    panels: list[Panel]
    notes: list[str]
    duplicates: list[Run] = field(default_factory=list)
    """Runs that are judged like the others, but count toward no curve's figures."""
    reading_notes: list[str] = field(default_factory=list)
    """Those of the notes that are about the runs themselves, and not about comparing curves."""

    @property
    def margin(self) -> float:
        return _margin(self.curves)

    @property
    def by_folder(self) -> dict[RunFolder, Run]:
        return {run.folder: run for run in (*self.runs, *self.duplicates) if run.folder}

    @property
    def curves(self) -> list[Curve]:
        return [curve for panel in self.panels for curve in panel.curves]

    @property
    def runs(self) -> list[Run]:
        return [run for curve in self.curves for run in curve.runs]

    @property
    def size_lines(self) -> list[list[tuple[int, Curve]]]:
        """Returns the curves of each setting by size.

        Empty unless some setting has several sizes.
        """
        points = [(c.size, c) for c in self.curves if c.size and c.has_sensitivity]
        lines = group(sorted(points, key=lambda p: p[0]), lambda p: size_free_key(p[1].runs[0]))
        return lines if any(len(dict(line)) > 1 for line in lines) else []

    @property
    def size_lrs(self) -> list[float] | None:
        """Returns the LRs that all sizes have, if there are two or more to compare them on."""
        return shared_lrs(curve for line in self.size_lines for _, curve in line)


def _margin(curves: Sequence[Curve]) -> float:
    learned = [curve for curve in curves if curve.has_learned] or curves
    return max((curve.margin for curve in learned), default=DEFAULT_MARGIN)


def make_study(
    runs: list[Run],
    notes: Iterable[str] = (),
    margin: float | None = None,
    panel_by: Sequence[str] = (),
    labels: Sequence[str] = (),
    noise: float | None = None,
) -> Study:
    """Sorts runs into curves and panels.

    `panel_by` names more settings whose values each get a panel. Each of `labels` is `NAME=LABEL`.
    `noise` is the standard deviation of a final loss over seeds, for a panel with only one.
    """
    notes, splitting = list(notes), (*PANEL_KEYS, *panel_by)
    curves = sort_into_curves(runs, margin, notes, splitting)
    on_curves = [[run for run in curve if not run.is_duplicate] for curve in curves]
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
        for in_panel in group(on_curves, lambda on_curve: settings_key(on_curve[0].settings, keys))
    ]
    titles = Counter(panel.title for panel in panels)
    for panel in (panel for panel in panels if titles[panel.title] > 1):
        panel.title = f"{panel.title} from {panel.curves[0].runs[0].source}".strip()
    # A table keeps its own order: small, medium, large.
    panels.sort(key=lambda p: (p.size or 0, p.title if p.curves[0].runs[0].folder else ""))
    study = Study(panels, notes, [r for curve in curves for r in curve if r.is_duplicate])
    _name_versions(panels)
    give_labels(study.curves, labels)
    for panel in panels:
        pool_noise(panel.curves, noise)
    fallbacks = list(about_fallbacks(study.runs))
    study.reading_notes = [*notes, *fallbacks]
    notes += [*about_comparisons([(p.title, p.curves, p.ranked) for p in panels]), *fallbacks]
    if len({tuple(c.lrs) for line in study.size_lines for _, c in line}) > 1:
        shared = study.size_lrs
        notes.append(
            "The sizes have different LR grids, so their tables' sensitivities cannot be compared."
            + (f" The figure of sizes uses LR {lr_list(shared)}." if shared else "")
        )
    return study


def _panel(
    on_curves: list[list[Run]],
    swept: list[str],
    keys: list[str],
    panel_by: Sequence[str],
    margin: float | None,
) -> Panel:
    own_keys = _swept_keys([runs[0] for runs in on_curves])
    curves = [_curve(runs, swept, own_keys, margin) for runs in on_curves]
    if len({curve.labels["norm"] for curve in curves}) > 1:
        for curve in (c for c in curves if c.labels["norm"] == BASELINE_NORM != c.name):
            # Beside other norms, its settings alone would not say that it has none.
            if "arch.factory" not in curve.runs[0].settings and not curve.name.startswith(NO_NORM):
                curve.name = f"{NO_NORM}, {curve.name}"
    curves.sort(key=lambda c: (baseline_rank(c), [*map(_order, c.labels.values())]))
    first, sizes = curves[0].runs[0], [curve.size for curve in curves if curve.size]
    if first.is_from_report:
        keys = ["panel", *(key for key in keys if key in panel_by)]
    return Panel(panel_title(first, sizes, keys), min(sizes, default=None), curves)


def _curve(runs: list[Run], swept: list[str], own_keys: list[str], margin: float | None) -> Curve:
    settings = runs[0].settings
    labels = {key: settings.get(key) for key in swept if key not in NAME_KEYS}
    runs = sorted(runs, key=lambda run: (run.lr, _order(run.seed)))
    labels = {"norm": settings["norm.name"], **labels}
    return Curve(curve_name(runs[0], own_keys), labels, runs, given_margin=margin)


def _order(value: Any) -> tuple[int, float, str]:
    is_number = isinstance(value, int | float)
    return (0 if value is None else 1, value if is_number else 0, str(value))


def _swept_keys(runs: list[Run]) -> list[str]:
    return swept_keys([run.settings for run in runs])


def baseline_rank(curve: Curve) -> int:
    """Sorts the curves without a norm first."""
    label = str(curve.labels["norm"]).casefold()
    return BASELINE_LABELS.index(label) if label in BASELINE_LABELS else len(BASELINE_LABELS)


def baseline_pairs(curves: Sequence[Curve], keys: Sequence[str]) -> Iterator[tuple[Curve, Curve]]:
    """Yields each curve that has a baseline, and that baseline. `keys` vary within the panel.

    The baseline is the first curve that differs in the variant alone or, failing that, the first of
    the same variant that differs in one other setting.
    """
    plain = [c.runs[0].settings for c in curves if c.labels["norm"] == curves[0].labels["norm"]]
    # A table's column that the baseline leaves blank is an argument of the other variants.
    others = [
        key
        for key in keys
        if not key.startswith("norm.") and any(settings.get(key) != "" for settings in plain)
    ]
    same_but_one = [["norm.name", *(key for key in keys if key != left)] for left in others]
    firsts: dict[tuple[int, str], Curve] = {}
    for curve in curves:
        found = [
            firsts.setdefault((index, settings_key(curve.runs[0].settings, same)), curve)
            for index, same in enumerate([others, *same_but_one])
        ]
        if baseline := next((other for other in found if other is not curve), None):
            yield curve, baseline


def describe(key: str, value: Any) -> str:
    """Writes a setting for a name. Code is told apart by its version."""
    if key in (*CODE_KEYS, SIZE_FILES):
        return ""
    if key in NAME_KEYS or (key == VERSION and isinstance(value, str)):
        return str(value or "")
    return f"no {override(key, '')[:-1]}" if value is None else override(key, value)


def joined_name(norm: str, parts: Iterable[str]) -> str:
    """Leaves out the norm `none` where anything else names the curve."""
    others = [*filter(None, parts)]
    return ", ".join(others if others and norm == BASELINE_NORM else filter(None, [norm, *others]))


def curve_name(run: Run, keys: Sequence[str]) -> str:
    parts = [describe(key, run.settings[key]) for key in keys if key in run.settings]
    factory = run.settings.get("arch.factory")
    return joined_name(run.settings["norm.name"], parts if any(parts) else [factory or ""])


def _name_versions(panels: Sequence[Panel]) -> None:
    """Adds its version to each curve that would otherwise share its name with other code."""
    found = versions([curve for panel in panels for curve in panel.curves])
    for panel in panels if found else ():
        for curve in panel.curves:
            curve.labels[VERSION] = found[curve]
        for same in group(panel.curves, lambda curve: curve.name):
            places = [panel.curves.index(curve) for curve in same] * (len(same) > 1)
            for at, curve in zip(
                places, sorted(same, key=lambda c: _order(found[c])), strict=False
            ):
                curve.name = joined_name(curve.name, [describe(VERSION, found[curve])])
                panel.curves[at] = curve


def panel_title(run: Run, sizes: Sequence[int], keys: Sequence[str]) -> str:
    """Names a panel.

    `sizes` are those of the panel's curves, and `keys` tell it from the other panels.
    """
    settings, parts = run.settings, []
    if "panel" in settings:
        keys = list(dict.fromkeys(["panel", *keys]))
    elif sizes and all(key in settings for key in SHAPE_KEYS):
        span = " to ".join(dict.fromkeys(map(size_label, (min(sizes), max(sizes)))))
        forms = {"model.width": "width {}", "model.depth": "depth {}", "model.heads": "{} heads"}
        # A user's model may ignore these, so they are shown only where they were swept.
        shown = (key for key in forms if key in keys or not run.facts.external)
        shape = ", ".join(forms[key].format(settings[key]) for key in shown)
        parts.append(f"{span} ({shape})" if shape else span)
        keys = [key for key in keys if key not in forms]
    for key in keys:
        if key == "corpus" and key in settings:
            parts.append(f"{run.facts.data or 'corpus'} {str(settings[key])[:6]}")
        elif key in settings:
            parts.append(describe(key, settings[key]))
    return ", ".join(filter(None, parts))


def load_study(
    sources: Sequence[Path],
    margin: float | None = None,
    options: TableOptions | None = None,
    labels: Sequence[str] = (),
    noise: float | None = None,
    logs: LogOptions | None = None,
) -> Study:
    """Reads sweep folders, loss logs and CSV files into one study."""
    from repro.curves.from_logs import read_log_sweep  # here, since it loads pandas

    options = options or TableOptions()
    sources = [*{path.resolve(): path for path in sources}.values()]
    if missing := [source for source in sources if not source.exists()]:
        raise UserError(f"{missing[0]} does not exist.")
    logs = logs or LogOptions(encoding=options.encoding)
    runs, notes, others = read_log_sweep(sources, options, logs)
    for source in others:
        found = read_folder(source) if source.is_dir() else read_results(source, options)
        runs += found[0]
        notes += found[1]
    return make_study(runs, notes, margin, options.panel_by, labels, noise)
