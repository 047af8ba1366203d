"""Reads outputs and their gradients: each tensor once, and within `activation_budget_mb`."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.observer import torch_private
from trackdiag.reduce import OneByOne, Partial, thinning, triton_reducer
from trackdiag.sampling.hooks.origins import Total

ESTIMATED = "from every n-th value of some large tensors, to keep what is read within activation_budget_mb"
_REMEMBERED = 32
_EXACT_SHARE, _PATIENCE = 0.75, 1000


class Thinned(list[Any]):
    """The rows of an estimate."""


@dataclass(eq=False, slots=True)
class Reductions:
    """What has been made of one tensor, while it had that version and that address."""

    tensor: Callable[[], Tensor | None] = lambda: None
    version: int = 0
    address: int = 0
    rows: Partial | None = None
    selection: object = None  # the part of it that `rows` are of
    total: Total | None = None


class ReductionCache:
    """Caches the reductions of a pass's latest tensors, since a container often returns what its last child did."""

    def __init__(self) -> None:
        self.known: OrderedDict[int, Reductions] = OrderedDict()

    def code_ran(self, module: nn.Module | None) -> None:
        """Forget all if the code that has run is the user's, which may write through `.data`. None is the program."""
        if self.known and (module is None or torch_private.runs_users_code(module)):
            self.known.clear()

    def of(self, tensor: Tensor) -> Reductions:
        # Not a parameter, which `model.to` could not swap while a weak reference to it exists.
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return Reductions()
        version, address, known = torch_private.version(tensor), tensor.data_ptr(), self.known
        found = known.pop(id(tensor), None)
        if found is None or found.tensor() is not tensor or found.version != version or found.address != address:
            found = Reductions(weakref.ref(tensor), version, address)
        known[id(tensor)] = found
        if len(known) > _REMEMBERED:
            known.popitem(last=False)  # in one call, since a backward has a thread for each GPU
        return found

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
