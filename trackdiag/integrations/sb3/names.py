"""Checks the user's `names` against an observation space, and names each input of the network."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import spaces

from trackdiag.core.notices import InputError
from trackdiag.core.records import element_names

GivenNames = list[str] | dict[str, list[str]] | None


def checked_names(names: Any) -> GivenNames:
    """Refuse what is wrong for any observation space."""
    if names is None:
        return None
    if isinstance(names, Mapping):
        by_key = {key: _listed(own, f"names[{key!r}]") for key, own in names.items()}
        _refuse_repeats(name for own in by_key.values() for name in own)
        return by_key
    listed = _listed(names, "names")
    _refuse_repeats(listed)
    return listed


def input_names(space: spaces.Space[Any], names: GivenNames) -> list[str] | dict[str, list[str]]:
    """A name for each score, by key for a `Dict` space. It raises if `names` does not fit the space."""
    if not isinstance(space, spaces.Dict):
        if isinstance(names, dict):
            raise InputError(f"names is a dict, but the observations are a {type(space).__name__}. Pass a list")
        return _names_of(space, names, "x", "the observation")
    keys = ", ".join(map(repr, space.spaces))
    if isinstance(names, list):  # Gymnasium sorts the keys, so a flat list would easily name the wrong features
        raise InputError(f"the observations are a Dict, so names must be a dict of lists. Its keys may be {keys}")
    given = names or {}
    for key in given:
        if key not in space.spaces:
            raise InputError(f"names has the key {key!r}, but the observations' keys are {keys}")
    by_key = {key: _names_of(part, given.get(key), key, f"the observation {key!r}") for key, part in space.items()}
    _refuse_repeats(name for own in by_key.values() for name in own)
    return by_key


def _names_of(space: spaces.Space[Any], given: list[str] | None, stem: str, what: str) -> list[str]:
    shape = tuple(map(int, space.shape or ()))
    size = math.prod(shape)
    # As in `trackdiag.saliency`, names for the last dimension alone ask for the mean over the others.
    if given is not None and len(given) not in (size, *shape[-1:]):
        last = f", or {shape[-1]} for its last dimension" if len(shape) > 1 else ""
        kind = f"{type(space).__name__} of shape {shape}"
        raise InputError(f"names has length {len(given)}, but {what} is a {kind} and needs {size}{last}")
    names = given or list(element_names(stem, shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # the network gets a column for each value
        counts = [space.n] if isinstance(space, spaces.Discrete) else space.nvec.flat
        return [f"{name}={value}" for name, count in zip(names, counts, strict=True) for value in range(count)]
    return names


def _listed(names: Any, what: str) -> list[str]:
    if isinstance(names, str | bytes | set | frozenset | Mapping) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must be a list with one string for each entry of the observation, not {names!r}")
    listed = list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{what} must hold strings, not {name!r}")
    return list(map(str, listed))


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"the feature name {name!r} is used twice")
