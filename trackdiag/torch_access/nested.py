"""Tensors inside the containers that models take and return: tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution

Path = tuple[Any, ...]


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Every tensor in `value`, in order, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
        return
    # vars(), since a Distribution's properties compute and cache new tensors.
    for key, child in vars(value).items() if isinstance(value, Distribution) else _children(value):
        yield from tensors(child, (*path, key))


def replace(value: Any, change: Callable[[Path, Any], Any], path: Path = (), kind: Any = Tensor) -> Any:
    """A copy of `value` with `change(path, tensor)` in the place of each tensor, or of each value of another `kind`."""
    if isinstance(value, kind):
        return change(path, value)
    children = {key: replace(child, change, (*path, key), kind) for key, child in _children(value)}
    if not children:
        return value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(children.values())
    if isinstance(value, tuple | list):
        return tuple(children.values()) if isinstance(value, tuple) else list(children.values())
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return children
    clone: Any = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, Mapping):
            clone[key] = child
        else:
            object.__setattr__(clone, key, child)
    return clone


def first_floating(value: Any) -> Tensor | None:
    return next((t for _, t in tensors(value) if t.is_floating_point() or t.is_complex()), None)


def base_distribution(output: Any) -> Any:
    """The distribution that a policy returned, before any squashing."""
    for candidate in (output, *(output[:1] if isinstance(output, tuple | list) else ())):
        candidate = getattr(candidate, "distribution", candidate)  # Stable-Baselines3 wraps torch's
        if isinstance(candidate, Distribution):
            while isinstance(candidate, Independent | TransformedDistribution):
                candidate = candidate.base_dist
            return candidate
    return None
