"""Notices weights that are being trained although no optimizer that holds them takes a step."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from trackdiag.observer import shards, torch_private

_PARAMETERS, _VALUES = 5, 4096  # how much is read to tell whether the weights have changed
_CHANGES = 3  # fewer may be an initialisation or a checkpoint being loaded


class UnseenSteps:
    """Compares a few of the weights from one backward pass to the next. It runs only in a watch's first steps."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._changes = 0

    def found_in(self, unheld: Mapping[str, Tensor]) -> str | None:
        """Call in each backward, with the trainable parameters of no known optimizer. Returns one that keeps moving."""
        names = list(unheld)
        with torch_private.unobserved():
            sums = {name: _checksum(unheld[name]) for name in names[:: max(1, len(names) // _PARAMETERS)]}
        moved = [name for name, now in sums.items() if abs(now - self._sums.get(name, now)) > 0]
        self._sums = sums
        # Most of them, since an Embedding with `max_norm` writes to its own weight.
        self._changes += 2 * len(moved) > len(sums)
        return moved[0] if moved and self._changes == _CHANGES else None


def _checksum(parameter: Tensor) -> float:
    values = shards.local(parameter)
    if values.layout is not torch.strided or values.is_meta or torch.nn.parameter.is_lazy(values):
        return 0.0
    flat = values.flatten()
    return float(flat[:: max(1, len(flat) // _VALUES)].cpu().abs().sum(dtype=torch.float64))
