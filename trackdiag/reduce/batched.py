"""The reducer for accelerators: few operations for many tensors, and no value read on the host.

Runs of like length are padded with NaN into one matrix, whose rows are reduced together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.core.records import BINS
from trackdiag.reduce import partials
from trackdiag.reduce.layout import runs

RUN = 1 << 20
BATCH = 1 << 23  # values reduced at once; the temporaries take about 40 bytes for each
_LANE = 1024  # values that share one table of counts, which keeps atomic additions from queueing


@dataclass(frozen=True)
class DeviceRow:
    """A row that has not crossed to the host yet."""

    block: Tensor
    index: int
    count: int


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    buckets: dict[tuple[int, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
    for owner, tensor in enumerate(tensors):
        for run in runs(tensor, RUN):
            buckets[max(_LANE, 1 << (len(run) - 1).bit_length()), run.dtype].append((owner, run))

    results: list[list[Any]] = [[] for _ in tensors]
    for (length, dtype), members in buckets.items():
        padding = torch.full((length,), math.nan, dtype=dtype, device=tensors[0].device)
        for start in range(0, len(members), BATCH // length):
            batch = members[start : start + BATCH // length]
            matrix = torch.cat([piece for _, run in batch for piece in (run, padding[len(run) :])])
            block = _rows(matrix.view(-1, length).double(), histograms)
            for index, (owner, run) in enumerate(batch):
                results[owner].append(DeviceRow(block, index, len(run)))
    return results


def _rows(values: Tensor, histograms: bool) -> Tensor:
    """Every column of `partials` but the count, which the host knows."""
    bad = ~values.isfinite()
    finite = values.shape[1] - bad.sum(1, keepdim=True)
    is_zero = values == 0
    zeros = is_zero.sum(1, keepdim=True)
    low = values.masked_fill(bad, math.inf).amin(1, keepdim=True).masked_fill(finite == 0, 0)
    high = values.masked_fill(bad, -math.inf).amax(1, keepdim=True).masked_fill(finite == 0, 0)

    # `partials.grid`, for every row at once.
    span = high - low
    exponent = torch.frexp(span).exponent.masked_fill(span.isinf(), 1025).long() - partials.BIN_BITS
    top = torch.frexp(torch.maximum(-low, high)).exponent
    exponent = torch.maximum(exponent, top - partials.EDGE_BITS).clamp(min=partials.LOWEST_EXPONENT)
    exponent = exponent + (_bin_index(high, exponent) - _bin_index(low, exponent) >= BINS)
    first = _bin_index(low, exponent)

    scaled = (values * _power_of_two(-exponent)).masked_fill_(bad, 0)
    mean = scaled.sum(1, keepdim=True) / finite
    std = torch.linalg.vector_norm(scaled.sub_(mean).masked_fill_(bad, 0), dim=1, keepdim=True) / finite.double().sqrt()
    del scaled

    if histograms:
        counts = [
            _count(_bin_index(values, exponent).sub_(first), bad, BINS),
            _count((top - torch.frexp(values).exponent).clamp_(0, OCTAVES - 1), is_zero.logical_or_(bad), OCTAVES),
        ]
    else:
        counts = [values.new_zeros(len(values), BINS + OCTAVES)]
    width = _power_of_two(exponent)
    columns = (finite, mean * width, std * width, low, high, zeros, exponent, first, *counts)
    return torch.cat([column.double() for column in columns], dim=1)


def _count(index: Tensor, left_out: Tensor, bins: int) -> Tensor:
    """How often each row of `index` holds each number below `bins`. It overwrites `index`."""
    in_lanes = index.masked_fill_(left_out, bins).long().view(-1, _LANE)
    ones = in_lanes.new_ones((), dtype=torch.int32).expand_as(in_lanes)
    tables = ones.new_zeros(len(in_lanes), bins + 1).scatter_add_(1, in_lanes, ones)
    return tables.view(len(index), -1, bins + 1).sum(1)[:, :bins]


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)  # from its bits, since pow() need not be exact


def _bin_index(values: Tensor, exponent: Tensor) -> Tensor:
    index = (values * _power_of_two(-exponent)).floor_()
    return index.masked_fill_((values < 0) & (index == 0), -1)
