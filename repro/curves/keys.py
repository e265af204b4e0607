"""Says which settings make runs one curve, one setting or one panel."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from repro.analysis.runs import Run
from repro.config.identity import keys_with, panel_keys
from repro.config.schema import Role

SHAPE_KEYS = keys_with(Role.SIZE)
# From a Recorder, a table, a report's own runs.csv, and a swept command.
OUTSIDE_SIZE_KEYS = ("model.size", "size", "panel", "args.size", "command.size_files")
# What may differ between the sizes of one setting.
SIZE_KEYS = (*SHAPE_KEYS, *OUTSIDE_SIZE_KEYS)
PANEL_KEYS = (*panel_keys(), *OUTSIDE_SIZE_KEYS)


def settings_key(settings: Mapping[str, Any], keys: Iterable[str] | None = None) -> str:
    """Returns a key that is equal where the values under `keys`, or under all keys, are."""
    chosen = sorted(settings) if keys is None else keys
    return json.dumps({key: settings[key] for key in chosen if settings.get(key) is not None})


def curve_key(run: Run) -> str:
    """Returns a key that is equal for the runs of one curve, once `apply_ties` has seen them."""
    return settings_key(run.settings)


def size_free_key(run: Run) -> str:
    """Returns a key that is equal for the curves of one setting at different model sizes."""
    return settings_key(run.settings, sorted(run.settings.keys() - set(SIZE_KEYS)))
