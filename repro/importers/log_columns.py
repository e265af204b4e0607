"""Tells what each column of someone's log holds, from its name."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from repro.errors import UserError
from repro.files.tables import column_key

# In order of preference. Any counter gives the same verdict.
STEP_NAMES = (
    "globalstep", "trainer/globalstep", "train/globalstep", "step", "steps", "train/step",
    "trainstep", "currentsteps", "iter", "iters", "iteration", "iternum", "epoch",
)  # fmt: skip
RUN_NAMES = ("run", "runname", "runid")
LOSS_WORDS = {"loss", "losses", "nll"}
HELD_OUT_WORDS = {"val", "valid", "validation", "eval", "test", "dev"}
NO_LOSS_WORDS = {"scale", "best", "final", "init", "initial", "min", "max"}
# A name of only these is the loss itself, and no part of it such as z_loss.
PLAIN_WORDS = LOSS_WORDS | HELD_OUT_WORDS | {"train", "training", "lm", "ce", "step"}


@dataclass(frozen=True)
class LogOptions:
    """The names that the user gave for a log's columns. None means that they are recognised."""

    step_column: str | None = None
    """Empty to number the rows."""
    loss_column: str | None = None
    run_column: str | None = None
    encoding: str | None = None
    pattern: str | None = None
    """A regular expression whose named groups are the columns of a console log."""

    def is_step(self, name: str) -> bool:
        if self.step_column is None:
            return column_key(name) in STEP_NAMES
        return bool(name) and column_key(name) == column_key(self.step_column)

    def is_run(self, name: str) -> bool:
        wanted = RUN_NAMES if self.run_column is None else (column_key(self.run_column),)
        return column_key(name) in wanted

    def role(self, name: str) -> str | None:
        """Says if a column holds the `step`, `run`, `loss`, `held_out`, `lr` or `grad_norm`."""
        metric = split_name(name)[1]
        words, key = words_of(metric), column_key(metric)
        if self.is_step(name) or self.is_run(name):
            return "step" if self.is_step(name) else "run"
        if self.loss_column and column_key(self.loss_column) in (key, column_key(name)):
            return "loss"
        if words & NO_LOSS_WORDS:
            return None
        if words & LOSS_WORDS and words & HELD_OUT_WORDS:
            return "held_out"
        # TensorBoard's own CSV download calls it Value.
        if words & LOSS_WORDS or key == "value":
            return None if self.loss_column else "loss"
        return {"lr": "lr", "learningrate": "lr", "gradnorm": "grad_norm"}.get(
            key.split("/")[-1].removesuffix("s")
        )


def split_name(name: str) -> tuple[str, str]:
    """Splits the "RUN - METRIC" that heads each column of a wandb export."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


def words_of(name: str) -> set[str]:
    """Splits train_loss, trainLoss and TRAINLOSS alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    spaced = re.sub(r"(?<=[a-z]{2})loss(?![a-z])", " loss", spaced)
    return set(re.findall(r"[a-z0-9]+", re.sub(r"cross.?entropy", "ce", spaced)))


def choose_step(names: Collection[str]) -> str:
    order = {key: rank for rank, key in enumerate(STEP_NAMES)}
    return min(names, key=lambda name: order.get(column_key(name), 0))


def plainest(names: Collection[str]) -> list[str]:
    return [name for name in names if words_of(split_name(name)[1]) <= PLAIN_WORDS] or list(names)


def choose_loss(names: Collection[str], where: object) -> str:
    first, *others = found = plainest(names)
    if others:
        metrics = ", ".join(repr(split_name(name)[1]) for name in found[:20])
        raise UserError(f"{where} has several losses: {metrics}. Name one with --loss-column.")
    return first
