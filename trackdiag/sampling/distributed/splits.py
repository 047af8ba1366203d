"""Tells how tensor parallelism has spread a module's output over the ranks that share a batch.

A DTensor says so itself. Most outputs are ordinary tensors, though, since the parallel styles return `to_local()`.
Such a tensor has the layout of the DTensor that it was computed from, if it still has that one's shape.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from trackdiag.observer import autograd, distributed_private, shards
from trackdiag.sampling.hooks.calls import Call
from trackdiag.sampling.padding.selections import Selection
from trackdiag.sampling.sample import ACTIVATIONS, Split

_LAYOUT = "trackdiag layout"


class _Layout(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]  # of this rank's part

    @property
    def is_whole(self) -> bool:
        return all(how.is_replicate() for how in self.placements)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """A layer may change the dimensions after the last one that is cut, as a linear layer does to tokens."""
        cut = [how.dim % len(self.shape) for how in self.placements if hasattr(how, "dim")]
        end = max(cut) + 1 if cut else len(shape)
        return len(shape) == len(self.shape) and shape[:end] == self.shape[:end]


def ranks_of(mesh: Any) -> list[int]:
    return list(mesh.mesh.flatten().tolist())


def follow_output(call: Call, output: Tensor, channel_dim: int) -> None:
    """Note the split of a call's output. Call it inside `unobserved`, as the next."""
    call.split = call.gradient_split = _split_of(output, channel_dim)
    call.channel_dim = channel_dim
    if call.split is not None and call.split.is_a_term:
        call.unreadable |= {*ACTIVATIONS}


def follow_gradient(call: Call, gradient: Tensor) -> bool:
    """Note the split of a gradient that is a DTensor, and return whether this rank's part can be measured."""
    split = _split_of(gradient, call.channel_dim)
    has_one = call.gradient or call.unsummed
    must_match = has_one or call.for_backward is not None or isinstance(call.selection, Selection)
    if split is None or split.is_a_term or (must_match and split != call.gradient_split):
        call.unreadable |= {"act_grad"}
        return False
    call.gradient_split = split
    return True


def _split_of(tensor: Any, channel_dim: int) -> Split | None:
    """None if only the ranks' values can tell."""
    if shards.is_sharded(tensor):
        return _split(_Layout(tensor.device_mesh, tensor.placements, shards.local(tensor).shape), channel_dim)
    if tensor.grad_fn is None or tensor.is_nested:
        return None
    layout = tensor.grad_fn.metadata[_LAYOUT] = _traced(tensor)
    return None if layout is None else _split(layout, channel_dim)


def _of_node(node: Any) -> tuple[_Layout | None] | None:
    """In a tuple, since a module's output ends the search even if its layout is not known."""
    if _LAYOUT in node.metadata:
        return (node.metadata[_LAYOUT],)
    whole = distributed_private.layout_before(node)
    return None if whole is None else (_of_local_part(*whole),)


def _traced(tensor: Tensor) -> _Layout | None:
    ends, is_complete = autograd.nearest(tensor, _of_node)
    if not is_complete:
        return None
    shape, found = tuple(tensor.shape), [layout for (layout,) in ends]
    fitting = [layout for layout in found if layout is not None and layout.fits(shape)]
    spread = [layout for layout in fitting if not layout.is_whole]
    if spread:
        is_one = all(layout[:2] == spread[0][:2] for layout in spread)
        return spread[0]._replace(shape=shape) if is_one else None
    return fitting[0] if fitting and all(layout is None or layout.is_whole for layout in found) else None


def _of_local_part(mesh: Any, placements: tuple[Any, ...], whole: tuple[int, ...]) -> _Layout:
    shape = list(whole)
    for how, at, size in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if hasattr(how, "dim"):  # cut as `torch.chunk` does
            most = -(-shape[how.dim] // size)
            shape[how.dim] = max(0, min(most, shape[how.dim] - at * most))
    return _Layout(mesh, placements, tuple(shape))


def _split(layout: _Layout, channel_dim: int) -> Split | None:
    mesh, ndim = layout.mesh, len(layout.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    dims = list(zip(layout.placements, coordinate, strict=True))
    spread = [how for how, size in zip(layout.placements, mesh.shape, strict=True) if size > 1]
    units = [hasattr(how, "dim") and how.dim % ndim == channel_dim % ndim for how, _ in dims]
    first_copy = [0 if how.is_replicate() else at for how, at in dims]
    split = Split(
        holder=int(mesh.mesh[tuple(first_copy)]),
        cuts_examples=any(hasattr(how, "dim") and (how.dim % ndim > 0 or ndim == 1) for how in spread),
        is_a_term=any(how.is_partial() for how in spread),
    )
    if not (split.cuts_examples and any(units)):
        return split
    return dataclasses.replace(
        split,
        first_units=int(mesh.mesh[tuple(0 if cut else at for cut, at in zip(units, first_copy, strict=True))]),
        units_at=tuple(at for cut, at in zip(units, first_copy, strict=True) if cut),
        width=layout.shape[channel_dim],
    )
