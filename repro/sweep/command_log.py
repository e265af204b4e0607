"""Turns what a command prints, or what its Recorder stores, into its run's logs and result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from repro.analysis.comparable import training_ending
from repro.analysis.runs import judge, make_result
from repro.analysis.series import losses, number
from repro.analysis.verdict import SHORT_WINDOW, LossMonitor
from repro.errors import UserError, first_line
from repro.files.writing import json_safe, write_text
from repro.importers.console_logs import COLOUR
from repro.importers.log_columns import LogOptions
from repro.importers.log_verdicts import judge_log
from repro.importers.loss_logs import read_loss_logs
from repro.importers.objections import ends_early
from repro.store.command_files import OUTPUT, begin_attempt, recorded_runs
from repro.store.outcome import DIVERGED
from repro.store.provenance import provenance
from repro.store.records import Facts, Logs, Record
from repro.store.run_folder import METRICS, PROBES
from repro.sweep.command_cells import CommandCell
from repro.text import counted, printable

MIN_LOSSES = 3
LAST_LINES, LAST_BYTES = 20, 2**13


@dataclass
class Reading:
    """What one attempt has told of its training so far."""

    metrics: Sequence[Record]
    probes: Sequence[Record] = ()
    facts: Facts = field(default_factory=Facts)
    init_loss: float | None = None
    final_loss: float | None = None
    has_diverged: bool = False
    """The printed text can show that where the losses alone do not, as by a NaN in a traceback."""
    doubt: str = ""
    """Why its last losses may not be those of its end."""


class CommandLog:
    """Keeps a run's folder up to date with one attempt. The caller holds the run's lock."""

    def __init__(self, cell: CommandCell) -> None:
        self.cell, self.folder = cell, cell.folder
        begin_attempt(self.folder)
        self.logs = self._earlier = self.folder.logs()
        self.reading: Reading | None = None
        self.problem = ""
        """Why no loss could be read, if none could."""

    def update(self, has_ended: bool) -> None:
        try:
            reading, self.problem = self._recorded() or self._printed(has_ended), ""
        except UserError as error:
            self.problem = str(error).replace(str(self.folder.path / OUTPUT), "Its output")
            return
        except Exception as error:  # no output may end the other trials
            self.problem = f"Reading its output failed with {first_line(error)}."
            return
        if not reading.metrics:
            return
        # A command that resumes from `{out}` continues the log of the attempt before.
        first, earlier = reading.metrics[0]["step"], self._earlier
        metrics = [*(row for row in earlier.metrics if row["step"] < first), *reading.metrics]
        starts = [reading.init_loss, *(row["loss"] for row in metrics)]
        starts[:0] = [earlier.header.init_loss] if len(metrics) > len(reading.metrics) else []
        header = self.cell.header()
        header.init_loss = next((loss for loss in starts if math.isfinite(number(loss))), None)
        header.facts = replace(reading.facts, **header.facts.known())
        header.lr_ties, header.in_search = earlier.header.lr_ties, earlier.header.in_search
        if header != self.logs.header:
            self.folder.write_header(header)
        pairs = {METRICS: (self.logs.metrics, metrics), PROBES: (self.logs.probes, reading.probes)}
        if any(new[: len(old)] != list(old) for old, new in pairs.values() if old):
            self.folder.rewind({})
            pairs = {log: ([], new) for log, (_, new) in pairs.items()}
        for log, (old, new) in pairs.items():
            self.folder.append(log, new[len(old) :])
        self.reading, self.logs = reading, Logs(header, metrics, reading.probes)

    def _recorded(self) -> Reading | None:
        runs = recorded_runs(self.folder)
        if len(runs) > 1:
            raise UserError("The command recorded several runs. Have it train one at a time.")
        if not runs:
            return None
        result, logs = runs[0].result(), runs[0].logs()
        header = logs.header
        facts = (
            header.facts if result.is_finished else replace(header.facts, final_loss_is="training")
        )
        return Reading(logs.metrics, logs.probes, facts, header.init_loss, result.final_loss)

    def _printed(self, has_ended: bool) -> Reading:
        given = self.cell.config.command
        options = LogOptions(given.step_column, given.loss_column, pattern=given.pattern)
        log, *others = read_loss_logs(self.folder.path / OUTPUT, options)
        if others:
            raise UserError(
                "Its steps start again, as if it trained several runs. If they are one, add "
                "--step-column ''."
            )
        rows: list[Record] = [{"step": step, "loss": loss} for step, loss in log.points()]
        for name, values in (("lr", log.lrs), ("grad_norm", log.grad_norms)):
            for row, value in zip(rows, () if values is None else values.tolist(), strict=False):
                row |= {name: value} if math.isfinite(value) else {}
        for row in rows:
            row |= (
                {"val_loss": log.validations[at]} if (at := row["step"]) in log.validations else {}
            )
        reading = Reading(json_safe(rows), init_loss=log.validations.get(0))
        if not has_ended:  # the last line may be half written
            return replace(reading, metrics=reading.metrics[:-1])
        facts = Facts(final_loss_is="training" if log.final_loss is None else "validation")
        reading = replace(reading, facts=facts, final_loss=log.final_loss)
        if len(rows) < MIN_LOSSES:
            reading.doubt = f"It printed only {counted(len(rows), 'training loss value')}."
        elif log.final_loss is None and (early := ends_early(log.steps[-1])) in log.objections:
            reading.doubt = f"It does not show how it ended: {early.reason}."
        return replace(reading, has_diverged=judge_log(log).name == DIVERGED)

    def is_hopeless(self) -> bool:
        """Tells whether the loss is no longer finite, or has been up for half of the run so far."""
        points = list(losses(self.logs.metrics)) if self.reading else []
        last = [loss for _, loss in points[-SHORT_WINDOW:]]
        if len(last) == SHORT_WINDOW and not any(map(math.isfinite, last)):
            return True
        monitor = LossMonitor(self.logs.header.init_loss).feed(points)
        # The monitor waits for a tenth of a run's length, which a command does not state.
        return monitor.is_hopeless(total_steps=5 * monitor.step)

    def finish(self, crash: str = "") -> None:
        """Writes the result. A `crash` fails the run, unless the loss shows that it diverged."""
        reading = self.reading
        if reading is None or self.problem:
            self._fail(crash or self.problem or "It printed no loss.")
            return
        self.folder.sync_logs()
        logs = self.folder.logs()
        final = training_ending(logs.metrics) if reading.final_loss is None else reading.final_loss
        has_diverged = judge(logs, final).name == DIVERGED
        if reading.has_diverged and not has_diverged:
            final, has_diverged = math.nan, True
        if (error := crash or reading.doubt) and not has_diverged:
            self._fail(error)
        else:
            self._write("finished", final)

    def interrupt(self) -> None:
        self._write("interrupted")

    def _fail(self, error: str) -> None:
        write_text(self.folder.traceback_path, "".join(f"{x}\n" for x in self.last_lines()))
        self._write("failed", error=error)

    def _write(self, status: str, final: float | None = None, error: str | None = None) -> None:
        result = make_result(self.folder.logs(), status, final)
        # Our versions of Python and PyTorch need not be the command's.
        known = {k: v for k, v in provenance().items() if k not in ("python", "torch")}
        self.folder.write_result(replace(result, error=error, provenance=known))

    def last_lines(self) -> list[str]:
        with (self.folder.path / OUTPUT).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, 2) - LAST_BYTES))
            text = COLOUR.sub("", stream.read().decode(errors="replace"))
        # As on a terminal, a progress bar shows only its last state.
        shown = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        lines = [printable(line.expandtabs()) for line in shown if line]
        return lines[-LAST_LINES:]
