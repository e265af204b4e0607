"""Reads runs from their folders, and judges each afresh from its logs."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from repro.analysis.causes import Evidence
from repro.analysis.diagnosis import describe_risk, diagnose, is_at_risk
from repro.analysis.series import losses, number, series, stays_above
from repro.analysis.verdict import Verdict, decide
from repro.config.identity import curve_settings
from repro.errors import UserError
from repro.store.records import Header, Logs, Origin, Record, Result, Ties
from repro.store.run_folder import PROBES, RunFolder, find_runs

# Parsed logs take several times their size. Past this, they are read again where they are needed.
MAX_KEPT_LOG_BYTES = 2**26


@dataclass
class Run:
    """One training run, from a folder or from a row of a table."""

    name: str
    source: str
    settings: dict[str, Any]
    """The settings that shape training, without the LR and the seed."""
    lr: float
    seed: int | str
    status: str
    init_loss: float | None = None
    final_loss: float | None = None
    """NaN if training went non-finite, and None if it did not finish."""
    verdict: Verdict | None = None
    cause: str = ""
    evidence: list[Evidence] = field(default_factory=list)
    max_attn_logit: float | None = None
    min_attn_entropy: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)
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
    torch: str | None = None
    """The version that trained it, such as "2.13"."""

    @classmethod
    def from_header(cls, folder: RunFolder, header: Header, source: str = "") -> "Run":
        """Returns the run without its outcome, which is enough to tell its curve."""
        settings = curve_settings(header.settings)
        if header.facts.get("final_loss_is") == "training":  # it must not compete with validations
            settings["train.eval_tokens"] = 0
        return cls(
            folder.path.name, source, settings, grid_lr(header.lr),
            header.seed, "unfinished", header.init_loss, facts=header.facts, folder=folder,
            origin=header.origin, lr_ties=header.lr_ties, in_search=header.in_search,
        )  # fmt: skip

    @property
    def logs(self) -> Logs | None:
        return self.kept_logs or (self.folder.logs() if self.folder else None)

    @property
    def at_risk(self) -> bool:
        return is_at_risk(self.verdict, self.cause)

    @property
    def risk(self) -> str:
        """Says why the run is at risk. Empty if it is not."""
        return describe_risk(self.logs, self.cause, self.evidence) if self.at_risk else ""

    def set_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if self.is_damaged:
            self.cause = self.cause or "unknown"
            if verdict.name == "stable" and self.cause == "unknown":
                self.cause = ""
        elif logs := self.logs:
            self.cause, self.evidence = diagnose(logs, verdict)


def departure_step(run: Run, better: Run, gap: float) -> int | None:
    """Returns the step from which the training loss stays `gap` above another run's."""
    own, other = run.logs, better.logs
    if own is None or other is None:
        return None
    return stays_above(series(own.metrics, "loss"), series(other.metrics, "loss"), gap)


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
    for folder in folders:
        if folder.header() is None:
            notes.append(
                f"{folder.path.name} is left out, because its run.json is lost or damaged, so "
                "its curve's figures may have moved. The command that trained it repairs it."
            )
            continue
        run = read_run(folder, source, notes)
        log_bytes += folder.log_bytes()
        if log_bytes > MAX_KEPT_LOG_BYTES:
            run.kept_logs = None
        runs.append(run)
    return runs, notes


def read_run(folder: RunFolder, source: str, notes: list[str]) -> Run:
    """Reads and judges one run by itself. What its reader should know is added to `notes`."""
    # The result comes first: once it says finished, the logs are whole.
    result, logs = folder.result(), folder.logs()
    run = Run.from_header(folder, logs.header, source)
    run.status, run.kept_logs = result.status, logs
    run.torch = ".".join(str(result.provenance.get("torch") or "").split(".")[:2]) or None
    run.max_attn_logit, run.min_attn_entropy = last_probe_extremes(logs)
    if not result.is_finished:
        return run
    run.final_loss = result.final_loss
    if logs.metrics and logs.metrics[-1]["step"] == result.steps_done:
        verdict = judge(logs, run.final_loss)
        if _lost_probes(run, logs, result):
            notes.append(f"{run.name} has lost part of its {PROBES}, so its stored cause is shown.")
            _restore_diagnosis(run, result)
    else:
        notes.append(f"{run.name} has lost part of its log, so its stored verdict is shown.")
        stored = str(result.verdict), result.verdict_step, str(result.reason), (*result.notes,)
        verdict = Verdict(*stored)
        _restore_diagnosis(run, result)
    run.set_verdict(verdict)
    notes += [f"{run.name}: {note}." for note in verdict.notes]
    return run


def _lost_probes(run: Run, logs: Logs, result: Result) -> bool:
    if result.probes_done is not None:
        return len(logs.probes) < result.probes_done
    # Results of 0.1.0 hold no count, but do hold the last probe's largest logit.
    if result.max_attn_logit is not None:
        return not math.isclose(result.max_attn_logit, number(run.max_attn_logit), rel_tol=1e-6)
    return bool(result.evidence) and not logs.probes


def _restore_diagnosis(run: Run, result: Result) -> None:
    run.is_damaged = True
    run.cause, run.evidence = result.cause, [Evidence(**item) for item in result.evidence]
    run.max_attn_logit, run.min_attn_entropy = result.max_attn_logit, result.min_attn_entropy


def judge(logs: Logs, final_loss: float | None) -> Verdict:
    facts = logs.header.facts
    return decide(
        losses(logs.metrics),
        init_loss=logs.header.init_loss,
        final_loss=final_loss,
        unigram_loss=facts.get("unigram_loss"),
        bigram_loss=facts.get("bigram_loss"),
    )


def verdict_fields(verdict: Verdict | None, cause: str, evidence: Sequence[Evidence]) -> Record:
    """Returns the fields of a Result that the rest of a sweep can change."""
    return {
        "verdict": verdict and verdict.name,
        "at_risk": is_at_risk(verdict, cause),
        "verdict_step": verdict and verdict.step,
        "reason": verdict and verdict.reason,
        "notes": list(verdict.notes) if verdict else [],
        "cause": cause,
        "evidence": [dataclasses.asdict(item) for item in evidence],
    }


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
    cause, evidence = diagnose(logs, verdict) if verdict else ("", [])
    max_logit, min_entropy = last_probe_extremes(logs)
    return Result(
        status,
        **verdict_fields(verdict, cause, evidence),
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
