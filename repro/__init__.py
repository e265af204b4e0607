"""Reproduce, detect and diagnose Transformer training instabilities."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from repro.moved import OldNames

if TYPE_CHECKING:
    from repro.analysis.alerts import Alert
    from repro.analysis.frames import load_head_maps, load_runs
    from repro.external.loading import load_model
    from repro.external.recorder import Recorder
    from repro.external.trainer import TrainerCallback
    from repro.external.watching import watch
    from repro.model.block import Block
    from repro.model.variants import Shape, Variant
    from repro.training.learning_rates import Schedule
    from repro.training.rules import UpdateRule

__all__ = [
    "Alert",
    "Block",
    "Recorder",
    "Schedule",
    "Shape",
    "TrainerCallback",
    "UpdateRule",
    "Variant",
    "load_head_maps",
    "load_model",
    "load_runs",
    "watch",
]

sys.meta_path.insert(0, OldNames())

# Loaded on first use, so that the command line and the report start without torch.
_HOMES = {
    "Alert": "repro.analysis.alerts",
    "Block": "repro.model.block",
    "Recorder": "repro.external.recorder",
    "Schedule": "repro.training.learning_rates",
    "Shape": "repro.model.variants",
    "TrainerCallback": "repro.external.trainer",
    "UpdateRule": "repro.training.rules",
    "Variant": "repro.model.variants",
    "load_head_maps": "repro.analysis.frames",
    "load_model": "repro.external.loading",
    "load_runs": "repro.analysis.frames",
    "watch": "repro.external.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
