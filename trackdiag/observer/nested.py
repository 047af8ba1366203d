"""Tensors inside the containers that models take and return: tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution

from trackdiag.observer.attributes import all_stored

Path = tuple[Any, ...]
PLAIN = frozenset({Tensor, type(None), bool, int, float, str})  # types that hold nothing, and so need no search


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(dict.items(value))
    if _is_a_mapping(value):
        if isinstance(value, MappingProxyType):
            return list(value.items())
        attributes = all_stored(value)  # since its methods are the user's code
        if (name := _wrapped(attributes)) is not None:
            return _children(attributes[name])
        return [(name, part) for name, part in attributes.items() if not _is_a_link(part)]
    if isinstance(value, tuple | list):
        return list(enumerate(list.__iter__(value) if isinstance(value, list) else tuple.__iter__(value)))
    if dataclasses.is_dataclass(type(value)):
        attributes = all_stored(value)
        return [(f.name, attributes[f.name]) for f in dataclasses.fields(type(value)) if f.name in attributes]
    return []


def _is_a_mapping(value: Any) -> bool:
    return issubclass(type(value), Mapping)  # `isinstance` would ask a proxy for its `__class__`


def _is_a_link(part: Any) -> bool:
    """Whether a mapping's attribute may lead back to the mapping, as the parent of an OmegaConf node does."""
    return _is_a_mapping(part) and not isinstance(part, dict)


def _wrapped(attributes: dict[str, Any]) -> str | None:
    """The attribute in which a mapping class keeps its items, if it keeps them in another mapping."""
    names = [name for name, part in attributes.items() if _is_a_mapping(part)]
    names = [name for name in names if not _is_a_link(attributes[name])] or names
    if len(names) == 1 and not any(isinstance(part, Tensor) for part in attributes.values()):
        return names[0]
    return next((name for name in names if next(tensors(attributes[name]), None)), None)


def tensors(value: Any, path: Path = (), within: tuple[int, ...] = ()) -> Iterator[tuple[Path, Tensor]]:
    """Every tensor in `value`, in order, with the keys that lead to it. No method of the user's containers runs."""
    if isinstance(value, Tensor):
        yield path, value
        return
    if id(value) in within:  # a batch may refer to itself
        return
    # vars(), since a Distribution's properties compute and cache new tensors.
    for key, child in vars(value).items() if isinstance(value, Distribution) else _children(value):
        yield from tensors(child, (*path, key), (*within, id(value)))


def leaves(value: Any) -> Iterator[Any]:
    """Every value in `value` that holds no others, whether or not it is a tensor."""
    if not (children := _children(value)):
        yield value
    for _, child in children:
        yield from leaves(child)


def replace(value: Any, change: Callable[[Path, Any], Any], path: Path = (), kind: Any = Tensor) -> Any:
    """A copy of `value` with `change(path, tensor)` in the place of each tensor, or of each value of another `kind`.

    The copy shares no list, mapping or dataclass with `value`, and nothing is written to `value`.
    """
    if isinstance(value, kind):
        return change(path, value)
    return _rebuilt(value, {key: replace(child, change, (*path, key), kind) for key, child in _children(value)})


def _rebuilt(value: Any, children: dict[Any, Any]) -> Any:
    """A container of the same class as `value` that holds `children`. Any other value is returned as it is."""
    if isinstance(value, tuple):
        if all(map(operator.is_, value, children.values())):
            return value
        return value._make(children.values()) if hasattr(value, "_make") else tuple(children.values())
    if isinstance(value, list):
        return list(children.values())
    if isinstance(value, dict):
        clone: Any = copy.copy(value)
        for key, child in children.items():
            clone[key] = child
        attributes = {key: children[key] for key in all_stored(value) if key in children}  # as `batch.x` for "x"
    elif _is_a_mapping(value) or children:
        # Not `copy.copy` and an assignment: the copy would share the dict that the class wraps.
        if not (attributes := all_stored(value)):
            return children or value
        name = _wrapped(attributes) if _is_a_mapping(value) else None
        attributes |= children if name is None else {name: _rebuilt(attributes[name], children)}
        clone = object.__new__(type(value))
    else:
        return value
    for name, part in attributes.items():
        object.__setattr__(clone, name, part)
    return clone


def first_floating(value: Any) -> Tensor | None:
    first = value
    while type(first) is tuple and first:
        first = first[0]
    if type(first) is Tensor and first.is_floating_point():  # as nearly always, and then there is no need to search
        return first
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
