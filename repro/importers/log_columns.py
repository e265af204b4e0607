"""Tells what each column of someone's log holds, from its name."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from repro.files.tables import column_key

# In order of preference. `n/total` stands for a printed count with no name, such as 10/500.
COUNTERS = (
    "globalstep", "step", "steps", "updates", "update", "iter", "iters", "iteration", "itr", "it",
    "n/total", "batch",
)  # fmt: skip
ROLES = dict.fromkeys(COUNTERS, "step") | {
    "epoch": "epoch", "ep": "epoch", "rank": "rank", "run": "run", "runname": "run", "runid": "run",
    "lr": "lr", "lrs": "lr", "learningrate": "lr", "gradnorm": "grad_norm", "gnorm": "grad_norm",
    "unread": "unread",
}  # fmt: skip
LOSS_WORDS = {"loss", "losses", "nll"}
HELD_OUT_WORDS = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
NO_LOSS_WORDS = {"scale", "scaling", "weight", "coef", "best", "init", "initial", "min", "max"}
IDLE_WORDS = HELD_OUT_WORDS | {"train", "training", "trainer", "optim", "current", "num", "idx"}
# A name of only these is the loss itself, and no part of it such as z_loss.
PLAIN_WORDS = LOSS_WORDS | IDLE_WORDS | {
    "lm", "ce", "step", "batch", "total", "avg", "average", "mean", "running", "final", "info",
}  # fmt: skip
LOSSES = {"loss", "held_out", "other"}
# The column for printed lines that say in words that the loss died.
REPORTED = "loss, as a message has it,"
PATTERN_HINT = r"Give --pattern a regular expression, such as '(?P<step>\d+) train (?P<loss>\S+)'"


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
    lrs: tuple[float, ...] = ()
    """The peak LR of each log, in their order."""

    def role(self, name: str) -> str | None:
        """Says what a column holds: one of ROLES, the `loss`, a `held_out` loss or an `other`."""
        metric = split_name(name)[1]
        given = {"step": self.step_column, "run": self.run_column, "loss": self.loss_column}
        for role, column in given.items():
            if column and column_key(column) in (column_key(metric), column_key(name)):
                return role
        words = set(words_of(metric))
        if words & LOSS_WORDS and not words & NO_LOSS_WORDS:
            return "held_out" if words & HELD_OUT_WORDS else "other" if self.loss_column else "loss"
        found = ROLES.get(_gist(metric))
        return None if given.get("step" if found == "epoch" else found or "") is not None else found


def split_name(name: str) -> tuple[str, str]:
    """Splits the "RUN - METRIC" of a wandb export. A repeat, such as loss.1, is of another run."""
    run, _, metric = name.rpartition(" - ")
    repeat = re.fullmatch(r"(.*loss)\.(\d+)", metric, re.IGNORECASE)
    return (f"{run} ({int(repeat[2]) + 1})", repeat[1]) if repeat else (run, metric)


def words_of(name: str) -> list[str]:
    """Splits train_loss, trainLoss and TRAINLOSS alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    spaced = re.sub(r"(?<=[a-z]{2})loss(?![a-z])", " loss", spaced)
    return re.findall(r"n/total|[a-z]+|\d+", re.sub(r"cross.?entropy", "ce", spaced))


def _gist(name: str) -> str:
    return "".join(word for word in words_of(name) if word not in IDLE_WORDS)


def counter_order(name: str) -> int:
    return COUNTERS.index(_gist(name)) if _gist(name) in COUNTERS else 0


def is_plain(name: str) -> bool:
    return name == REPORTED or set(words_of(split_name(name)[1])) <= PLAIN_WORDS


def plainest(names: Collection[str]) -> list[str]:
    return [*filter(is_plain, names)] or list(names)
