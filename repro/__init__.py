"""Reproduce, detect and diagnose Transformer training instabilities."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro.analysis.alerts import Alert
    from repro.external.recorder import Recorder
    from repro.external.trainer import TrainerCallback
    from repro.external.watching import watch
    from repro.model.variants import Shape, Variant

__all__ = ["Alert", "Recorder", "Shape", "TrainerCallback", "Variant", "watch"]

# Loaded on first use, so that the command line and the report start without torch.
_HOMES = {
    "Alert": "repro.analysis.alerts",
    "Recorder": "repro.external.recorder",
    "Shape": "repro.model.variants",
    "TrainerCallback": "repro.external.trainer",
    "Variant": "repro.model.variants",
    "watch": "repro.external.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
