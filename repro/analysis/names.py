"""Names runs by what was swept, as in `norm=none model.width=64 lr=0.1`."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from repro.config.identity import CODE_KEYS, DERIVED_KEYS, SIZE_FILES, curve_settings, keys_with
from repro.config.schema import Role
from repro.iterables import group
from repro.store.records import Header, Record
from repro.store.run_folder import RunFolder
from repro.store.sweep_record import read_headers
from repro.text import printable

SHAPE_KEYS = keys_with(Role.SIZE)


def names_in_sweep(folders: Iterable[RunFolder]) -> dict[RunFolder, str]:
    """Names these runs among all that lie beside them, so that every command names them alike."""
    folders = list(folders)
    one_of_each = {folder.path.parent: folder for folder in folders}.values()
    beside = [other for folder in one_of_each for other in folder.siblings()]
    return run_names(read_headers({*folders, *beside}))


def run_names(headers: Mapping[RunFolder, Header | None]) -> dict[RunFolder, str]:
    """Names each run by its norm, its LR, and whatever else varies between these runs.

    Where that does not tell two runs apart, their folders' names do.
    """
    known = {folder: header for folder, header in headers.items() if header}
    values = {folder: _values(header) for folder, header in known.items()}
    # What follows the LR was not swept, unless it follows it in several ways.
    keys = sorted(swept_keys([values[f] | (h.lr_ties or [{}])[0] for f, h in known.items()]))
    if len({*keys} & {*SHAPE_KEYS}) > 1 and all(map(_preset, values.values())):
        keys = ["model", *(key for key in keys if key not in SHAPE_KEYS)]
        values = {folder: own | {"model": _preset(own)} for folder, own in values.items()}
    has_seeds = len({header.seed for header in known.values()}) > 1
    names = {}
    for folder, header in known.items():
        swept = [override(key, values[folder][key]) for key in keys if key in values[folder]]
        seed = [f"seed={header.seed}"] * has_seeds
        norm = header.norm if header.origin == "command" else f"norm={header.norm}"
        names[folder] = " ".join([norm, *swept, f"lr={header.lr:g}", *seed])
    counts = Counter(names.values())
    names = {f: n if counts[n] == 1 else f"{n} ({f.path.name})" for f, n in names.items()}
    return {folder: printable(names.get(folder, folder.path.name)) for folder in headers}


def name_order(name: str) -> list[tuple[float, str]]:
    """Sorts names by their settings, and numbers by their value."""
    parts = re.findall(r"(?<==)(\d+\.?\d*(?:e[-+]\d+)?)|(.)", name)
    return [(float(number or 0), text) for number, text in parts]


def swept_keys(settings: Sequence[Record]) -> list[str]:
    """Returns the settings that vary between these runs.

    A variant's or a design's own keys count only where they vary under one name.
    """
    by_norm = group(settings, lambda own: own["norm.name"])
    by_arch = group(settings, lambda own: own.get("arch.name"))

    def varies(key: str) -> bool:
        groups = by_norm if key.startswith("norm.") else [list(settings)]
        if key != "arch.name" and key.startswith(("arch.", "model.tie_embeddings")):
            groups = by_arch
        return any(len({json.dumps(own.get(key)) for own in same}) > 1 for same in groups)

    return [*filter(varies, {key: None for own in settings for key in own})]


def override(key: str, value: Any) -> str:
    """Writes a setting as users type it."""
    key = "arch" if key == "arch.name" else key.replace("arch.arguments.", "arch.", 1)
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def _values(header: Header) -> Record:
    """Returns the settings that a user can choose, other than the LR and the seed."""
    probes = {key: value for key, value in header.settings.items() if key.startswith("probe.")}
    values = curve_settings(header.settings) | probes
    if header.origin != "trainer":
        return {key: value for key, value in values.items() if key not in (*CODE_KEYS, SIZE_FILES)}
    data, _, tokenizer = (header.facts.data or "").rpartition(", ")
    values |= {"data": data, "data.tokenizer": tokenizer} if data else {}
    return {key: value for key, value in values.items() if key not in DERIVED_KEYS}


def _preset(values: Record) -> str | None:
    return _presets().get(repr([values.get(key) for key in SHAPE_KEYS]))


@cache
def _presets() -> dict[str, str]:
    """Returns the choices of `model=`, by their shape."""
    from repro.config.compose import CONFIG_PATH  # Hydra is slow to import

    is_packaged = CONFIG_PATH.startswith("pkg://")
    root = resources.files("repro.configs") if is_packaged else Path(CONFIG_PATH)
    presets = {}
    for file in (root / "model").iterdir():
        if file.name.endswith(".yaml"):
            shape = yaml.safe_load(file.read_text())
            key = repr([shape.get(key.removeprefix("model.")) for key in SHAPE_KEYS])
            presets[key] = file.name.removesuffix(".yaml")
    return presets
