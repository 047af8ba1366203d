"""Reduces the weights, and reuses the rows of frozen ones for as long as they are unchanged."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from trackdiag.observer import torch_private
from trackdiag.reduce import Partial, reducer_for
from trackdiag.reduce.layout import has_own_memory
from trackdiag.sampling.reducing import reduce_named

_LEAST_BYTES = 1 << 16  # a smaller tensor is as quick to reduce as to check


class WeightRows:
    """On a device every weight is reduced each time, because to learn a checksum would be to wait."""

    def __init__(self, histograms: bool) -> None:
        self._histograms = histograms
        self._frozen: dict[str, tuple[object, Partial]] = {}

    def reduce(self, parameters: Mapping[str, Tensor]) -> dict[str, Partial]:
        with torch_private.unobserved():
            sums = {name: own for name, p in parameters.items() if not p.requires_grad and (own := _checksum(p))}
        same = {name: rows for name, (own, rows) in self._frozen.items() if sums.get(name) == own}
        found = same | reduce_named({name: p for name, p in parameters.items() if name not in same}, self._histograms)
        self._frozen |= {name: (own, found[name]) for name, own in sums.items()}
        return {name: list(found[name]) if name in sums else found[name] for name in parameters}


def _checksum(parameter: Tensor) -> object:
    """It reads every bit, since a target network's writes to `.data` leave no other mark. None if it does not apply."""
    if parameter.layout is not torch.strided or not parameter.is_cpu:
        return None
    if not has_own_memory(parameter) or not parameter.is_contiguous() or reducer_for(parameter.device).stays_on_device:
        return None
    if parameter.nbytes < _LEAST_BYTES:
        return None
    return parameter.dtype, xxhash.xxh3_64_intdigest(parameter.detach().view(-1).view(torch.uint8).numpy().data)
