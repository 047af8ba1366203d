"""Sends again, on a resume, the rows and checkpoints that an earlier process lost to a kill or an outage."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackdiag.sinks.keys import STEP
from trackdiag.sinks.wandb.checkpoints import log_checkpoint
from trackdiag.sinks.wandb.private import values_in_run_file
from trackdiag.sinks.wandb.replay import replaying, rows_from
from trackdiag.store import checkpoints, run_file
from trackdiag.store.history import load


def catch_up(run: Any, folder: Path, options: Mapping[str, Any]) -> None:
    """Send what W&B lacks, as a watch with these `options` would. Call it once the record has been cut back."""
    if run.disabled or run_file.read(folder).get("unsent", 0) <= 1:  # this process is counted too
        return
    history = load(folder)
    with replaying(run, history, options) as sink:
        # The last step is sent again, since its sample and its logged values may have been separate rows.
        for report in rows_from(history, _last_step_sent(run, folder)):
            sink.log(report)
    for file in checkpoints.whole_ones(folder / checkpoints.FOLDER):
        log_checkpoint(run, file)
    run_file.update(folder, unsent=1)


def _last_step_sent(run: Any, folder: Path) -> int:
    if not run.offline:
        return run.summary.get(STEP, 0)
    parts = sorted(folder.glob("wandb/offline-run-*/*.wandb"), reverse=True)
    own = (file for file in parts if file.name == f"run-{run.id}.wandb" and file.parent != Path(run.dir).parent)
    return next(filter(None, map(_last_step_in, own)), 0)


def _last_step_in(file: Path) -> int:
    """The last step in an offline run's file. It is 0 if the file cannot be read, so that all is sent again."""
    try:
        return int(max(values_in_run_file(file, STEP), default=0))
    except OSError:
        return 0
