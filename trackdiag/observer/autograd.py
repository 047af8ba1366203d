"""Walks the autograd graph behind tensors, no further than a bound, and hooks gradients. Nothing here runs a node."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from trackdiag.observer import torch_private

T = TypeVar("T")

# The kinds of node that keep every value in its order, and all those that only move, pick or repeat values.
RESHAPES = frozenset({"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "Alias"})
VIEWS = RESHAPES | {"Transpose", "T", "Permute", "Slice", "Select", "Expand"}
CAST = "ToCopy"  # no view: a narrower type may overflow
_MOST_NEAR = 256  # nodes to look through between one module and the next


def kind(node: Any) -> str:
    """A node's name without "Backward", such as "LogSoftmax". A leaf's is "AccumulateGrad"."""
    return _kind(node.name())


@functools.lru_cache(maxsize=1024)
def _kind(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name.rpartition("::")[2])


def inputs(node: Any) -> list[Any]:
    """The nodes of those of its arguments that have a gradient."""
    return [source for source, _ in node.next_functions if source is not None]


def edges(node: Any) -> tuple[tuple[Any, int], ...]:
    """For each of its arguments, the node that made it or None, and its place among that node's outputs."""
    return node.next_functions


def first_input(node: Any) -> GradientEdge:
    """The first of its arguments that has a gradient, in the form that `torch.autograd.grad` takes."""
    return GradientEdge(*next(edge for edge in node.next_functions if edge[0] is not None))


def behind(node: Any, kinds: Container[str]) -> Any:
    """The first node, from `node` backwards, that is not of those kinds or has not exactly one input."""
    while node is not None and kind(node) in kinds and len(sources := inputs(node)) == 1:
        node = sources[0]
    return node


def walk(roots: Iterable[Any], most: int, stop: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """At most `most` nodes behind those tensors or nodes, each once, nearest first. It passes none that `stop`s."""
    tops = (root.grad_fn if isinstance(root, Tensor) else root for root in roots)
    nodes = list(dict.fromkeys(top for top in tops if top is not None))[:most]
    seen = set(nodes)
    for node in nodes:  # it grows on the way
        yield node
        if stop is None or not stop(node):
            for source in inputs(node):
                if source not in seen and len(nodes) < most:
                    seen.add(source)
                    nodes.append(source)


def nearest(tensor: Tensor, read: Callable[[Any], T | None]) -> tuple[list[T], bool]:
    """What `read` gives for the first node on each path for which it gives anything, and whether no path was cut."""
    found: dict[Any, T] = {}
    count = 0
    for node in walk([tensor], _MOST_NEAR + 1, stop=found.__contains__):
        count += 1
        if (value := read(node)) is not None:
            found[node] = value
    return list(found.values()), count <= _MOST_NEAR


def before_node(node: Any, hook: Callable[[tuple[Any, ...]], None]) -> RemovableHandle:
    """Call `hook` with the gradients of a node's outputs, as backward reaches it."""
    return node.register_prehook(hook)


def after_node(node: Any, hook: Callable[[tuple[Any, ...], tuple[Any, ...]], None]) -> RemovableHandle:
    """Call `hook` with the gradients that a node has computed for its inputs, and with those of its outputs."""
    return node.register_hook(hook)


def on_leaf_gradient(leaf: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` with each gradient of a leaf, before it is added to `.grad`. Saving the leaf gives no warning."""
    return leaf.register_hook(unserializable_hook(hook))


class AfterAccumulation:
    """Calls one hook with each of many parameters, once a gradient has been added to its `.grad`.

    Attributes:
        parameters: Those that were added, by id.
    """

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.parameters: dict[int, Tensor] = {}
        self._hook = hook
        self._identities: dict[int, int] = {}
        self._handles: list[RemovableHandle] = []

    def add(self, parameter: Tensor) -> None:
        """Hook a parameter, which may be frozen for now."""
        if not parameter.requires_grad:
            self._handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(self._hook))
            parameter.requires_grad_(False)
        elif not torch_private.add_accumulation_hook(parameter, id(self), self._hook):
            self._handles.append(parameter.register_post_accumulate_grad_hook(self._hook))
        self.parameters[id(parameter)], self._identities[id(parameter)] = parameter, torch_private.identity(parameter)

    def is_on(self, parameter: Tensor) -> bool:
        return self._identities.get(id(parameter)) == torch_private.identity(parameter)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        torch_private.remove_accumulation_hooks(self.parameters.values(), id(self))
        self.parameters, self._identities = {}, {}
