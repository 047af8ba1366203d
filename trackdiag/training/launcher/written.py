"""Finds the settings that the user wrote, which the composed config cannot tell from its defaults."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from trackdiag.store import run_file
from trackdiag.training.config.files import FileConfigSource
from trackdiag.training.launcher import multirun


def written_keys() -> set[str]:
    """The keys of the job's overrides, and of the files that it chose from a `--config-dir`."""
    if not HydraConfig.initialized():
        return set()
    hydra = HydraConfig.get()
    keys = {text.partition("=")[0].lstrip("+") for text in hydra.overrides.task}
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line" and source.schema == "file":
            reader = FileConfigSource(source.provider, source.path)
            for name in (f"{group}/{option}" for group, option in multirun.choices().items()):
                if Path(source.path, f"{name}.yaml").is_file():
                    loaded = reader.load_config(name)
                    values: Any = OmegaConf.to_container(loaded.config)
                    if loaded.header["package"] == "_global_" and isinstance(values, dict):
                        keys |= set(run_file.flat(values))
    return keys
