"""Reads outputs and their gradients: each tensor once, and within `activation_budget_mb`."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from trackdiag.observer import torch_private
from trackdiag.reduce import OneByOne, Partial, thinning, triton_reducer
from trackdiag.sampling.hooks.origins import Total

ESTIMATED = "from every n-th value of some large tensors, to keep what is read within activation_budget_mb"
_EXACT_SHARE, _PATIENCE = 0.75, 1000


class Thinned(list[Any]):
    """The rows of an estimate."""


class Reductions:
    """What has been made of one tensor."""

    rows: Partial | None = None
    selection: object = None  # the part of it that `rows` are of
    total: Total | None = None


class ReductionCache(dict[int, tuple[Any, tuple[int, int], Reductions]]):
    """Caches the reductions of a pass's tensors, since a container often returns what its last child did.

    Clear it whenever the user's code has run, since that may write through `.data`, which leaves no mark.
    """

    def of(self, tensor: Tensor) -> Reductions:
        # Not a parameter, which `model.to` could not swap while a weak reference to it exists.
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return Reductions()
        state, found = (torch_private.version(tensor), tensor.data_ptr()), self.get(id(tensor))
        if found is None or found[0]() is not tensor or found[1] != state:
            found = self[id(tensor)] = weakref.ref(tensor), state, Reductions()
        return found[2]

    def total(self, tensor: Tensor, rows: Partial | None = None) -> Total:
        """The tensor's sum. `rows`, if given, are those of the whole tensor, and may save a launch."""
        found = self.of(tensor)
        if found.total is None:
            found.total = _added_up(tensor, rows)
        return found.total


def _added_up(tensor: Tensor, rows: Partial | None) -> Total:
    if rows and (nonfinite_sum := triton_reducer.nonfinite_sum(rows)) is not None:
        return Total(nonfinite_sum, rows)
    values = torch_private.stored_values(tensor)
    return Total(values.sum(dtype=torch.float64 if values.dtype is torch.float64 else torch.float32))


class Budget:
    """The bytes that one sample may read.

    How many tensors will come is not known. Three quarters go to reading tensors whole, as they come. The n-th that
    does not fit gets a share of the rest, and those shares shrink so that they never add up to more than it.
    """

    def __init__(self, megabytes: float, histograms: bool) -> None:
        self._bytes, self._histograms = megabytes * 2**20, histograms
        self.renew()

    def renew(self) -> None:
        self._left, self._late = _EXACT_SHARE * self._bytes, 0
        self._reduce = OneByOne(self._histograms).reduce

    def reduce(self, values: Tensor) -> Partial:
        size = values.numel() * values.element_size()
        if size <= self._left or values.layout is not torch.strided or values.is_nested:
            self._left -= size
            return self._reduce(values)
        place, self._late = _PATIENCE + self._late, self._late + 1
        share = (1 - _EXACT_SHARE) * self._bytes * _PATIENCE / (place * (place + 1))
        # Beyond the root of the count, the values left over at the end would outnumber those that are spaced.
        least = min(math.ceil(size / share), max(1, math.isqrt(values.numel())))
        stride = thinning.stride_for(values, least)
        rows = thinning.whole(list(map(self._reduce, thinning.parts(values, stride))), stride)
        return rows if stride == 1 else Thinned(rows)
