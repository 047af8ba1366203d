"""Tells whether a job is part of a Hydra `--multirun`, and gives its W&B group and name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from trackdiag.core.names import escaped, shortened

SWEEP_FILE = "multirun.yaml"
_LONGEST_NAME = 128


def is_multirun() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def is_first_job() -> bool:
    """True for a single run too."""
    return not is_multirun() or not HydraConfig.get().job.num


def name_of_a_single_run() -> str | None:
    """Its task and the overrides that bear on training, as in `digits norm.placement=post`."""
    if is_multirun() or "task" not in (chosen := choices()):
        return None
    own = (text.lstrip("+") for text in _own_overrides())
    kept = (text for text in own if not text.startswith(("task=", "resume=", "wandb.")))
    return shortened(escaped(" ".join([chosen["task"], *kept])), _LONGEST_NAME)


def _own_overrides() -> list[str]:
    """As they were written. Resolving them would put a secret from the environment into the run's name."""
    written: Any = OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)
    return written


def choices() -> dict[str, str]:
    """The config groups that the job chose, such as its task."""
    chosen = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    return {group: name for group, name in chosen.items() if name and not group.startswith("hydra/")}


def group_of(sweep: Path) -> str:
    return f"{sweep.parent.name}_{sweep.name}"  # by default, its date and time


def group_and_name(folder: Path) -> tuple[str | None, str | None]:
    """The sweep's group, and the job's overrides that differ between jobs. (None, None) outside a sweep."""
    if not is_multirun():
        return None, None
    parser, own, swept = OverridesParser.create(), _own_overrides(), swept_keys(folder)
    differing = [text for text in own if parser.parse_override(text).key_or_group in swept]
    return group_of(_sweep_above(folder)), ",".join(differing or own) or None


def swept_keys(folder: Path) -> set[str]:
    """The keys that differ between the job in `folder` and the others of its sweep."""
    parsed = OverridesParser.create().parse_overrides(_sweep_overrides(_sweep_above(folder)))
    return {override.key_or_group for override in parsed if override.is_sweep_override()}


def _sweep_above(folder: Path) -> Path:
    return next((above for above in folder.parents if (above / SWEEP_FILE).exists()), folder.parent)


def _sweep_overrides(sweep: Path) -> list[str]:
    if not (sweep / SWEEP_FILE).exists():
        return []
    hydra = OmegaConf.load(sweep / SWEEP_FILE).hydra
    by_key = {key: f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()}
    return list((by_key | {text.partition("=")[0]: text for text in hydra.overrides.task}).values())
