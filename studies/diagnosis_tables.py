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
        f"by themselves, on held-out seeds, with a median lead of {_lead(failures)} steps over the "
        f"loss. It raises a false alarm in {_share(healthy, _is_flagged)} healthy runs."
    )
    results = [["true cause", "size", "runs", "proven", "named", "median lead", "lead known in"]]
    for (cause, size), group in _grouped(rows, "recipe", "model").items():
        tried = [row for row in group if row["arm"] == "failing"]
        proven = [row for row in tried if row["truth"] == cause]
        counts = map(str, (len(tried), len(proven), sum(map(_is_right, proven))))
        results.append([f"`{cause}`", size, *counts, _lead(proven), str(len(_leads(proven)))])

    rules: dict[str, Callable[[Record], bool]] = {
        "our verdict or cause": _is_flagged,
        "our verdict": lambda row: row["verdict"] != "stable",
        "our verdict, each run alone": lambda row: row["verdict_alone"] != "stable",
        "OLMo-core": lambda row: row["olmo_alarms"] > 0,
        "ZClip": lambda row: row["zclip_alarms"] > 0,
    }
    groups = {
        f"`{cause}`": [row for row in failures if row["truth"] == cause] for cause in RECIPES
    } | {
        f"healthy: `{RECIPES[cause].arms[arm]}`": group
        for (cause, arm), group in _grouped(healthy, "recipe", "arm").items()
        if arm != "failing"
    }
    groups["all healthy runs"] = healthy
    peers = [["runs flagged by", *rules]]
    peers += [[name, *(_share(group, r) for r in rules.values())] for name, group in groups.items()]
    return {
        "diagnosis-score": score,
        "diagnosis-natural": f"{score}\n\n{markdown_table(results)}",
        "diagnosis-peers": markdown_table(peers),
    }


def planted(rows: list[Record]) -> dict[str, str]:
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
    confusion = [["planted \\ named", *(f"`{c}`" if c else "nothing" for c in columns)]]
    confusion += [
        [f"`{p}`" if p else "healthy", *(str(named[p, c]) for c in columns)] for p in [*causes, ""]
    ]
    right, alarms = sum(named[c, c] for c in causes), len(arm("healthy")) - named["", ""]
    cures = [
        [
            "cause",
            "planted with",
            "sign with the suggested cure",
            "sign with QK-norm",
            "mean loss, planted and cured",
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
        f"The diagnosis names the right cause in {right} of {len(arm('planted'))} planted runs, "
        f"and raises {alarms} false alarm(s) in {len(arm('healthy'))} healthy ones."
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


def _leads(rows: list[Record]) -> list[int]:
    return [row["lead"] for row in rows if _is_right(row) and row["lead"] is not None]


def _lead(rows: list[Record]) -> str:
    return f"{median(leads):g}" if (leads := _leads(rows)) else "no"


def _share(rows: list[Record], counts: Callable[[Record], bool]) -> str:
    return f"{sum(map(counts, rows))} of {len(rows)}"


def _grouped(rows: list[Record], *keys: str) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups
