"""Decides which settings make two runs the same run, and which let them share a stack."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_type_hints

from repro.config.lengths import WARMUP_STEPS
from repro.config.schema import ORIGIN_FIELDS, Config, Role
from repro.config.user_code import source_digest
from repro.hashing import digest

# Raise this whenever the same settings would train differently, so old runs are not reused.
RECIPE_VERSION = 1

# What a run's settings hold beside its config's own values.
SOURCE_KEYS = ("arch.source", "optim.source", "optim.schedule_source", "norm.source")
REVISION_KEYS = ("arch.revision", "norm.revision", "optim.revision")
ALL_MATRICES = "arch.all_matrices"
DERIVED_KEYS = (*SOURCE_KEYS, *REVISION_KEYS, ALL_MATRICES, "corpus", "recipe")
# A command's template, and digests of the files that it names: through {size}, and otherwise.
COMMAND, SIZE_FILES, COMMAND_FILES = "command", "command.size_files", "command.files"
# What says which code trained a run, in a form that no one could read in a name.
CODE_KEYS = (*SOURCE_KEYS, *REVISION_KEYS, ALL_MATRICES, COMMAND, COMMAND_FILES)

# These are hashed even at their defaults. A change to this list would rename every run.
_ALWAYS_HASHED = frozenset({
    "norm.name", "norm._target_", "seed",
    "model.width", "model.depth", "model.heads", "model.norm_after_rope", "model.gate",
    "optim.name", "optim.lr", "optim.min_lr", "optim.warmup", "optim.beta1", "optim.beta2",
    "optim.eps", "optim.clip", "optim.weight_decay", "optim.decay", "optim.muon_momentum",
    "optim.mup_base_width", "loss.z_loss", "loss.mu_loss", "loss.output_cap", "loss.center",
    "train.steps", "train.batch_size", "train.seq_len", "train.accumulation", "train.precision",
    "train.eval_tokens", "train.early_stop", "probe.enabled", "probe.every", "probe.sequences",
    "plant.logit_push", "plant.grad_spike", "plant.grad_spike_at", "plant.grad_spike_steps",
})  # fmt: skip


@cache
def keys_with(*roles: Role) -> tuple[str, ...]:
    """Returns the dotted keys of the settings that have any of these roles."""
    return tuple(key for key, own in _roles(Config) if set(own) & set(roles))


def panel_keys() -> tuple[str, ...]:
    """Losses under different values of these do not compete with each other."""
    budget = *keys_with(Role.PANEL), "args.tokens", "args.batch"
    return (*keys_with(Role.SIZE), "corpus", "recipe", *budget)


def _roles(section: Any, prefix: str = "", *inherited: Role) -> Iterator[tuple[str, list[Role]]]:
    for name, hint in get_type_hints(section, include_extras=True).items():
        notes = getattr(hint, "__metadata__", ())
        roles = [*inherited, *(note for note in notes if isinstance(note, Role))]
        kind = hint.__origin__ if notes else hint
        if dataclasses.is_dataclass(kind):
            yield from _roles(kind, f"{prefix}{name}.", *roles)
        else:
            yield prefix + name, roles


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if dataclasses.is_dataclass(value):
            value = vars(value)
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _hashed(config: Config) -> dict[str, Any]:
    flat = flatten(vars(config) | {key: {} for key in ORIGIN_FIELDS})
    unhashed = keys_with(Role.UNHASHED)
    return {key: _by_value(value) for key, value in flat.items() if key not in unhashed}


@cache
def _implied() -> dict[str, Any]:
    """Returns the defaults that a run's stored settings leave out."""
    return {key: value for key, value in _hashed(Config()).items() if key not in _ALWAYS_HASHED}


def settings(config: Config, corpus_fingerprint: str) -> dict[str, Any]:
    """Returns all that determines a run's logs, by dotted key.

    Newer settings are left out at their default.
    """
    return {
        **_stored_values(config),
        **_source_digests(config),
        "corpus": corpus_fingerprint,
        "recipe": RECIPE_VERSION,
    }


def _stored_values(config: Config) -> dict[str, Any]:
    implied = _implied()
    return {k: v for k, v in _hashed(config).items() if k not in implied or v != implied[k]}


def changed_settings(config: Config, stored: Mapping[str, Any]) -> list[str]:
    """Returns the keys in which a config differs from the `settings` of a run's header."""
    own = _stored_values(config)
    keys = sorted({*own, *stored} - {*DERIVED_KEYS, WARMUP_STEPS})
    # By digest, since a tuple comes back from JSON as a list.
    return [
        k for k in keys if (k in own, digest(own.get(k))) != (k in stored, digest(stored.get(k)))
    ]


def curve_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the LR, the seed and the probes' settings from the `settings` of a run's header.

    Our trainer's runs get back the defaults that they left out, so that labels can show them.
    A warm-up that was given in steps loses its share, which differs from budget to budget.
    """
    implied = _implied() if "recipe" in stored else {}
    whole = {**stored, **{key: value for key, value in implied.items() if key not in stored}}
    if implied and whole[WARMUP_STEPS] is not None:
        whole["optim.warmup"] = None
    along_curve = ("optim.lr", "seed", *keys_with(Role.OBSERVES))
    return {key: _by_value(value) for key, value in whole.items() if key not in along_curve}


def folder_name(values: Mapping[str, Any]) -> str:
    """Names a run's folder by its norm, LR and seed, and a hash of all its `settings`."""
    norm = re.sub(r"[^A-Za-z0-9_]+", "_", str(values["norm.name"]))[:40]
    if "recipe" in values:  # our trainer's `optim.warmup` says the same
        values = {key: value for key, value in values.items() if key != WARMUP_STEPS}
    return f"{norm}-lr{values['optim.lr']:g}-seed{values['seed']}-{digest(values)}"


def program_key(config: Config, corpus_fingerprint: str) -> str:
    """Returns a key that is equal for runs that can train in one stack."""
    shared = {
        key: value
        for key, value in settings(config, corpus_fingerprint).items()
        if key not in keys_with(Role.PER_RUN)
    }
    return digest({**shared, "run": dataclasses.asdict(config.run)})


def _by_value(value: Any) -> Any:
    """Makes 50 and 50.0 the same setting."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def user_targets(config: Config) -> dict[str, str]:
    """Returns the user's classes and functions that the config names, by their SOURCE_KEYS."""
    arch, optim = config.arch, config.optim
    names = arch.factory or arch.block or "", optim.name, optim.schedule, config.norm["_target_"]
    targets = dict(zip(SOURCE_KEYS, map(str, names), strict=True))
    if targets["norm.source"].rpartition(".")[0] == "repro.model.variants":
        del targets["norm.source"]
    if re.fullmatch(r"torch\.optim\.[A-Z]\w+", optim.name):
        del targets["optim.source"]
    return {key: target for key, target in targets.items() if "." in target}


def model_targets(config: Config) -> list[str]:
    """Returns the user's factory, block and variant, as far as the config names any."""
    return [name for key, name in user_targets(config).items() if not key.startswith("optim.")]


def optimizer_targets(config: Config) -> list[str]:
    """Returns the user's optimiser or update rule, and schedule, as far as it names any."""
    return [name for key, name in user_targets(config).items() if key.startswith("optim.")]


def _source_digests(config: Config) -> dict[str, str]:
    """Hashes the user's code that the config names, so that editing it makes new runs."""
    # A variant's digest is of its own file alone. Its revision covers what it imports.
    digests = {
        key: source_digest(target, with_imports=key != "norm.source")
        for key, target in user_targets(config).items()
    }
    return {key: found for key, found in digests.items() if found}


def proportional_tie(value: float, lr: float) -> str:
    return f"{value / lr:.4g} x LR"


def inverse_tie(value: float, lr: float) -> str:
    return f"{value * lr:.4g} / LR"
