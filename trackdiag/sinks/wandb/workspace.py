"""Keeps one saved view in a W&B project, with the few panels that say the most about its runs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from trackdiag.core.notices import InputError, require, say
from trackdiag.sinks.keys import STEP
from trackdiag.sinks.wandb import patience

if TYPE_CHECKING:
    from trackdiag.analysis.comparison import Comparison

# W&B gives a person's views random names, so the one with this name is ours. It is not the name that the app shows.
VIEW = "trackdiag"
SAVE_SECONDS = 45
_HEALTH = [f"summary:trackdiag/{name}" for name in ("findings", "first_finding", "first_finding_step")]


def build_workspace(path: str, metric: str, public_presets: bool = False) -> str:
    """`trackdiag dashboard`: save the view of `ENTITY/PROJECT`, and return its URL."""
    if not re.fullmatch(r"[^/\s]+/[^/\\#?%:]+", path):
        raise InputError(f"name the W&B project as ENTITY/PROJECT, not {path!r}")
    require("wandb_workspaces.workspaces", "dashboard")
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise InputError("a workspace needs a W&B login: run `wandb login`. `trackdiag report` needs none")
    try:
        return patience.within(SAVE_SECONDS, functools.partial(_save, path, metric, public_presets))
    except Exception as error:
        raise InputError(f"W&B did not save the workspace in {path}: {error}") from error


@contextlib.contextmanager
def saved_meanwhile(run: Any, metric: str, public_presets: bool) -> Iterator[None]:
    """Save the view of an online run's project while the block runs, and say where it is."""
    if run is None or run.disabled or run.offline or not importlib.util.find_spec("wandb_workspaces"):
        yield
        return
    saving = patience.begin(functools.partial(_save_elsewhere, f"{run.entity}/{run.project}", metric, public_presets))
    saving.add_done_callback(_tell_the_link)
    yield
    _wait(saving)


def _save_elsewhere(path: str, metric: str, public_presets: bool) -> str:
    """In a process of its own, because wandb-workspaces draws from `random`, whose state belongs to the training."""
    flags = [f"--metric={metric}", *["--public-presets"] * public_presets]
    variables = {**os.environ, "WANDB_MODE": "online", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "trackdiag", "dashboard", path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=variables, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise InputError(done.stderr.strip().rpartition("\n")[2].removeprefix("trackdiag: error: "))
    return done.stdout.strip()


def open_on_a_sweep(path: str, comparison: Comparison, has_a_summary_run: bool) -> None:
    """Put the sweep's effects at the top of the view."""
    if importlib.util.find_spec("wandb_workspaces") and comparison.metric is not None:
        options = comparison.runs[0].info.get("config", {}).get("diagnostics", {})
        public = options.get("public_presets", False)
        saving = patience.begin(lambda: _save(path, str(comparison.metric), public, comparison, has_a_summary_run))
        _wait(saving)
        _tell_the_link(saving)


def _tell_the_link(saving: Future[str]) -> None:
    if saving.done() and saving.exception() is None:
        say(f"the W&B workspace is at {saving.result()}")


def _wait(saving: Future[str]) -> None:
    try:
        patience.result_of(saving, SAVE_SECONDS)
    except Exception as error:
        say(f"the W&B workspace was not saved ({error}). wandb.workspace=false turns it off")


def _save(
    path: str, metric: str, public: bool, comparison: Comparison | None = None, has_a_summary_run: bool = False
) -> str:
    from wandb_workspaces.workspaces.errors import ViewSpecConflictError

    from trackdiag.sinks.wandb import workspace_sections

    entity, project = path.split("/")
    presets = _registered(entity, workspace_sections.kinds(), public)

    def save() -> str:
        view = _our_view(entity, project)
        view.sections = workspace_sections.in_place_of(view.sections, presets, metric, comparison, has_a_summary_run)
        return view.save().url

    try:
        return save()
    except ViewSpecConflictError:  # another job has just saved it
        return save()


def _our_view(entity: str, project: str) -> Any:
    """The one that is there, with the filters and colours that people gave it, or else a new one."""
    from wandb_workspaces import workspaces

    columns = workspaces.RunsetSettings(pinned_columns=["run:displayName", *_HEALTH])
    new = workspaces.Workspace(entity, project, "trackdiag", [], workspaces.WorkspaceSettings(x_axis=STEP), columns)
    new._internal_name = f"nw-{VIEW}-v"  # `Workspace.save` would make up a name, and so a second view
    try:
        return workspaces.Workspace.from_url(new.url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
        return new


def _registered(entity: str, kinds: list[str], public: bool) -> dict[str, str]:
    from trackdiag.sinks.wandb.presets import register

    presets = {}
    try:
        for kind in kinds:
            presets[kind] = register(entity, kind, public)
    except Exception as error:
        say(f"the chart presets could not be registered ({error}), so the workspace shows pictures in their place")
    return presets
