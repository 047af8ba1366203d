"""The CPU reducer that needs nothing but torch: float64 arithmetic on runs small enough to stay in cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.core.records import BINS
from trackdiag.reduce import partials
from trackdiag.reduce.layout import runs

RUN = 1 << 18
_PAIRS_FROM = 1 << 15


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    scratch = torch.empty(2, min(RUN, max(t.numel() for t in tensors)), dtype=torch.float64, device="cpu")
    return [[_row(run, scratch, histograms) for run in runs(tensor, RUN)] for tensor in tensors]


def _row(run: Tensor, scratch: Tensor, histograms: bool) -> np.ndarray:
    row = np.zeros(partials.WIDTH)
    row[partials.COUNT] = len(run)
    if run.element_size() == 1:  # float8 has next to no kernels
        run = run.float()
    low, high = map(float, torch.aminmax(run))
    if not (math.isfinite(low) and math.isfinite(high)):
        run = run[run.isfinite()]
        if not len(run):
            return row
        low, high = map(float, torch.aminmax(run))
    count = len(run)
    if low == high:
        row[partials.FINITE :] = partials.constant(low, count)[partials.FINITE :]
        row[partials.MAGNITUDES] *= histograms
        return row

    exponent, first = partials.grid(low, high)
    values = scratch[0, :count].copy_(run)
    zeros = count - int(torch.count_nonzero(run)) if low <= 0 <= high else 0
    values.mul_(2.0**-exponent)  # in bins from here on, where no square overflows or vanishes
    mean = float(values.sum()) / count
    if histograms:
        index = torch.floor(values, out=scratch[1, :count])
        if exponent > 0 and run.dtype is torch.float64:
            index[(run < 0) & (index == 0)] = -1  # underflowed to -0
        row[partials.COUNTS : partials.MAGNITUDES] = _count(index.sub_(first).to(torch.int16))
        row[partials.MAGNITUDES :] = _count(
            _octaves(values, math.ldexp(max(-low, high), -exponent), scratch[1, :count])
        )
        row[-1] -= zeros
    values.sub_(mean)
    std = math.sqrt(float(values.dot(values)) / count)
    row[partials.FINITE : partials.COUNTS] = count, mean, std, low, high, zeros, exponent, first
    row[partials.MEAN : partials.MIN] *= 2.0**exponent
    return row


def _octaves(values: Tensor, largest: float, scratch: Tensor) -> Tensor:
    """Each value's octave, which for a zero is the last. In units of a bin, a subnormal belongs in the last one too."""
    exponents = torch.bitwise_right_shift(values.view(torch.int64), 52, out=scratch.view(torch.int64)).to(torch.int16)
    top = math.frexp(largest)[1] + 1022  # as float64 stores it
    return exponents.bitwise_and_(0x7FF).neg_().add_(top).clamp_(0, OCTAVES - 1)


def _count(index: Tensor) -> np.ndarray:
    if len(index) < _PAIRS_FROM or len(index) % 2:
        return torch.bincount(index, minlength=BINS).numpy()
    # Counting is the slowest part, so count two values as one pair, and add up the table's two margins.
    left, right = index.view(2, -1)
    pairs = torch.bincount(right.add_(left, alpha=BINS), minlength=BINS * BINS).numpy().reshape(BINS, BINS)
    return pairs.sum(0) + pairs.sum(1)
