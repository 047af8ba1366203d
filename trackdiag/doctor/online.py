"""The doctor's steps on W&B: a tiny run, which it then reads back through the public API."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import wandb

import trackdiag
from trackdiag.doctor import local
from trackdiag.doctor.local import Fault
from trackdiag.sinks.keys import STEP
from trackdiag.sinks.wandb.checkpoints import log_checkpoint
from trackdiag.sinks.wandb.patience import within
from trackdiag.sinks.wandb.presets import register
from trackdiag.sinks.wandb.rows import CHART_TABLES
from trackdiag.sinks.wandb.runs import close_run, open_run
from trackdiag.store import checkpoints
from trackdiag.views import by_run, tables

T = TypeVar("T")
SECONDS, _UPLOAD_SECONDS = 10, 60
_HISTOGRAM, _CHART = "grad_hist/0.weight", "views/grad_rms"


def why_not_online() -> str | None:
    if (mode := os.environ.get("WANDB_MODE", "online")) != "online":
        return f"WANDB_MODE is {mode}"
    wandb.setup(wandb.Settings(silent=True))
    return None if wandb.login(prompt=False, verify=False) else "there is no login. `wandb login` adds one"


def _once_it_is_there(read: Callable[[], T]) -> T:
    """W&B takes a moment to store what it was sent."""
    deadline = time.monotonic() + SECONDS
    while True:
        try:
            return within(SECONDS, read)
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class TinyRun:
    """Each method is a step, in this order."""

    def __init__(self, project: str, entity: str | None, folder: Path) -> None:
        self._project, self._entity, self._folder = project, entity, folder
        self._id = self.url = ""

    def server(self) -> str:
        host = wandb.setup().settings.base_url
        try:
            default = within(SECONDS, lambda: wandb.Api().default_entity)
        except Exception as error:
            raise Fault(f"{host} could not be reached, or refused the login: {error}") from None
        self._entity = self._entity or os.environ.get("WANDB_ENTITY") or default
        return f"{host} accepts the login, for the entity {self._entity}"

    def upload(self) -> str:
        self._folder.mkdir()
        identity = {"project": self._project, "entity": self._entity, "name": "doctor", "job_type": "doctor"}
        run = open_run(self._folder, identity, {}, "online", patient=True)
        self._id, self.url = run.id, run.url
        try:
            state = {"model": local.train(self._folder, run).state_dict()}
            log_checkpoint(run, checkpoints.save(self._folder / checkpoints.FOLDER, state, {"step": local.STEPS}, 1))
        finally:
            is_whole = within(_UPLOAD_SECONDS, functools.partial(close_run, run))
        if not is_whole:
            raise Fault("W&B stopped answering before it had the whole run")
        return f"a run of {local.STEPS} steps was sent"

    def _stored(self) -> Any:
        return wandb.Api().run(f"{self._entity}/{self._project}/{self._id}")

    def _table(self, key: str) -> list[dict[str, Any]]:
        run = self._stored()
        if key not in run.summary_metrics:
            raise Fault(f"the run in W&B has no {key}")
        with run.file(run.summary_metrics[key]["path"]).download(str(self._folder / "read"), replace=True) as file:
            table = json.load(file)
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def histograms(self) -> str:
        sent = {r.step: r.tensors["grad"]["0.weight"].histogram for r in trackdiag.load(self._folder).reports}

        def read() -> None:
            rows = self._stored().history(pandas=False)
            found = {row[STEP]: row[_HISTOGRAM].get("values") for row in rows if row.get(_HISTOGRAM)}
            if found != {step: own and own.counts.tolist() for step, own in sent.items()}:
                raise Fault(f"{_HISTOGRAM} came back at the steps {list(found)}, and differs from what was sent")

        _once_it_is_there(read)
        return f"{len(sent)} came back with the counts that were sent"

    def tables(self) -> str:
        sent = tables.layer_rows(trackdiag.load(self._folder).reports[-1])
        if _once_it_is_there(lambda: self._table("tables/layers")) != sent:
            raise Fault("tables/layers differs from what was sent")
        return "the layer table came back as it was sent"

    def presets(self) -> str:
        """The API cannot read a preset itself, only the panel that names it."""
        try:
            preset = register(str(self._entity), by_run.kind_of("grad_rms", "heatmap"))
        except Exception as error:
            raise Fault(f"W&B refused to register a chart preset ({error}), so runs get pictures instead") from None

        def read() -> None:
            panel = self._stored().rawconfig.get("_wandb", {}).get("visualize", {}).get(_CHART, {})
            if panel.get("panel_config", {}).get("panelDefId") != preset:
                raise Fault(f"the run in W&B has no panel on the preset {preset}")
            self._table(f"{CHART_TABLES}/{_CHART}_table")

        _once_it_is_there(read)
        return f"{preset} is registered, and the run has its panel and its table"

    def checkpoint(self) -> str:
        name, file = f"model-{self._id}:step-{local.STEPS}", checkpoints.file_name(local.STEPS)

        def read() -> str:
            artifact = wandb.Api().artifact(f"{self._entity}/{self._project}/{name}")
            return artifact.download(str(self._folder / "read"), skip_cache=True)

        if Path(_once_it_is_there(read), file).read_bytes() != (self._folder / checkpoints.FOLDER / file).read_bytes():
            raise Fault(f"{name} differs from the file that was sent")
        return f"{name} came back byte for byte"
