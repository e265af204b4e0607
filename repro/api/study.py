"""A study for notebooks and scripts: its table, runs, advice, figure and forecasts."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repro.curves import study as core
from repro.curves.advice import advice
from repro.curves.axes import AXES, SHAPE
from repro.curves.labels import named
from repro.errors import UserError
from repro.forecast import tables as forecast_tables
from repro.forecast.prediction import check_answered, forecast_settings
from repro.importers.log_columns import LogOptions
from repro.importers.results_table import OPTIONAL, REQUIRED, TableOptions
from repro.report import tables
from repro.report.build import write_report
from repro.report.style import FigureChoice
from repro.text import as_notes, paragraphs, parse_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Forecast:
    """One setting's forecast. Its fields are as in `repro forecast --json`."""

    name: str
    labels: dict[str, Any]
    best_lr: float | None
    best_low: float | None
    best_high: float | None
    safe_lr: float | None
    max_usable_lr: float | None
    low: float | None
    high: float | None
    refusal: str | None
    notes: list[str]
    record: dict[str, Any] = field(repr=False)
    """The whole JSON object."""


class Study:
    """The runs of sweeps or tables, as curves of loss against LR."""

    def __init__(self, study: core.Study) -> None:
        self._study = study

    @property
    def table(self) -> "DataFrame":
        """Returns a row for each curve, as in summary.csv."""
        return frame(tables.curve_rows(self._study))

    @property
    def runs(self) -> "DataFrame":
        """Returns a row for each run, as in runs.csv."""
        return frame(tables.run_rows(self._study))

    @property
    def advice(self) -> str:
        return "\n".join(advice(self._study))

    @property
    def notes(self) -> list[str]:
        return list(self._study.notes)

    def plot(self, only: str | Iterable[str] = (), title: str | None = None) -> "Figure":
        """Draws loss against LR, for all curves or for those that `only` names."""
        from repro.report.figures import figures, styled

        names = [only] if isinstance(only, str) else list(only)
        with styled():
            choice = FigureChoice(named(self._study.curves, names), title)
            _, figure = next(figures(self._study, choice))
        # A notebook shows a bare Figure only once pyplot has been used.
        figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
        return figure

    def forecast(self, **target: float | str) -> list[Forecast]:
        """Predicts each setting's LRs at another `size`, `width`, `depth`, `tokens` or `batch`."""
        axes = (*AXES, *SHAPE)
        asked = {axis: parse_size(str(value)) or 0 for axis, value in target.items()}
        if not (asked and all(asked.values()) and asked.keys() <= {*axes}):
            raise UserError(f"Give any of {', '.join(axes)}, each a count such as 1e9 or '124m'.")
        found = forecast_settings(self._study, asked)
        check_answered(found)
        records = [{"name": each.name, **forecast_tables.record(each)} for each in found]
        keys = [each.name for each in fields(Forecast) if each.name != "record"]
        return [Forecast(**{key: own[key] for key in keys}, record=own) for own in records]

    def report(self, folder: PathLike) -> Path:
        """Writes the report's tables, figures and page, and returns the page's path."""
        return write_report(self._study, Path(folder).expanduser())

    def __repr__(self) -> str:
        return paragraphs(tables.printed(self._study), as_notes(self.notes))

    def _repr_html_(self) -> str:
        parts = []
        for panel in self._study.panels:
            header, *rows = tables.reader_table(panel, self._study)
            cells = frame([dict(zip(header, row, strict=True)) for row in rows])
            parts += [f"<h4>{escape(panel.title)}</h4>", cells.to_html(index=False, border=0)]
        lines = [*advice(self._study), *(f"Note: {note}" for note in self.notes)]
        image = base64.b64encode(_png(self.plot())).decode()
        figure = f'<img alt="loss against learning rate" src="data:image/png;base64,{image}">'
        return "".join([*parts, *(f"<p>{escape(line)}</p>" for line in lines), figure])


def load_study(
    *sources: PathLike | Iterable[PathLike],
    margin: float | None = None,
    noise: float | None = None,
    labels: Mapping[str, str] | None = None,
    **options: Any,
) -> Study:
    """Reads sweep folders, loss logs and CSV files, as `repro report` does, and writes nothing.

    `labels` renames curves. The other options are the command's, such as `lr_column` and `by`.
    """
    paths = [
        Path(path).expanduser()
        for source in sources
        for path in ([source] if isinstance(source, str | os.PathLike) else source)
    ]
    if not paths:
        raise UserError("Name a sweep's out_dir, or a CSV file.")
    for name, value in (("margin", margin), ("noise", noise)):
        if value is not None and not value > 0:
            raise UserError(f"The {name} is a number of nats above 0.")
    assignments = [f"{name} = {label}" for name, label in (labels or {}).items()]
    table, logs = _reading_options(options)
    return Study(core.load_study(paths, margin, table, assignments, noise, logs))


def _reading_options(given: dict[str, Any]) -> tuple[TableOptions, LogOptions]:
    """Shares the command's options out between the readers of tables and of logs."""
    columns = {f"{name}_column": name for name in (*REQUIRED, *OPTIONAL)}
    of_table, of_logs = (
        {each.name for each in fields(kind)} for kind in (TableOptions, LogOptions)
    )
    given = {"ignored" if key == "ignore_column" else key: value for key, value in given.items()}
    for key in given.keys() - {*columns, *of_table, *of_logs}:
        raise UserError(f"There is no option {key!r}. `repro report --help` lists them.")
    for key in given.keys() & {"by", "panel_by", "ignored"}:
        given[key] = [given[key]] if isinstance(given[key], str) else given[key]
    given["columns"] = {name: given[key] for key, name in columns.items() if key in given}
    return (
        TableOptions(**{key: given[key] for key in given.keys() & of_table}),
        LogOptions(**{key: given[key] for key in given.keys() & of_logs}),
    )


def frame(rows: Sequence[Mapping[str, Any]]) -> "DataFrame":
    import pandas as pd

    return pd.DataFrame(rows)


def _png(figure: "Figure") -> bytes:
    from repro.report.figures import styled

    stream = io.BytesIO()
    with styled():
        figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()
