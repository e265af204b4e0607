"""Reproduce, detect and diagnose Transformer training instabilities."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro.analysis.alerts import Alert
    from repro.api.study import Forecast, Study, load_study
    from repro.api.sweeps import SearchResult, run_search, run_sweep
    from repro.curves.frames import load_head_maps, load_runs
    from repro.errors import RunsFailed, UserError
    from repro.integrations.loading import load_model
    from repro.integrations.recorder import Recorder
    from repro.integrations.trainer import TrainerCallback
    from repro.integrations.watch import watch
    from repro.model.block import Block
    from repro.model.variants import Shape, Variant
    from repro.report.findings import Finding, diagnose
    from repro.training.schedule import Schedule
    from repro.training.update_rules import UpdateRule

__all__ = [
    "Alert",
    "Block",
    "Finding",
    "Forecast",
    "Recorder",
    "RunsFailed",
    "Schedule",
    "SearchResult",
    "Shape",
    "Study",
    "TrainerCallback",
    "UpdateRule",
    "UserError",
    "Variant",
    "diagnose",
    "load_head_maps",
    "load_model",
    "load_runs",
    "load_study",
    "run_search",
    "run_sweep",
    "watch",
]

# Loaded on first use, so that the command line and the report start without torch.
_HOMES = {
    "Alert": "repro.analysis.alerts",
    "Block": "repro.model.block",
    "Finding": "repro.report.findings",
    "Forecast": "repro.api.study",
    "Recorder": "repro.integrations.recorder",
    "RunsFailed": "repro.errors",
    "Schedule": "repro.training.schedule",
    "SearchResult": "repro.api.sweeps",
    "Shape": "repro.model.variants",
    "Study": "repro.api.study",
    "TrainerCallback": "repro.integrations.trainer",
    "UpdateRule": "repro.training.update_rules",
    "UserError": "repro.errors",
    "Variant": "repro.model.variants",
    "diagnose": "repro.report.findings",
    "load_head_maps": "repro.curves.frames",
    "load_model": "repro.integrations.loading",
    "load_runs": "repro.curves.frames",
    "load_study": "repro.api.study",
    "run_search": "repro.api.sweeps",
    "run_sweep": "repro.api.sweeps",
    "watch": "repro.integrations.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    """Lets a notebook complete the names that are not loaded yet."""
    return __all__
