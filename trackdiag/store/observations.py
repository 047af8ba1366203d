"""The checks' observations and the findings' lines, as rows of the record's `meta` table, which version 1 has."""

from __future__ import annotations

import dataclasses
import json
import sqlite3
from collections.abc import Mapping
from typing import Any

from trackdiag.core.names import fingerprint
from trackdiag.core.observations import Observation

_OBSERVATION, _SOURCE = "observation/", "source/"
_FIELDS = frozenset(field.name for field in dataclasses.fields(Observation))


def to_meta(observation: Observation) -> dict[str, Any]:
    fields = dataclasses.asdict(observation) | {"evidence": {k: float(v) for k, v in observation.evidence.items()}}
    return {f"{_OBSERVATION}{observation.step}/{fingerprint(json.dumps(fields))}": fields}


def keys_at(step: int) -> str:
    """A glob on the keys of one step's observations."""
    return f"{_OBSERVATION}{step}/*"


def source_key(rule: str, severity: str, where: str) -> str:
    return f"{_SOURCE}{rule}/{severity}/{where}"


def split(meta: Mapping[str, Any]) -> tuple[dict[str, Any], list[Observation], dict[str, str]]:
    """The facts about the watch, the observations in order of step, and each finding's line by its `source_key`."""
    facts = {key: value for key, value in meta.items() if not key.startswith((_OBSERVATION, _SOURCE))}
    stored = (value for key, value in meta.items() if key.startswith(_OBSERVATION))
    observations = [Observation(**{name: one[name] for name in _FIELDS & one.keys()}) for one in stored]
    sources = {key: value for key, value in meta.items() if key.startswith(_SOURCE)}
    return facts, sorted(observations, key=lambda observation: observation.step), sources


def cut(connection: sqlite3.Connection, step: int) -> None:
    sql = (
        f"DELETE FROM meta WHERE key GLOB '{_OBSERVATION}*' AND CAST(substr(key, {len(_OBSERVATION) + 1}) AS INTEGER) "
        "> ?"
    )
    connection.execute(sql, (step,))
