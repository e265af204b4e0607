"""Names for curves, panels and sizes."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from repro.analysis.runs import Run
from repro.config.fields import Role
from repro.config.identity import keys_with

SHAPE_KEYS = keys_with(Role.SIZE)
# These settings hold a ready-made name, not a value.
NAME_KEYS = ("panel", "curve")
UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}


def listed(items: Sequence[str], limit: int = 10) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    separator = "; " if any(", " in item for item in items[:limit]) else ", "
    return separator.join(items[:limit]) + more


def size_label(size: int) -> str:
    if size < 95_000:
        return f"{size / 1e3:.2g}k" if size >= 1000 else str(size)
    if size >= 1e9:
        return f"{size / 1e9:.3g}B"
    return f"{size / 1e6:.1f}M" if size < 10e6 else f"{size / 1e6:.0f}M"


def parse_size(text: str) -> int | None:
    """A parameter count such as 2.4M, 1.3e9 or 124,000,000. None for anything else."""
    text = text.strip().lower()
    if re.fullmatch(r"\d{1,3}([,_' ]\d{3})+|\d{1,3}(\.\d{3}){2,}", text, re.ASCII):
        text = re.sub(r"\D", "", text)
    # With three digits after it, a comma could be either kind of mark.
    number = r"\d+(?:\.\d+|,\d{1,2}|,\d{4,})?(?:e\+?\d+)?"
    if not (found := re.fullmatch(rf"({number}) ?([kmb]?)", text, re.ASCII)):
        return None
    count = float(found[1].replace(",", ".")) * UNITS[found[2]]
    is_whole = 1 <= count < 1e18 and math.isclose(count, round(count))
    return round(count) if is_whole else None


def describe(key: str, value: Any) -> str:
    if key in NAME_KEYS:
        return str(value or "")
    # As users type them.
    key = "arch" if key == "arch.name" else key.replace("arch.arguments.", "arch.", 1)
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def curve_name(run: Run, keys: Sequence[str]) -> str:
    parts = [describe(key, run.settings[key]) for key in keys if key in run.settings]
    return ", ".join(filter(None, [run.settings["norm.name"], *parts]))


def panel_title(run: Run, sizes: Sequence[int], keys: Sequence[str]) -> str:
    """`sizes` are those of the panel's curves, and `keys` tell it from the other panels."""
    settings, parts = run.settings, []
    if "panel" in settings:
        keys = list(dict.fromkeys(["panel", *keys]))
    elif sizes and all(key in settings for key in SHAPE_KEYS):
        span = " to ".join(dict.fromkeys(map(size_label, (min(sizes), max(sizes)))))
        width, depth, heads = (settings[f"model.{name}"] for name in ("width", "depth", "heads"))
        parts.append(f"{span} (width {width}, depth {depth}, {heads} heads)")
        keys = [key for key in keys if key not in ("model.width", "model.depth", "model.heads")]
    for key in keys:
        if key == "corpus" and key in settings:
            parts.append(f"{run.facts.get('data', 'corpus')} {str(settings[key])[:6]}")
        elif key in settings:
            parts.append(describe(key, settings[key]))
    return ", ".join(filter(None, parts))
