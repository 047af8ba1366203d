"""Reads a large tensor in bounded time or bounded memory, for the measurements of parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

WHOLE_UP_TO, SUBSAMPLE = 1 << 17, 1 << 15  # values
HOW = f"from {SUBSAMPLE:,} evenly spaced values of each tensor that has over {WHOLE_UP_TO:,}"
_CHUNK = 1 << 18


def flat(tensor: Tensor) -> Tensor:
    """Its values in order as a vector of real numbers, which is a view if the tensor is contiguous."""
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def spaced(values: Tensor, most: int) -> Tensor:
    """At most `most` of a vector's values, evenly spaced.

    >>> spaced(torch.arange(12), 4).tolist()
    [0, 5, 10]
    """
    stride = -(-len(values) // most)
    while math.gcd(stride, len(values)) > 1:  # or it would visit only some of a matrix's columns
        stride += 1
    return values[::stride] if stride > 1 else values


def pieces(tensors: tuple[Tensor, ...], exact: bool) -> Iterator[tuple[Tensor, ...]]:
    """The same values of tensors that have one shape: all of them in chunks, or of a large tensor a subsample."""
    vectors = tuple(map(flat, tensors))
    if len(vectors[0]) <= WHOLE_UP_TO:
        yield vectors
    elif exact:
        yield from zip(*(vector.split(_CHUNK) for vector in vectors), strict=True)
    else:
        yield tuple(spaced(vector, SUBSAMPLE) for vector in vectors)


def widened(values: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def sum_of_squares(tensor: Tensor) -> Tensor:
    """In chunks, since one long sum in float32 loses digits."""
    parts = [torch.dot(wide, wide) for (part,) in pieces((tensor,), exact=True) for wide in [widened(part)]]
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum()
