"""One line tells you what your PyTorch network is doing and, when training goes wrong, why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trackdiag.attribution.ablation import ablation
    from trackdiag.attribution.actions import action_importance, sensitivity, shuffled
    from trackdiag.attribution.saliency import saliency
    from trackdiag.checkpoints import load_checkpoint
    from trackdiag.diagnosis.engine import Rule, diagnose
    from trackdiag.monitor import Monitor
    from trackdiag.notices import InputError, TrackdiagWarning
    from trackdiag.policy import policy_stats
    from trackdiag.probes import Probe, probe
    from trackdiag.records import FeatureScores, Finding, Histogram, Report, TensorStats
    from trackdiag.sinks import Sink
    from trackdiag.sinks.tensorboard import TensorBoardSink
    from trackdiag.store.history import History, load
    from trackdiag.training.experiment import experiment
    from trackdiag.watching import watch

__version__ = "0.1.0"

# Imported on first use, so that reading a record loads no torch, and watching loads no wandb or hydra.
_HOMES = {
    "attribution.ablation": ("ablation",),
    "attribution.actions": ("action_importance", "sensitivity", "shuffled"),
    "attribution.saliency": ("saliency",),
    "checkpoints": ("load_checkpoint",),
    "diagnosis.engine": ("Rule", "diagnose"),
    "monitor": ("Monitor",),
    "notices": ("InputError", "TrackdiagWarning"),
    "policy": ("policy_stats",),
    "probes": ("Probe", "probe"),
    "records": ("FeatureScores", "Finding", "Histogram", "Report", "TensorStats"),
    "sinks": ("Sink",),
    "store.history": ("History", "load"),
    "sinks.tensorboard": ("TensorBoardSink",),
    "training.experiment": ("experiment",),
    "watching": ("watch",),
}
__all__ = [
    "FeatureScores",
    "Finding",
    "Histogram",
    "History",
    "InputError",
    "Monitor",
    "Probe",
    "Report",
    "Rule",
    "Sink",
    "TensorBoardSink",
    "TensorStats",
    "TrackdiagWarning",
    "ablation",
    "action_importance",
    "diagnose",
    "experiment",
    "load",
    "load_checkpoint",
    "policy_stats",
    "probe",
    "saliency",
    "sensitivity",
    "shuffled",
    "watch",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"trackdiag.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'trackdiag' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
