"""Reads a CSV file of results: anyone's, or a report's own runs.csv. See docs/reports.md."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from repro.analysis.runs import Run, grid_lr
from repro.analysis.verdict import decide
from repro.config.identity import curve_settings
from repro.errors import UserError
from repro.files.tables import Row, column_key, is_summary_label, read_numbers, read_table
from repro.files.writing import unescape_cell
from repro.importers.pooling import refuse_pooled_settings
from repro.iterables import group
from repro.store.outcome import DEGRADED, DIVERGED, SPIKED, STABLE, CauseName, Verdict, VerdictName
from repro.store.records import Facts
from repro.text import listed, parse_size

VERDICTS = (STABLE, SPIKED, DEGRADED, DIVERGED)

BLANKS = ("diverged", "missing")
MAX_ROWS = 100_000
REQUIRED = ("lr", "final_loss")
BUDGET = ("tokens", "batch")
OPTIONAL = ("norm", "init_loss", "seed", "status", "size", *BUDGET)
FINISHED = {
    "", "finished", "complete", "completed", "done", "ok", "success", "successful", "succeeded",
    *VERDICTS,
}  # fmt: skip
UNFINISHED = {
    "failed", "fail", "crashed", "error", "killed", "cancelled", "canceled", "timeout", "pruned",
    "preempted", "interrupted", "running", "pending", "waiting", "scheduled", "unfinished",
    "missing",
}  # fmt: skip

# A table with all of these is taken to be ours.
OWN_COLUMNS = ("panel", "curve", "size", "verdict", "cause")
# Not `tokens` and `batch`, which are labels in a report of a table that has those columns.
OWN_BUDGET = {"tokens": "run_tokens", "batch": "run_batch"}
DETAIL_NUMBERS = ("verdict_step", "max_attn_logit", "min_attn_entropy", *OWN_BUDGET.values())
DETAIL_COLUMNS = ("run", "at_risk", "torch", "in_search", *DETAIL_NUMBERS)
# Before a label that has the name of one of our columns.
LABEL_PREFIX = "label."

Cells = Mapping[str, str]


@dataclass(frozen=True)
class TableOptions:
    columns: dict[str, str] = field(default_factory=dict)
    """The file's names for those in REQUIRED and OPTIONAL, where they differ. "" ignores one."""
    by: Sequence[str] = ()
    """More columns that tell curves apart."""
    init_loss: float | None = None
    repeats: bool = False
    encoding: str | None = None
    panel_by: Sequence[str] = ()
    """Columns, or a folder's settings, whose values each get a panel."""
    ignored: Sequence[str] = ()
    """Columns that may differ between the seeds of a curve."""
    blank: str | None = None
    """What a run with an empty loss is, of BLANKS."""


def read_results(path: Path, options: TableOptions) -> tuple[list[Run], list[str]]:
    """Returns the runs, and notes on what had to be assumed."""
    notes: list[str] = []
    read = _reader(path, options)
    rows = _rows(path, read, notes)
    is_own = _is_own(rows[0])
    names = ["lr", "final_loss", "init_loss"]
    names += ["size", *DETAIL_NUMBERS] if is_own else []
    numbers = {name: read_numbers(path, rows, name) for name in names}
    cells = [{name: _text(cell, is_own) for name, cell in row.cells.items()} for row in rows]
    if is_own:
        others = [{_text(k, True): _text(v, True) for k, v in row.others.items()} for row in rows]
        settings = _own_settings(list(zip(cells, others, strict=True)))
    else:
        for column in ("size", *BUDGET):
            _read_thousands_points(path, cells, column)
        _unify_spellings(path, cells, notes)
        settings = [{"size": own["size"]} if "size" in own else {} for own in cells]

    runs = []
    for at, (row, own) in enumerate(zip(rows, cells, strict=True)):
        values = {name: column[at] for name, column in numbers.items()}
        run = _run(path, row.line, own, values)
        run.settings |= settings[at]
        run.settings |= {key.removeprefix("by "): own[key] for key in own if key.startswith("by ")}
        if is_own:
            _restore_own(run, own, values)
            # Without our own columns for the budget, any that someone added count.
            for axis in (axis for axis in BUDGET if OWN_BUDGET[axis] not in own):
                _set_count(
                    run, axis, parse_size(row.others.get(options.columns.get(axis, axis), ""))
                )
            run.settings = curve_settings(run.settings)  # a probe's setting makes no curve
        runs.append(run)

    if not is_own:
        _read_budgets(path, runs, cells, options)
        _refuse_pooling(path, runs, rows, read, options)
    _number_repeats(path, runs, rows, options.repeats)
    if not is_own:
        _settle_blanks(path, runs, cells, options.blank)
    notes += _status_notes(path, runs)
    notes += _fill_init_losses(path, runs, options.init_loss)
    for run in runs:
        if run.final_loss is not None and run.verdict is None:
            run.verdict = decide(init_loss=run.init_loss, final_loss=run.final_loss)
    return runs, list(dict.fromkeys(notes))


