"""Reads a large tensor in bounded time or bounded memory, for the measurements."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from trackdiag.measurements.arguments import ModuleCall, is_dense
from trackdiag.measurements.base import Estimated
from trackdiag.reduce.thinning import stride_for

WHOLE_UP_TO, SUBSAMPLE = 1 << 16, 1 << 14  # values
SPACED = Estimated("from evenly spaced values of each large matrix")
SOME_EXAMPLES = "from a few examples of each large batch"
_CHUNK = 1 << 18


def flat(tensor: Tensor) -> Tensor:
    """Its values in order as a vector of real numbers, which is a view if the tensor is contiguous."""
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()


def spaced(tensor: Tensor, most: int) -> Tensor:
    """At most `most` of its values, evenly spaced.

    >>> spaced(torch.arange(12), 4).tolist()
    [0, 5, 10]
    """
    values = flat(tensor)
    if values.numel() <= most:
        return values
    stride = stride_for(values, -(-values.numel() // most))
    is_a_view = tensor.layout is torch.strided and values.data_ptr() == tensor.data_ptr()
    return values[::stride] if is_a_view else values[::stride].clone()  # or it would keep a whole copy alive


def count(tensor: Tensor) -> int:
    """The length of its `flat` form."""
    return tensor.numel() * (1 + tensor.is_complex())


def pieces(tensors: tuple[Tensor, ...], exact: bool) -> tuple[list[tuple[Tensor, ...]], int]:
    """The same values of tensors that have one shape: all of them in chunks, or of a large tensor a subsample.

    It also returns how many values of each tensor that is. A small tensor keeps its shape, for a flat `Stacked`.
    """
    if (size := count(tensors[0])) <= WHOLE_UP_TO:
        return [tuple(map(flat, tensors)) if not all(map(is_dense, tensors)) else tensors], size
    if exact:
        # Equal chunks, since a short last one would wait to be stacked, and keep any copy that `flat` made alive.
        return list(zip(*(flat(own).tensor_split(-(-size // _CHUNK)) for own in tensors), strict=True)), size
    some = tuple(spaced(own, SUBSAMPLE) for own in tensors)
    return [some], some[0].numel()


def some_examples(call: ModuleCall, values: Tensor) -> Tensor:
    """Of a call's input or output, if that is large, the fewest whole examples that hold `SUBSAMPLE` values.

    A language model's first token is unlike all others, so evenly spaced positions would not do. Nor would the start of
    the first dimension, which in some models is that of the tokens.
    """
    if values.numel() <= WHOLE_UP_TO or values.ndim < 2:
        return values
    if call.lengths is None:
        count = -(-SUBSAMPLE * values.shape[0] // values.numel())
        return values.narrow(0, (values.shape[0] - count + 1) // 2, count)
    least = SUBSAMPLE * values.shape[call.token_dim] / values.numel()
    return values.narrow(call.token_dim, 0, next(end for end in itertools.accumulate(call.lengths) if end >= least))


def widened(values: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def sum_of_squares(tensor: Tensor) -> Tensor:
    """In chunks, since one long sum in float32 loses digits."""
    values = flat(tensor.coalesce().values() if tensor.is_sparse else tensor)
    if values.shape[0] <= _CHUNK:
        return torch.dot(wide := widened(values), wide)
    return torch.stack([sum_of_squares(part) for part in values.split(_CHUNK)]).sum()
