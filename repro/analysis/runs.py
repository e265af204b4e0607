"""Reads runs from their folders, and judges each afresh from its logs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from repro.analysis.comparable import make_comparable
from repro.analysis.diagnosis import describe_risk, diagnose
from repro.analysis.series import losses
from repro.analysis.symptoms import idle_experts
from repro.analysis.verdict import decide
from repro.config.identity import curve_settings
from repro.errors import UserError
from repro.store.outcome import STABLE, CauseName, Outcome, Verdict
from repro.store.records import Facts, Header, Logs, Origin, Result, Ties
from repro.store.run_folder import PROBES, RunFolder, find_runs
from repro.store.sweep_record import read_headers
from repro.store.upgrades.runs import has_lost_probes

# Parsed logs take several times their size. Past this, they are read again where they are needed.
MAX_KEPT_LOG_BYTES = 2**26


@dataclass
class Run(Outcome):
    """One training run, from a folder or from a row of a table."""

    name: str
    source: str
    settings: dict[str, Any]
    """The settings that shape training, without the LR and the seed."""
    lr: float
    seed: int | str
    facts: Facts = field(default_factory=Facts)
    folder: RunFolder | None = None
    kept_logs: Logs | None = field(default=None, repr=False, compare=False)
    origin: Origin = "table"
    lr_ties: list[Ties] | None = None
    """As in the run's header."""
    is_duplicate: bool = False
    """Whether another run has the same curve, LR and seed, and counts in its place."""
    is_damaged: bool = False
    """Whether part of a log is lost, so that the cause is the stored one."""
    in_search: bool = False
    """As in the run's header."""
    is_from_report: bool = False
    """Whether it is a row of a report's own runs.csv."""
    torch: str | None = None
    """The version that trained it, such as "2.13"."""

    @classmethod
    def from_header(cls, folder: RunFolder, header: Header, source: str = "") -> "Run":
        """Returns the run without its outcome, which is enough to tell its curve."""
        settings = curve_settings(header.settings)
        # A training loss must not compete with validations. A command's are made alike.
        if header.facts.final_loss_is == "training" and header.origin != "command":
            settings["train.eval_tokens"] = 0
        return cls(
            folder.path.name, source, settings, grid_lr(header.lr),
            header.seed, init_loss=header.init_loss, facts=header.facts, folder=folder,
            origin=header.origin, lr_ties=header.lr_ties, in_search=header.in_search,
        )  # fmt: skip

    @property
    def logs(self) -> Logs | None:
        return self.kept_logs or (self.folder.logs() if self.folder else None)

    @property
    def risk(self) -> str:
        """Says why the run is at risk. Empty if it is not."""
        return describe_risk(self.logs, self.cause, self.evidence) if self.at_risk else ""

    def set_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if self.is_damaged:
            if self.cause in (CauseName.NONE, CauseName.UNKNOWN):
                self.cause = CauseName.NONE if verdict.name == STABLE else CauseName.UNKNOWN
        elif logs := self.logs:
            self.cause, self.evidence = diagnose(logs, verdict)


def grid_lr(lr: float) -> float:
    """Rounds an LR, so that one that was stored in fp32 equals its value on the grid."""
    return float(f"{lr:.6g}")


def read_folder(source: Path) -> tuple[list[Run], list[str]]:
    """Returns the runs, and notes for the reader of the report."""
    folders = find_runs(source)
    if not folders:
        raise UserError(f"{source} holds no runs. Name a sweep's out_dir, or a CSV file.")
    return read_runs(folders, str(source))


def read_runs(folders: Iterable[RunFolder], source: str) -> tuple[list[Run], list[str]]:
    runs, log_bytes = [], 0
    notes: list[str] = []
    for folder, header in read_headers(folders).items():
        if header is None:
            notes.append(
                f"{folder.path.name} is left out, because its run.json is lost or damaged, so "
                "its curve's figures may have moved. The command that trained it repairs it."
            )
            continue
        run = read_run(folder, source, notes, header)
        log_bytes += folder.log_bytes()
        if log_bytes > MAX_KEPT_LOG_BYTES:
            run.kept_logs = None
        runs.append(run)
    make_comparable(runs)
    return runs, notes


def read_run(folder: RunFolder, source: str, notes: list[str], header: Header | None = None) -> Run:
    """Reads and judges one run by itself. What its reader should know is added to `notes`.

    `header` is the run's from `read_headers`, which knows all the curves that it lies on.
    """
    # The result comes first: once it says finished, the logs are whole.
    result, logs = folder.result(), folder.logs()
    run = Run.from_header(folder, header or logs.header, source)
    run.status, run.kept_logs, run.init_loss = result.status, logs, logs.header.init_loss
    run.torch = ".".join(str(result.provenance.get("torch") or "").split(".")[:2]) or None
    run.max_attn_logit, run.min_attn_entropy = last_probe_extremes(logs)
    if not result.is_finished:
        return run
    run.final_loss = result.final_loss
    if not result.verdict or (logs.metrics and logs.metrics[-1]["step"] == result.steps_done):
        verdict = judge(logs, run.final_loss)
        if has_lost_probes(result, len(logs.probes), run.max_attn_logit):
            notes.append(f"{run.name} has lost part of its {PROBES}, so its stored cause is shown.")
            _restore_diagnosis(run, result)
    else:
        notes.append(f"{run.name} has lost part of its log, so its stored verdict is shown.")
        verdict = result.verdict
        _restore_diagnosis(run, result)
    run.set_verdict(verdict)
    notes += [f"{run.name}: {note}." for note in verdict.notes]
    return run


def _restore_diagnosis(run: Run, result: Result) -> None:
    run.is_damaged = True
    run.cause, run.evidence = result.cause, result.evidence
    run.max_attn_logit, run.min_attn_entropy = result.max_attn_logit, result.min_attn_entropy


def judge(logs: Logs, final_loss: float | None) -> Verdict:
    facts = logs.header.facts
    verdict = decide(
        losses(logs.metrics),
        init_loss=logs.header.init_loss,
        final_loss=final_loss,
        unigram_loss=facts.unigram_loss,
        bigram_loss=facts.bigram_loss,
    )
    return replace(verdict, notes=(*verdict.notes, *filter(None, [idle_experts(logs)])))


def last_probe_extremes(logs: Logs) -> tuple[float | None, float | None]:
    """Returns the largest attention logit and the lowest entropy. NaN if any head's is."""
    last = next((probe for probe in reversed(logs.probes) if "max_logit" in probe), None)
    if last is None:
        return None, None
    logits, entropies = (np.array(last[key], dtype=float) for key in ("max_logit", "entropy"))
    return float(logits.max()), float(entropies.min())


def make_result(logs: Logs, status: str, final_loss: float | None = None) -> Result:
    """Judges a run that has ended. Only a finished one gets a verdict, since a crash is none."""
    header, verdict = logs.header, judge(logs, final_loss) if status == "finished" else None
    cause, evidence = diagnose(logs, verdict) if verdict else (CauseName.NONE, [])
    max_logit, min_entropy = last_probe_extremes(logs)
    return Result(
        status=status,
        verdict=verdict,
        cause=cause,
        evidence=evidence,
        origin=header.origin,
        norm=header.norm,
        lr=header.lr,
        seed=header.seed,
        steps_done=logs.metrics[-1]["step"] if logs.metrics else 0,
        probes_done=len(logs.probes),
        init_loss=header.init_loss,
        final_loss=final_loss,
        max_attn_logit=max_logit,
        min_attn_entropy=min_entropy,
    )