def _reader(path: Path, options: TableOptions) -> Callable[..., Iterator[Row]]:
    names = (*REQUIRED, *OPTIONAL, *OWN_COLUMNS, *DETAIL_COLUMNS)
    columns = {name: name for name in names} | {"state": "state", **options.columns}
    if columns["status"] != "status":
        del columns["state"]
    named = {column_key(name) for name in (*options.by, *options.panel_by)}
    for axis in BUDGET:
        if column_key(columns[axis]) in named:  # then each value is a setting of its own
            columns[axis] = ""
        elif axis in named and columns[axis]:
            raise UserError(
                f"The columns {axis!r} and {columns[axis]!r} would both be called {axis}. Rename "
                f"the column {axis!r}."
            )
    # The size column splits the panels in any case.
    extra = {
        f"by {name}" if column_key(name) != column_key(columns["size"]) else "size": name
        for name in (*options.by, *options.panel_by)
    }
    columns = {own: name for own, name in (columns | extra).items() if name or own in REQUIRED}
    hint = "Map other names with --norm-column, --lr-column and --final-loss-column."

    def reader(wanted: dict[str, str]) -> Callable[..., Iterator[Row]]:
        needed = dict.fromkeys([*REQUIRED, *options.columns, *extra])
        required = [own for own in needed if own in wanted]
        return partial(read_table, path, wanted, required, options.encoding, "--encoding ", hint)

    if any(map(_is_own, islice(reader(columns)(), 1))):  # there, these columns are labels
        return reader({own: name for own, name in columns.items() if own not in BUDGET})
    return reader(columns)


def _rows(path: Path, read: Callable[..., Iterator[Row]], notes: list[str]) -> list[Row]:
    # Anyone else's other columns, of which an export can have hundreds, are not kept.
    is_own = any(map(_is_own, islice(read(), 1)))
    rows = list(read(keep_others=is_own, max_rows=MAX_ROWS))
    while rows and _is_summary(rows[-1], rows):
        notes.append(f"{path.name}: line {rows.pop().line} is taken to be a summary, and left out.")
    if not rows:
        raise UserError(f"{path} has a header but no rows.")
    if "norm" not in rows[0].cells:
        notes.append(
            f"{path.name} has no norm column, so its rows are named after the file. If a column "
            "tells variants apart, name it with --norm-column."
        )
    return rows


def _is_own(row: Row) -> bool:
    return all(name in row.cells for name in ("norm", *OWN_COLUMNS))


def _text(cell: str, exact: bool) -> str:
    return unescape_cell(cell if exact else " ".join(cell.split()))


