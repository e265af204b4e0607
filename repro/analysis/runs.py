"""Runs as the report sees them: read from folders, and judged afresh from their logs."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from repro.analysis.diagnosis import diagnose
from repro.analysis.evidence import Evidence, Logs
from repro.analysis.series import losses, number, series, stays_above
from repro.analysis.verdict import Verdict, decide
from repro.config.identity import curve_settings
from repro.errors import UserError
from repro.store.run_folder import HEAD_MAPS, LOGS, METRICS, PROBES, Record, RunFolder, find_runs

# Parsed logs take several times their size. Past this, they are read again where they are needed.
MAX_KEPT_LOG_BYTES = 2**26


@dataclass
class Run:
    name: str
    source: str
    settings: dict[str, Any]
    """All but the LR and the seed. Runs with equal settings lie on one curve."""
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
    is_damaged: bool = False
    """Whether part of a log is lost, so that the cause is the stored one."""

    @property
    def logs(self) -> Logs | None:
        return self.kept_logs or (read_logs(self.folder) if self.folder else None)

    def set_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if self.is_damaged:
            self.cause = self.cause or "unknown"
            if verdict.name == "stable" and self.cause == "unknown":
                self.cause = ""
        elif logs := self.logs:
            self.cause, self.evidence = diagnose(logs, verdict)


def departure_step(run: Run, better: Run, gap: float) -> int | None:
    """From when the training loss stays `gap` above another run's, on the same batches."""
    own, other = run.logs, better.logs
    if own is None or other is None:
        return None
    return stays_above(series(own.metrics, "loss"), series(other.metrics, "loss"), gap)


def grid_lr(lr: float) -> float:
    """Rounded, so that an LR that was stored in fp32 meets its neighbours on the grid."""
    return float(f"{lr:.6g}")


def read_folder(source: Path) -> tuple[list[Run], list[str]]:
    """The runs, and notes for the reader of the report."""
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
        log_bytes += _log_bytes(folder)
        if log_bytes > MAX_KEPT_LOG_BYTES:
            run.kept_logs = None
        runs.append(run)
    return runs, notes


def read_run(folder: RunFolder, source: str, notes: list[str]) -> Run:
    # The result comes first: once it says finished, the logs are whole.
    result = folder.result() or {"status": "unfinished"}
    logs = read_logs(folder)
    stored = logs.header["settings"]
    run = Run(
        folder.path.name, source, curve_settings(stored), grid_lr(stored["optim.lr"]),
        stored["seed"], result["status"], logs.header.get("init_loss"),
        facts=logs.header["facts"], folder=folder, kept_logs=logs,
    )  # fmt: skip
    run.max_attn_logit, run.min_attn_entropy = last_probe_extremes(logs)
    if run.status != "finished":
        return run
    run.final_loss = number(result["final_loss"])
    if logs.metrics and logs.metrics[-1]["step"] == result["steps_done"]:
        verdict = judge(logs, run.final_loss)
        if _lost_probes(run, logs, result):
            notes.append(f"{run.name} has lost part of its {PROBES}, so its stored cause is shown.")
            _restore_diagnosis(run, result)
    else:
        notes.append(f"{run.name} has lost part of its log, so its stored verdict is shown.")
        said = tuple(result.get("notes", ()))
        verdict = Verdict(result["verdict"], result["verdict_step"], result["reason"], said)
        _restore_diagnosis(run, result)
    run.set_verdict(verdict)
    notes += [f"{run.name}: {note}." for note in verdict.notes]
    return run


def _lost_probes(run: Run, logs: Logs, result: Record) -> bool:
    if "probes_done" in result:
        return bool(len(logs.probes) < result["probes_done"])
    # Earlier results hold no count, but do hold the last probe's largest logit.
    if (logit := result.get("max_attn_logit")) is not None:
        return not math.isclose(logit, number(run.max_attn_logit), rel_tol=1e-6)
    return bool(result.get("evidence")) and not logs.probes


def _restore_diagnosis(run: Run, result: Record) -> None:
    run.is_damaged = True
    run.cause, run.evidence = result["cause"], [Evidence(**e) for e in result["evidence"]]
    run.max_attn_logit, run.min_attn_entropy = result["max_attn_logit"], result["min_attn_entropy"]


def _log_bytes(folder: RunFolder) -> int:
    paths = (folder.path / name for name in (*LOGS, HEAD_MAPS))
    return sum(path.stat().st_size for path in paths if path.exists())


def read_logs(folder: RunFolder) -> Logs:
    header = folder.header()
    if header is None:
        raise FileNotFoundError(f"{folder.path / 'run.json'} is missing or damaged")
    return Logs(header, folder.read(METRICS), folder.read(PROBES), folder.head_maps())


def judge(logs: Logs, final_loss: float | None) -> Verdict:
    facts = logs.header["facts"]
    return decide(
        losses(logs.metrics),
        init_loss=logs.header.get("init_loss"),
        final_loss=final_loss,
        unigram_loss=facts.get("unigram_loss"),
        bigram_loss=facts.get("bigram_loss"),
    )


def judgement(verdict: Verdict | None, cause: str, evidence: Sequence[Evidence]) -> Record:
    """The part of result.json that the rest of a sweep can change."""
    return {
        "verdict": verdict and verdict.name,
        "verdict_step": verdict and verdict.step,
        "reason": verdict and verdict.reason,
        "notes": list(verdict.notes) if verdict else [],
        "cause": cause,
        "evidence": [dataclasses.asdict(item) for item in evidence],
    }


def last_probe_extremes(logs: Logs) -> tuple[float | None, float | None]:
    """The largest attention logit and the lowest entropy. NaN if any head's is."""
    last = next((probe for probe in reversed(logs.probes) if "max_logit" in probe), None)
    if last is None:
        return None, None
    logits, entropies = (np.array(last[key], dtype=float) for key in ("max_logit", "entropy"))
    return float(logits.max()), float(entropies.min())


def make_result(logs: Logs, status: str, final_loss: float | None = None) -> Record:
    """Only a finished run gets a verdict: a crash says nothing about training."""
    settings = logs.header["settings"]
    verdict = judge(logs, final_loss) if status == "finished" else None
    cause, evidence = diagnose(logs, verdict) if verdict else ("", [])
    max_logit, min_entropy = last_probe_extremes(logs)
    return {
        "status": status,
        **judgement(verdict, cause, evidence),
        "norm": settings["norm.name"],
        "lr": float(settings["optim.lr"]),
        "seed": settings["seed"],
        "steps_done": logs.metrics[-1]["step"] if logs.metrics else 0,
        "probes_done": len(logs.probes),
        "init_loss": logs.header.get("init_loss"),
        "final_loss": final_loss,
        "max_attn_logit": max_logit,
        "min_attn_entropy": min_entropy,
    }
