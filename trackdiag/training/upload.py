"""Send a stored record to W&B: all of it afterwards, or the rows that a killed process lost."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import wandb

from trackdiag import checkpoints
from trackdiag.notices import InputError, Notices
from trackdiag.records import Report
from trackdiag.sinks.keys import STEP
from trackdiag.sinks.wandb.checkpoints import log_checkpoint
from trackdiag.sinks.wandb.outbox import outbox_of
from trackdiag.sinks.wandb.sink import WandbSink
from trackdiag.store.history import History, load, stored_reports
from trackdiag.store.runs import find_runs
from trackdiag.training.wandb_run import close_run, open_run

_PATIENCE = 120.0  # seconds in one call to W&B


def upload(path: str, project: str | None, entity: str | None) -> None:
    """As a new run, so that rows which the first one did send are not doubled."""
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
        run = open_run(
            folder, identity, stored.info.get("config", {}), "offline" if offline else "online", patient=True
        )
        try:
            _send(run, load(stored.folder), after=-1, until=math.inf, media=True)
            for file in checkpoints.saved(folder / checkpoints.FOLDER):
                log_checkpoint(run, file)
            _wait(run)
        finally:
            close_run(run)


def catch_up(run: Any, folder: Path, step: int) -> None:
    """A killed process takes its last rows with it. Send again those up to the `step` that the run resumes from."""
    if not run.disabled and step:
        _send(run, load(folder), after=_last_step_sent(run, folder), until=step, media=False)


def _last_step_sent(run: Any, folder: Path) -> float:
    """One less than the last seen, since a step's sample and its logged values may be separate rows."""
    if not run.offline:
        return run.summary.get(STEP, 0) - 1
    steps = [0]
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        if file.parent != Path(run.dir).parent:
            command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
            for line in subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines():
                if '"history"' in line and (step := json.loads(line).get("history", {}).get("item", {}).get(STEP)):
                    steps.append(int(step))
    return max(steps) - 1


def _send(run: Any, history: History, after: float, until: float, media: bool) -> None:
    sink = WandbSink(run, commit=True, name="", first_media=math.inf, notices=Notices(), flush=lambda: None)
    sink.read_record = lambda: history
    sink.attach(sys.maxsize)
    outbox_of(run).paced = False
    for count, report in enumerate(stored_reports(history, [s for s in history.steps if after < s <= until], True)):
        if after < report.step <= until:
            sink.log(dataclasses.replace(report, findings=()))
        if media and count % 8 == 0:
            _wait(run)
    if media and history.findings:
        sink.log(Report(history.findings[-1].step, findings=tuple(history.findings), sampled=False))
    if media:
        sink.close()
    else:
        sink.detach()
        outbox_of(run).paced = not run.offline


def _wait(run: Any) -> None:
    if not outbox_of(run).wait(_PATIENCE):
        raise InputError("W&B has stopped answering; run the upload again later")
