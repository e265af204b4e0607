"""A run's result.json, from its logs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from repro.analysis.diagnosis import Evidence, Logs, diagnose
from repro.analysis.series import losses
from repro.analysis.verdict import Verdict, decide
from repro.store.run_folder import METRICS, PROBES, Record, RunFolder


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
