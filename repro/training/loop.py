"""The training loop. It reports to one RunLog per run, and waits for the device every 10 steps."""

import math
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from repro.config.identity import model_targets
from repro.model.causality import leak_message
from repro.training.guards import GUARD_SIGNALS
from repro.training.optimizer import ADAM_SIGNALS, STEP_SIGNALS
from repro.training.schedule import learning_rate
from repro.training.stack import Arrays, Stack, width_for

# Decisions fall on these steps alone, so that an interruption never changes one.
CHECK_EVERY = 10
# A user's model is tested for a leak of later tokens at its end, and up to ten times before.
LEAK_TESTS, LEAST_STEPS_BETWEEN_LEAK_TESTS = 10, 100
SCALARS = (*STEP_SIGNALS, *GUARD_SIGNALS)


class RunLog(Protocol):
    """What the loop reports about one run, and asks about it."""

    def start(self, init_loss: float) -> None: ...
    def log_steps(self, rows: list[dict[str, Any]]) -> None: ...
    def log_heads(self, first_step: int, heads_SLH3: np.ndarray) -> None: ...
    def log_probe(self, record: dict[str, Any]) -> None: ...
    def loss_jumped_after(self, step: int) -> bool: ...
    def is_hopeless(self) -> bool: ...
    def checkpoint(self, step: int, arrays: Arrays) -> None: ...
    def finish(self, final_loss: float, arrays: Callable[[], Arrays]) -> None: ...
    def refuse(self, reason: str) -> None: ...


class _Pace:
    """Counts tokens a second from the first wait for the device on, which leaves out compiling."""

    def __init__(self, tokens_per_step: int) -> None:
        self.tokens_per_step, self.tokens = tokens_per_step, 0
        self.start: float | None = None
        self.created = time.perf_counter()

    def after(self, run_steps: int) -> float:
        now, tokens = time.perf_counter(), run_steps * self.tokens_per_step
        if self.start is None:
            self.start = now
            return tokens / (now - self.created)  # all that a very short run has
        self.tokens += tokens
        return self.tokens / (now - self.start)


def train(stack: Stack, logs: Sequence[RunLog], stop_requested: Callable[[], bool]) -> None:
    """Trains until every run has ended, or until a stop is requested and checkpointed."""
    config = stack.configs[0]
    live = dict(enumerate(logs))
    unread: list[Tensor] = []
    pace = _Pace(config.train.batch_size * config.train.seq_len)
    last_checkpoint = time.monotonic()
    may_leak, least = bool(model_targets(config)), LEAST_STEPS_BETWEEN_LEAK_TESTS
    leak_test_every = least * math.ceil(config.train.steps / LEAK_TESTS / least)

    def probe(steps: dict[int, int], frozen: Container[int] = ()) -> None:
        if config.probe.enabled and steps:
            records = stack.probe_all(frozen)
            for run, step in steps.items():
                live[run].log_probe({"step": step, **records[run]})

    def finish(run: int, final_loss: float) -> None:
        live.pop(run).finish(final_loss, lambda: stack.export(run))

    if stack.step == 0:
        init_losses = stack.evaluate()
        for run, log in live.items():
            log.start(init_losses[run])
        probe(dict.fromkeys(live, 0))

    while live:
        unread.append(stack.train_step())
        step = stack.step
        at_end = step == config.train.steps
        at_probe = at_end or (config.probe.enabled and step % config.probe_every == 0)
        at_check = step % CHECK_EVERY == 0
        stopping = stop_requested()
        saving = stopping or time.monotonic() - last_checkpoint >= config.run.checkpoint_seconds
        saving = saving or step in config.run.snapshot_steps
        at_eval = step % (config.train.eval_every or math.inf) == 0
        if not (at_probe or at_check or at_eval or saving):
            continue

        signals, unread = stack.read(unread), []
        stack.execution["tokens_per_second"] = pace.after(len(live) * len(signals[0]))
        val_losses = stack.evaluate() if at_eval else None
        ending, frozen, leaking, probed = [], [], [], {}
        for run, log in live.items():
            scalars, heads = np.split(
                signals[run], [len(SCALARS) + len(stack.extra_names or ())], 1
            )
            rows = _rows(stack, run, scalars)
            if heads.size:
                heads = heads[: len(rows)].reshape(len(rows), -1, config.model.heads, 3)
                _add_extreme_heads(rows, heads)
                log.log_heads(rows[0]["step"], heads)
            if val_losses and rows[-1]["step"] == step:
                rows[-1]["val_loss"] = val_losses[run]
            log.log_steps(rows)
            if not _is_finite(rows[-1]):
                # Its weights froze at that step, however late we notice.
                frozen.append(run)
                probed[run] = rows[-1]["step"]
                continue
            ends = at_end or (at_check and config.train.early_stop and log.is_hopeless())
            if may_leak and (ends or step % leak_test_every == 0) and stack.sees_later_tokens(run):
                leaking.append(run)
                continue
            if ends or at_probe or (at_check and log.loss_jumped_after(step - CHECK_EVERY)):
                probed[run] = step
            if ends:
                ending.append(run)
        probe(probed, frozen)
        for run in leaking:
            live.pop(run).refuse(f"Refused at step {step}. {leak_message(config)}")
        for run in frozen:
            finish(run, math.nan)
        if ending:
            final_losses = val_losses or stack.evaluate()
            for run in ending:
                finish(run, final_losses[run])

        if saving:
            for run, log in live.items():
                log.checkpoint(step, stack.export(run))
            last_checkpoint = time.monotonic()
        if stopping:
            return
        width = width_for(config, len(live), len(stack.configs))
        if live and width < len(stack.configs):
            stack.keep([*live, *live][:width])
            live = dict(enumerate(live.values()))


def _rows(stack: Stack, run: int, scalars: np.ndarray) -> list[dict[str, Any]]:
    """Returns one run's latest steps, up to its first non-finite one."""
    rows: list[dict[str, Any]] = []
    config, matrices = stack.configs[run], stack.program.optimizer.matrices
    for step, values in enumerate(scalars.tolist(), start=stack.step - len(scalars) + 1):
        row: dict[str, Any] = {"step": step, "lr": learning_rate(config, step)}
        row |= zip(STEP_SIGNALS, values, strict=False)
        row["stalest"] = matrices[int(row["stalest"])]
        if stack.user_optimizers and not stack.user_optimizers.is_adam:
            row = {name: value for name, value in row.items() if name not in ADAM_SIGNALS}
        if config.optim.skip_steps or config.optim.zclip:
            row |= zip(GUARD_SIGNALS, map(int, values[len(STEP_SIGNALS) :]), strict=False)
        row |= zip(stack.extra_names or (), values[len(SCALARS) :], strict=True)
        rows.append(row)
        if not _is_finite(row):
            break
    return rows


def _add_extreme_heads(rows: list[dict[str, Any]], heads_SLH3: np.ndarray) -> None:
    """Gives each row its largest logit and lowest entropy, and their heads. A NaN wins both."""
    flat, heads = heads_SLH3.reshape(len(rows), -1, 3), heads_SLH3.shape[2]
    for name, values, find in (
        ("max_logit", flat[..., 0], np.argmax),
        ("min_entropy", flat[..., 1], np.argmin),
    ):
        for row, of_step, place in zip(rows, values, find(values, axis=1).tolist(), strict=True):
            row[name] = float(of_step[place])
            row[f"{name}_layer"], row[f"{name}_head"] = divmod(place, heads)


def _is_finite(row: dict[str, float]) -> bool:
    return math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"])
