"""Registers trackdiag's kinds of chart as presets of a W&B entity."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

import wandb

from trackdiag.core.notices import say
from trackdiag.sinks.wandb.patience import within
from trackdiag.views import by_run

REGISTER_SECONDS = 10
_registered: set[tuple[str, str]] = set()  # each a server and a preset's id
_refused: set[str] = set()  # the ids of runs


def register(entity: str, kind: str, public: bool = False) -> str:
    """Register one kind of chart, unless it is a preset already. Returns its id.

    A private preset is for the entity's members alone (`access`, in the docs of `Api.create_custom_chart`). The SDK
    cannot change a preset, so a public one has a name of its own.
    """
    name, access = by_run.preset_name(kind) + "-public" * public, "public" if public else "private"

    def ask() -> None:
        wandb.Api().create_custom_chart(entity, name, f"trackdiag {kind}", "vega2", access, by_run.preset(kind))  # type: ignore[arg-type]

    if (preset := (wandb.setup().settings.base_url, f"{entity}/{name}")) in _registered:
        return preset[1]
    try:
        within(REGISTER_SECONDS, ask)
    except Exception as error:  # not a wandb.Error
        # The name holds a hash of the spec, so a conflict means that this very preset is there already.
        if getattr(getattr(error, "response", None), "http_status", None) != HTTPStatus.CONFLICT:
            raise
    _registered.add(preset)
    return preset[1]


def preset_id(run: Any, kind: str, public: bool) -> str | None:
    """The preset's id, or None unless it is known to exist, because a panel on a missing preset is empty."""
    if run.offline or not run.entity or run.id in _refused:
        return None
    try:
        return register(run.entity, kind, public)
    except Exception as error:
        _refused.add(run.id)  # so that the other kinds do not wait too
        say(f"the chart presets could not be registered ({error}), so this run gets pictures in their place")
        return None
