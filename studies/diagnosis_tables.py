"""The diagnosis benchmark's rows as Markdown, by the name of the block that shows each table."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean, median

from repro.store.records import Record
from studies.injected_faults import PLANTS
from studies.natural_failures import RECIPES
from studies.normed_failures import REFERENCE
from studies.publishing import markdown_table


def natural(rows: list[Record]) -> dict[str, str]:
    failures = [row for row in rows if row["truth"] in RECIPES]
    healthy = [row for row in rows if row["truth"] == "healthy"]
    score = (
        f"The diagnosis names the right cause in {_share(failures, _is_right)} failures that arose "
        f"by themselves, on held-out seeds. It raises a false alarm in "
        f"{_share(healthy, _is_flagged)} healthy runs."
    )
    results = [["true cause", "size", "runs", "proven", "named", "median lead, in steps"]]
    for (cause, size), group in _grouped(rows, "recipe", "model").items():
        tried = [row for row in group if row["arm"] == "failing"]
        proven = [row for row in tried if row["truth"] == cause]
        counts = map(str, (len(tried), len(proven), sum(map(_is_right, proven))))
        results.append([f"`{cause}`", size, *counts, _lead(proven)])
    return {"diagnosis-score": score, "diagnosis-natural": f"{score}\n\n{markdown_table(results)}"}


def injected(rows: list[Record]) -> dict[str, str]:
    causes = list(PLANTS)

    def arm(name: str, cause: str | None = None) -> list[Record]:
        return [row for row in rows if row["arm"] == name and cause in (None, row["planted"])]

    def showing(trials: list[Record]) -> str:
        shown = sum(row["planted"] in row["signs"].split() for row in trials)
        return f"{shown} of {len(trials)}" if trials else ""

    def mean_loss(trials: list[Record]) -> str:
        return f"{fmean(row['final_loss'] for row in trials):.2f}"

    named = Counter((row["planted"], row["cause"]) for row in arm("planted") + arm("healthy"))
    columns = [*causes, "unknown", ""]
    confusion = [["injected \\ named", *(f"`{c}`" if c else "nothing" for c in columns)]]
    confusion += [
        [f"`{p}`" if p else "healthy", *(str(named[p, c]) for c in columns)] for p in [*causes, ""]
    ]
    right, alarms = sum(named[c, c] for c in causes), len(arm("healthy")) - named["", ""]
    cures = [
        [
            "cause",
            "injected with",
            "sign with the suggested cure",
            "sign with QK-norm",
            "mean loss, injected and cured",
        ]
    ]
    cures += [
        [
            f"`{c}`",
            f"`{PLANTS[c]}`",
            showing(arm("cured", c)),
            showing(arm("qk_norm", c)) or "(the cure)",
            f"{mean_loss(arm('planted', c))}, {mean_loss(arm('cured', c))}",
        ]
        for c in causes
    ]
    score = (
        f"The diagnosis names the right cause in {right} of {len(arm('planted'))} injected "
        f"faults, and raises a false alarm in {alarms} of {len(arm('healthy'))} healthy runs."
    )
    return {"diagnosis": f"{score}\n\n{markdown_table(confusion)}\n\n{markdown_table(cures)}"}


def normed(rows: list[Record]) -> dict[str, str]:
    groups = {change: group for (change,), group in _grouped(rows, "change").items()}
    losses = {change: fmean(row["final_loss"] for row in group) for change, group in groups.items()}
    peaks = ("peak_logit", "peak_activation_rms")
    lines = [
        ["change", "mean loss", "gap closed", "attention's sign", "peak logit", "peak residual RMS"]
    ]
    lines += [
        [
            f"`{change}`" if change else "none",
            f"{losses[change]:.2f}",
            f"{(losses[''] - losses[change]) / (losses[''] - losses[REFERENCE]):.0%}",
            _share(group, lambda row: row["attention_sign"]),
            *(f"{max(row[k] for row in group):,.0f}" for k in peaks),
        ]
        for change, group in groups.items()
    ]
    return {"diagnosis-normed": markdown_table(lines)}


def _is_right(row: Record) -> bool:
    return bool(row["cause"] == row["truth"])


def _is_flagged(row: Record) -> bool:
    return bool(row["cause"] or row["verdict"] != "stable")


def _lead(rows: list[Record]) -> str:
    leads = [row["lead"] for row in rows if _is_right(row) and row["lead"] is not None]
    return f"{median(leads):g}" if leads else ""


def _share(rows: list[Record], counts: Callable[[Record], bool]) -> str:
    return f"{sum(map(counts, rows))} of {len(rows)}"


def _grouped(rows: list[Record], *keys: str) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups
