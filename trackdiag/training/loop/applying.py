"""Applies the `norm.*` settings to a task's model, and finds the settings that have no effect on the task."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig

from trackdiag.conversion.convert import convert_norms
from trackdiag.conversion.existing import is_a_norm
from trackdiag.core.notices import InputError
from trackdiag.core.records import spoken
from trackdiag.training.config import norms
from trackdiag.training.loop.task import Task

_USED_BY = {"qk": "the built-in transformers use", "encoder": "the entity tasks use"}


def convert(task: Task, norm: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Returns a line on each setting that changed the model, and the reason for each that could not."""
    done, refused = [], {}
    if unknown := set(norm.get("convert") or ()) - set(norms.CONVERTIBLE):
        raise InputError(f"norm.convert may list {', '.join(norms.CONVERTIBLE)}, not {unknown.pop()!r}")
    for key in (key for key in norms.CONVERTIBLE if key in (norm.get("convert") or ())):
        try:
            changes = convert_norms(task.model, **{key: norm[key]})
        except InputError as error:
            refused[f"norm.{key}"] = str(error)
            continue
        for name in list(changes)[:1]:
            count = f"{len(changes)} modules, starting with " if len(changes) > 1 else ""
            done.append(f"norm.{key}={str(norm[key]).lower()} changed {count}{spoken(name)}: {changes[name]}")
    return done, refused


def without_effect(cfg: DictConfig, task: Task, written: Collection[str]) -> dict[str, str]:
    """Why each setting that the user wrote changes nothing, by its key. `cfg` still has its interpolations."""
    found = {}
    has_norms = any(map(is_a_norm, task.model.modules()))
    for key in norms.chosen(cfg, written):
        is_read = norms.is_read_by_the_task(cfg, key)
        if key in _USED_BY and not is_read:
            found[f"norm.{key}"] = f"only {_USED_BY[key]} it"
        elif key in ("kind", "affine", "eps") and not has_norms and (not is_read or cfg.norm.placement == "none"):
            hint = "" if cfg.norm.placement == "none" else ", and norm.placement=pre would add some"
            found[f"norm.{key}"] = f"the model has no norm layers{hint}"
    others = task._unused_settings()
    if cfg.schedule.decay_steps is None:
        others["schedule.final_fraction"] = "the rate does not decay unless schedule.decay_steps is set"
    return found | {key: why for key, why in others.items() if key in written}
