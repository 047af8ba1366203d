"""The keys that a record can give a series for, and those that a glob names."""

from __future__ import annotations

import collections
import fnmatch
from typing import TYPE_CHECKING

import numpy as np

from trackdiag.core.groups import BY_BLOCK, BY_ROLE, grouped_series
from trackdiag.core.magnitudes import percentile_in
from trackdiag.core.notices import near
from trackdiag.core.records import SIGNALS, STATISTICS, Series

if TYPE_CHECKING:
    from trackdiag.store.history import History


def known_keys(history: History, like: str) -> list[str]:
    """There is no end to the percentiles, so it lists only the one in `like`."""
    names = history._query("SELECT kind, name FROM names WHERE kind != 'features' ORDER BY id")
    keys = [name for kind, name in names if kind == "scalar"]
    section = like.partition("/")[0]
    for signal in SIGNALS:
        sections = [f"{signal}_{statistic}" for statistic in (*STATISTICS, "rms")]
        sections += ["update_ratio"] * (signal == "update" and any(kind == "param" for kind, _ in names))
        sections += [section] * ((percentile_in(section) or ("",))[0] == signal)
        keys += [f"{own}/{name}" for own in sections for kind, name in names if kind == signal]
    ends = history.sample_steps()
    grouped = (key for step in {*ends[:1], *ends[-1:]} for key in grouped_series(history.report(step, False)))
    return list(dict.fromkeys([*keys, *grouped]))


def unknown(history: History, key: str) -> KeyError:
    keys = known_keys(history, key)
    section = near(key.partition("/")[0], {own.partition("/")[0] for own in keys}, most=3).split(", ")
    alike = [own for own in keys if own.partition("/")[0] in section]  # comparing with them all could take seconds
    return KeyError(f"the record has no {key!r}. The nearest keys are: {near(key, alike)}")


def select(history: History, pattern: str) -> dict[str, Series]:
    """The series of one key, or of all that match a glob. Brackets are plain, as in `expert_load/router[3]`."""
    keys = known_keys(history, pattern)
    glob = pattern.replace("[", "[[]")
    chosen = [pattern] if pattern in keys else [key for key in keys if fnmatch.fnmatchcase(key, glob)]
    if not chosen:
        raise unknown(history, pattern)
    pooled = {key for key in chosen if key.partition("/")[0] in (*BY_BLOCK, *BY_ROLE) and key not in history.logged}
    grouped = of_groups(history) if pooled else {}
    return {key: grouped[key] if key in pooled else history.series(key) for key in chosen}


def of_groups(history: History) -> dict[str, Series]:
    """Every series by block and by role, in one pass over the samples."""
    found: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for step in history.sample_steps():
        for key, value in grouped_series(history.report(step, histograms=False)).items():
            found[key][step] = value
    return {key: Series(np.array(list(own)), np.array(list(own.values()))) for key, own in found.items()}
