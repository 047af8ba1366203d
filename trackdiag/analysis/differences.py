"""Finds the config values that tell a sweep's runs apart."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trackdiag.store import run_file
from trackdiag.store.runs import Run


def differences(runs: Sequence[Run]) -> list[dict[str, str]]:
    """For each run, the config values in which the runs differ, by their dotted names.

    The seed is left out, and so is a value that only follows from the choice of a config group. Runs that have no
    config are told apart by their folders.
    """
    if not all("config" in run.info for run in runs):
        shared = os.path.commonpath([run.folder.absolute().parent for run in runs])
        return [{"run": os.path.relpath(run.folder.absolute(), shared)} for run in runs]
    configs = [run_file.flat(run.info["config"]) for run in runs]
    for key in {key for config in configs for key in config.get("norm.convert") or ()}:
        for config in (config for config in configs if key not in (config.get("norm.convert") or ())):
            config[f"norm.{key}"] = "as built"  # its default says nothing of a model that was not converted
    choices = [run.info.get("choices", {}) for run in runs]

    def column(sources: Sequence[Mapping[str, Any]], key: str) -> list[str]:
        values = (source.get(key, "") for source in sources)
        return [value if isinstance(value, str) else json.dumps(value) for value in values]

    columns = {key: column(choices, key) for own in choices for key in own if len(set(column(choices, key))) > 1}
    chosen = set(columns)
    groups = list(zip(*columns.values(), strict=True)) or [()] * len(runs)
    # Keys under `task.` come last, so that where a task copies a value, the original names the column.
    for key in sorted(
        dict.fromkeys(key for config in configs for key in config), key=lambda key: key.startswith("task.")
    ):
        values = column(configs, key)
        # A task's config file may set any key. The file of any other group sets only that group's keys.
        follows_its_group = (len(set(values)) == 1 or "task" in chosen or key.partition(".")[0] in chosen) and len(
            set(zip(groups, values, strict=True))
        ) == len(set(groups))
        is_a_copy = key.startswith("task.") and any(
            all(a in ("", b) for a, b in zip(values, c, strict=True)) for c in columns.values()
        )
        is_no_factor = key in ("resume", "norm.convert") or key.startswith("wandb.")
        is_no_factor |= bool(re.search("seed|random_state", key)) and values == column(configs, "seed")
        if not (follows_its_group or is_a_copy or is_no_factor or _is_only_newer(key, values)):
            columns[key] = values
    return [{key: values[i] for key, values in columns.items()} for i in range(len(runs))]


def _is_only_newer(key: str, values: Sequence[str]) -> bool:
    """A run lacks the settings that came after it. One that is off, or only measures, does not set later runs apart."""
    if len(given := set(values) - {""}) != 1:
        return False
    is_of_a_norm = key.startswith("norm.") or key.endswith((".eps", ".qk"))
    return key.startswith("diagnostics.") or (is_of_a_norm and given <= {"null", "false", "[]"})
