"""`trackdiag upload`: send a stored record and its checkpoints to W&B."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import wandb

from trackdiag.core.notices import InputError
from trackdiag.core.records import Report
from trackdiag.sinks.wandb.checkpoints import log_checkpoint
from trackdiag.sinks.wandb.outbox import outbox_of
from trackdiag.sinks.wandb.replay import replaying, rows_from
from trackdiag.sinks.wandb.runs import close_run, open_run
from trackdiag.store import checkpoints
from trackdiag.store.history import History, load
from trackdiag.store.runs import find_runs

_PATIENCE = 120.0  # seconds in one call to W&B


def upload(path: str, project: str | None, entity: str | None) -> None:
    """Send each run under `path` as a new W&B run, so that the rows which the first one did send are not doubled."""
    runs = [run for run in find_runs([path]) if run.record is not None]
    if not runs:
        raise InputError(f"{path} holds no record to upload")
    offline = os.environ.get("WANDB_MODE") == "offline"
    if not offline and not wandb.login(prompt=False, verify=False):
        raise InputError("uploading needs a W&B login: run `wandb login`")
    for stored in runs:
        folder = stored.folder if stored.folder.is_dir() else stored.folder.parent
        identity = {"project": "trackdiag", **stored.info.get("wandb", {}), "id": None, "name": stored.name}
        identity |= {key: value for key, value in (("project", project), ("entity", entity)) if value}
        config = stored.info.get("config", {})
        run = open_run(folder, identity, config, "offline" if offline else "online", patient=True)
        try:
            _send(run, load(stored.folder), config.get("diagnostics", {}))
            for file in checkpoints.whole_ones(folder / checkpoints.FOLDER):
                log_checkpoint(run, file)
            _wait(run)
        finally:
            close_run(run)


def _send(run: Any, history: History, options: Mapping[str, Any]) -> None:
    with replaying(run, history, options) as sink:
        for count, report in enumerate(rows_from(history)):
            sink.log(report)
            if count % 8 == 0:  # so that no backlog builds up, to be thinned
                _wait(run)
        if history.findings:
            sink.log(Report(history.findings[-1].step, findings=tuple(history.findings), sampled=False))
        sink.close()
        _wait(run)


def _wait(run: Any) -> None:
    if not outbox_of(run).wait(_PATIENCE):
        raise InputError("W&B has stopped answering; run the upload again later")
