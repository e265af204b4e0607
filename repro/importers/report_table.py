"""Restores what a report's own runs.csv says beyond each run's LR and loss."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from repro.analysis.runs import Run
from repro.analysis.verdict import Verdict
from repro.iterables import group

# A table with all of these is taken to be ours.
OWN_COLUMNS = ("panel", "curve", "size", "verdict", "cause")
DETAIL_COLUMNS = ("run", "verdict_step", "max_attn_logit", "min_attn_entropy")
# Before a label that has the name of one of our columns.
LABEL_PREFIX = "label."
VERDICTS = ("stable", "spiked", "degraded", "diverged")

Cells = Mapping[str, str]


def restore(run: Run, cells: Cells, numbers: Mapping[str, float | None]) -> None:
    """Gives a run the file's verdict and details, since the logs behind them are not at hand."""
    run.name = cells.get("run") or run.name
    run.cause = cells["cause"]
    run.max_attn_logit, run.min_attn_entropy = (
        numbers["max_attn_logit"],
        numbers["min_attn_entropy"],
    )
    size, step = numbers["size"], numbers["verdict_step"]
    run.facts = {"own_table": True, "size": int(size) if size and size < 1e18 else None}
    if run.final_loss is not None and cells["verdict"] in VERDICTS:
        known = step is not None and step < 1e18
        run.verdict = Verdict(
            cells["verdict"], int(step or 0) if known else None, "as the file says"
        )


def stored_settings(rows: Sequence[tuple[Cells, Cells]]) -> list[dict[str, Any]]:
    """Returns each row's panel and labels, from its cells in our columns and in the others."""
    curves = group(rows, lambda row: (row[0]["panel"], row[0]["curve"]))
    panels = group(rows, lambda row: row[0]["panel"])

    def is_label(column: str) -> bool:
        """As against a column of remarks that someone added."""

        def constant_in(groups: list[list[tuple[Cells, Cells]]]) -> bool:
            return all(len({others[column] for _, others in same}) == 1 for same in groups)

        named = any(f"{column}=" in same[0][0]["curve"] for same in curves)
        return constant_in(curves) and ("." in column or named or constant_in(panels))

    columns = [column for column in rows[0][1] if is_label(column)]
    cells = {(c["panel"], c["norm"], *(others[key] for key in columns)) for c, others in rows}
    found = []
    for own, others in rows:
        settings: dict[str, Any] = {"panel": own["panel"]}
        if len(cells) < len(curves):  # labels are missing, so only names tell the curves apart
            settings["curve"] = own["curve"].removeprefix(own["norm"]).strip(", ")
        else:
            for column in columns:
                key = column.removeprefix(LABEL_PREFIX)
                if others[column] or f"{key}=" in own["curve"]:
                    settings[key] = _typed(others[column], key, own["curve"])
        found.append(settings)
    return found


def _typed(cell: str, key: str, curve: str) -> Any:
    """Restores a label's type.

    A CSV file has none, but the curve's name spells values as JSON does.
    """
    if not cell:
        return None if f"{key}=null" in curve else ""
    if cell.lower() in ("true", "false") and f"{key}={cell}" not in curve:
        return cell.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            if repr(kind(cell)) == cell or "." in key:
                return kind(cell)
    return cell