def _word(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _read_thousands_points(path: Path, cells: list[dict[str, str]], column: str) -> None:
    """Reads a count of 25.000 as 25,000 in a table that has decimal commas, or else refuses it."""
    dotted = [own for own in cells if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", own.get(column, ""))]
    if any("," in own["lr"] + own["final_loss"] for own in cells):
        for own in dotted:
            own[column] = own[column].replace(".", ",")
    elif whole := [own[column] for own in dotted if own[column].endswith(".000")]:
        raise UserError(
            f"{path}: the {column} {whole[0]} could be {whole[0][:-4]} or {whole[0][:-4]} "
            "thousand. Write counts without a point, or with a unit, as in 25k."
        )


def _read_budgets(
    path: Path, runs: list[Run], cells: list[dict[str, str]], options: TableOptions
) -> None:
    """Gives the runs their tokens and batch, and a panel to each value where there are several."""
    lowest = min(run.lr for run in runs)
    for axis in (axis for axis in BUDGET if axis in cells[0]):
        counts = [parse_size(own[axis]) for own in cells]
        varies, fix = len(set(counts) - {None}) > 1, f"pass --{axis}-column '' to ignore the column"
        if None in counts and (varies or axis in options.columns):
            at = counts.index(None)
            raise UserError(
                f"{path}, {runs[at].name}: {axis} is {cells[at][axis]!r}, which is no count such "
                f"as 512, 20B or 2e10. Mend it, or {fix}."
            )
        if None in counts:  # a column of that name that means something else
            continue
        for same in group(zip(runs, cells, counts, strict=True), lambda row: row[2]):
            text = same[0][1][axis]
            if (
                axis == "tokens"
                and varies
                and _only_high_lrs_diverged([r for r, *_ in same], lowest)
            ):
                raise UserError(
                    f"{path}, {same[0][0].name}: only diverged runs have {text} tokens, which may "
                    f"be where the run stopped. Write the budget that it was meant for, or {fix}."
                )
            for run, _, count in same:
                _set_count(run, axis, count)
                run.settings[axis] = text
                if varies:
                    panel = [run.settings.get("panel"), f"{axis}={text}"]
                    run.settings["panel"] = ", ".join(filter(None, panel))


def _set_count(run: Run, axis: str, count: Any) -> None:
    run.facts = replace(run.facts, **{axis: count})


def _only_high_lrs_diverged(runs: list[Run], lowest_lr: float) -> bool:
    """Such runs would leave their curve, which would then seem never to fail."""
    failed = [
        bool(run.verdict) or not math.isfinite(run.final_loss)
        for run in runs
        if run.final_loss is not None
    ]
    return bool(failed) and all(failed) and min(run.lr for run in runs) > lowest_lr


def _refuse_pooling(
    path: Path,
    runs: list[Run],
    rows: list[Row],
    read: Callable[..., Iterator[Row]],
    options: TableOptions,
) -> None:
    unused = {"panel", "curve", *BUDGET} - runs[0].facts.known().keys()

    def others() -> Iterator[tuple[int, Cells]]:
        for row in read(keep_others=True):
            yield row.line, row.others | {k: v for k, v in row.cells.items() if k in unused}

    ignored = [*options.ignored, *options.by, *options.panel_by]
    ignored += [own for own, name in options.columns.items() if not name]
    by_line = {row.line: run for row, run in zip(rows, runs, strict=True)}
    refuse_pooled_settings(path, by_line, others, ignored)


def _unify_spellings(path: Path, cells: list[dict[str, str]], notes: list[str]) -> None:
    """Replaces the other spellings of a label or a size by the first."""
    firsts: dict[tuple[str, int | str], str] = {}
    for own in cells:
        for column in ("norm", "size"):
            if text := own.get(column):
                meaning = (column == "size" and parse_size(text)) or _word(text)
                own[column] = firsts.setdefault((column, meaning), text)
                if own[column] != text:
                    notes.append(f"{path.name}: {text!r} is taken to be {own[column]!r}.")


def _run(path: Path, line: int, cells: dict[str, str], numbers: dict[str, float | None]) -> Run:
    where = f"{path}, line {line}"
    lr, final_loss, init_loss = numbers["lr"], numbers["final_loss"], numbers["init_loss"]
    if lr is None or not 0 < lr < math.inf:
        raise UserError(f"{where}: lr must be a number above 0, but is {cells['lr']!r}.")
    if not (norm := cells.get("norm", path.stem)):
        raise UserError(f"{where}: the norm cell is empty. Give every row its label.")
    if init_loss is not None and not math.isfinite(init_loss):
        init_loss = None
    status = _word(cells.get("status") or cells.get("state", ""))
    run = Run(
        f"line {line}",
        str(path),
        {"norm.name": norm},
        grid_lr(lr),
        _seed(cells),
        status=status,
        init_loss=init_loss,
    )
    run.lr_ties = [{}]  # a table's columns say all that tells its curves apart
    run.facts = Facts(parse_size(cells.get("size", "")))
    if status == "diverged":
        final_loss = math.nan if final_loss is None else final_loss
        run.verdict = Verdict(DIVERGED, None, "as the file says")
    if status in FINISHED:
        run.status, run.final_loss = "missing" if final_loss is None else "finished", final_loss
    return run


def _settle_blanks(
    path: Path, runs: list[Run], cells: Sequence[Cells], meaning: str | None
) -> None:
    """pandas writes a NaN as an empty cell, so from the best LR up, one may hide a divergence."""
    blanks = {
        id(run)
        for run, own in zip(runs, cells, strict=True)
        if run.status == "missing" and _word(own.get("status") or own.get("state", "")) in FINISHED
    }
    unclear = []
    for curve in group(runs, lambda run: tuple(run.settings.items())):
        known = [
            (r.final_loss, r.lr) for r in curve if r.final_loss and math.isfinite(r.final_loss)
        ]
        for run in (run for run in curve if id(run) in blanks):
            if meaning == "diverged":
                run.status, run.final_loss = "finished", math.nan
            elif not meaning and run.lr >= min(known, default=(0, 0))[1]:
                unclear.append(run.name)
    if unclear:
        raise UserError(
            f"{path}: final_loss is blank on {listed(unclear)}, at LRs where a run may have "
            "diverged. Pass --blank diverged if those are NaNs, as pandas writes them, or --blank "
            "missing if the runs did not finish."
        )


def _status_notes(path: Path, runs: list[Run]) -> list[str]:
    notes = []
    if empty := [run.name for run in runs if run.status == "missing"]:
        notes.append(
            f"{path.name}: final_loss is empty on {listed(empty)}. Such runs count as "
            "missing, not as diverged; write NaN for a run that diverged."
        )
    if unknown := sorted({run.status for run in runs} - FINISHED - UNFINISHED):
        notes.append(
            f"{path.name}: the status {listed([repr(word) for word in unknown])} is unknown, so "
            "such runs count as missing. Write `finished`, or pass --status-column '' to go by "
            "the losses alone."
        )
    return notes


def _is_summary(row: Row, rows: list[Row]) -> bool:
    column = "norm" if "norm" in row.cells else "lr"
    label = row.cells[column]
    return is_summary_label(label) and sum(other.cells[column] == label for other in rows) == 1


def _seed(cells: dict[str, str]) -> int | str:
    text = cells.get("seed", "")
    whole = re.fullmatch(r"(\d+)([.,]0+)?", text, re.ASCII)
    return int(whole[1]) if whole else text


def _number_repeats(path: Path, runs: list[Run], rows: list[Row], allowed: bool) -> None:
    seen: Counter[tuple[object, ...]] = Counter()
    for run, row in zip(runs, rows, strict=True):
        key = (*run.settings.items(), run.lr, run.seed)
        seen[key] += 1
        if seen[key] > 1 and not allowed:
            raise UserError(
                f"{path}, line {row.line}: {run.settings['norm.name']} at LR {run.lr:g} appears "
                "twice. Tell the rows apart with --norm-column, --seed-column or --by COLUMN, or "
                "pass --repeats if they are repeats of one setting."
            )
        if seen[key] > 1:
            run.seed = f"{run.seed} repeat {seen[key]}".strip()


def _fill_init_losses(path: Path, runs: list[Run], given: float | None) -> list[str]:
    """Takes a missing initial loss from `given`, or else from the same curve, never another."""
    filled = unknown = 0
    for curve in group(runs, lambda run: tuple(run.settings.items())):
        known = [run.init_loss for run in curve if run.init_loss is not None]
        assumed = given or (fmean(known) if known else None)
        for run in curve:
            if run.init_loss is None and run.final_loss is not None:
                run.init_loss = assumed
                filled, unknown = filled + (assumed is not None), unknown + (assumed is None)
    basis = f"{given:.4g}, as --init-loss says" if given else "the mean of their curve's other rows"
    notes = [f"{path.name}: {filled} row(s) have no init_loss. Assumed {basis}."] if filled else []
    if unknown:
        notes.append(
            f"{path.name}: {unknown} row(s) have no init_loss, so their losses are not capped. "
            "Pass --init-loss for the paper's definition of sensitivity."
        )
    return notes


def _restore_own(run: Run, cells: Cells, numbers: Mapping[str, float | None]) -> None:
    """Gives a run the file's verdict and details, since the logs behind them are not at hand."""
    run.name = cells.get("run") or run.name
    run.cause, run.torch = CauseName(cells["cause"]), cells.get("torch") or None
    run.in_search = cells.get("in_search", "").lower() == "true"
    run.max_attn_logit, run.min_attn_entropy = (
        numbers["max_attn_logit"],
        numbers["min_attn_entropy"],
    )
    size, step = numbers["size"], numbers["verdict_step"]
    counts = {"size": size} | {axis: numbers[name] for axis, name in OWN_BUDGET.items()}
    for axis, count in counts.items():
        _set_count(run, axis, int(count) if count and 1 <= count < 1e18 else None)
    run.is_from_report = True
    if run.final_loss is not None and cells["verdict"] in VERDICTS:
        known = step is not None and step < 1e18
        run.verdict = Verdict(
            VerdictName(cells["verdict"]), int(step or 0) if known else None, "as the file says"
        )


def _own_settings(rows: Sequence[tuple[Cells, Cells]]) -> list[dict[str, Any]]:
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
                if others[column] or f"{key}=" in own["curve"] or _is_null(key, own["curve"]):
                    settings[key] = _typed(others[column], key, own["curve"])
        found.append(settings)
    return found


def _is_null(key: str, curve: str) -> bool:
    """Earlier releases wrote the second form."""
    return bool({f"no {key}", f"{key}=null"} & {*curve.split(", ")})


def _typed(cell: str, key: str, curve: str) -> Any:
    """Restores a label's type.

    A CSV file has none, but the curve's name spells values as JSON does.
    """
    if not cell:
        return None if _is_null(key, curve) else ""
    if cell.lower() in ("true", "false") and f"{key}={cell}" not in curve:
        return cell.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            if repr(kind(cell)) == cell or "." in key:
                return kind(cell)
    return cell
