"""Reproduce, detect and diagnose Transformer training instabilities."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro.analysis.alerts import Alert
    from repro.curves.frames import load_head_maps, load_runs
    from repro.integrations.loading import load_model
    from repro.integrations.recorder import Recorder
    from repro.integrations.trainer import TrainerCallback
    from repro.integrations.watch import watch
    from repro.model.block import Block
    from repro.model.variants import Shape, Variant
    from repro.training.schedule import Schedule
    from repro.training.update_rules import UpdateRule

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

# Loaded on first use, so that the command line and the report start without torch.
_HOMES = {
    "Alert": "repro.analysis.alerts",
    "Block": "repro.model.block",
    "Recorder": "repro.integrations.recorder",
    "Schedule": "repro.training.schedule",
    "Shape": "repro.model.variants",
    "TrainerCallback": "repro.integrations.trainer",
    "UpdateRule": "repro.training.update_rules",
    "Variant": "repro.model.variants",
    "load_head_maps": "repro.curves.frames",
    "load_model": "repro.integrations.loading",
    "load_runs": "repro.curves.frames",
    "watch": "repro.integrations.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
