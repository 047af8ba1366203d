"""Which config a resumed run may have, and which checkpoint it starts from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trackdiag import checkpoints
from trackdiag.notices import InputError, say
from trackdiag.store import run_file
from trackdiag.training import credentials, ranks

# Everything else decides what the weights and the optimizer's state mean.
_MAY_CHANGE = (
    "steps",
    "resume",
    "device",
    "evaluate_every",
    "stop_on_error",
    "tensorboard",
    "clip_grad_norm",
    "optimizer.lr",
)
_MAY_CHANGE_BELOW = ("schedule.", "diagnostics.", "checkpoint.", "wandb.mode")


def stored_config(folder: Path) -> dict[str, Any]:
    stored = run_file.read(folder).get("config")
    if stored is None:
        why = f"it holds no {run_file.FILE_NAME}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"resume={folder} must be the folder of an earlier run, but {why}")
    return stored


def _check_fits(folder: Path, wanted: dict[str, Any]) -> None:
    stored, asked = run_file.flat(stored_config(folder)), run_file.flat(wanted)
    changed = [
        key
        for key in {**stored, **asked}
        if key in stored or key.startswith(("task.", "optimizer."))  # the rest is new in a later release
        if stored.get(key) not in (asked.get(key), credentials.HIDDEN)
        if key not in _MAY_CHANGE and not key.startswith(_MAY_CHANGE_BELOW)
    ]
    if changed:
        key = min(changed, key=lambda key: key.startswith("task."))  # the setting, not the copy that the task takes
        raise InputError(
            f"{key}={asked.get(key)} does not fit the run in {folder}, which has {key}={stored.get(key)}. "
            f"A resume may change {', '.join(_MAY_CHANGE)}, {', '.join(k.rstrip('.') for k in _MAY_CHANGE_BELOW)}"
        )


def checkpoint_for(cfg: Any, wanted: dict[str, Any]) -> dict[str, Any] | None:
    if cfg.resume is None:
        return None
    folder = Path(cfg.resume).expanduser()
    _check_fits(folder, wanted)
    if not checkpoints.saved(folder / checkpoints.FOLDER):
        say(f"{folder} has no checkpoint yet, so its run starts again from the first step")
        return None
    checkpoint = checkpoints.load_checkpoint(folder)
    if cfg.steps < checkpoint["step"]:
        raise InputError(f"steps={cfg.steps} is less than the {checkpoint['step']} that {folder} has done")
    if len(checkpoint["random"]) != ranks.world_size():
        raise InputError(f"the run in {folder} had {len(checkpoint['random'])} processes; resume it with as many")
    return checkpoint
