"""The reducer for devices with no Triton: few of torch's operations for many tensors, and no value read on the host.

Tensors are padded with NaN into one matrix, whose rows are reduced together. It computes in float32, since Apple's
MPS has no float64. The counts are exact all the same: scaling by a power of two loses nothing, and the device counts
in bins that are finer than those of `partials`, which the host then joins.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.core.records import BINS
from trackdiag.reduce import partials
from trackdiag.reduce.device_rows import DeviceRow, is_on_a_side_stream
from trackdiag.reduce.layout import runs

BATCH = 1 << 24  # values reduced at once; the temporaries take about 25 bytes for each
_LENGTHS = {1 << 13: 1 << 10, 1 << 19: 1 << 15, math.inf: 1 << 19}  # of the rows, for a tensor up to each size
_LANE = 1024  # values that share one table of counts, which keeps atomic additions from queueing
_FINE_BINS = 2 * BINS + 3  # a row's span is 64 to 128 of them, and the rest allow for rounding
# For each type: the integers of the same width, the bits of its fraction, and the bias of its exponent.
_FORMATS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}
_BAD, _ZEROS, _LOW, _HIGH, _EXPONENT, _FIRST, _MEAN, _SQUARES, _COUNTS = range(9)

_lock = threading.RLock()
# A batch lives only as long as its rows, so those of a pass that no step used are never reduced.
_open: weakref.WeakValueDictionary[object, _Batch] = weakref.WeakValueDictionary()


class _Batch:
    """Runs of values that wait to be reduced together, in rows of `length`."""

    def __init__(self, length: int, histograms: bool) -> None:
        self._length, self._histograms = length, histograms
        self._pieces: list[Tensor] = []
        self._counts: list[int] = []
        self._result: Tensor | None = None

    def has_room_for(self, size: int) -> bool:
        return self._result is None and len(self._counts) * self._length + size <= BATCH

    def add(self, run: Tensor) -> list[DeviceRow]:
        first, (whole, rest) = len(self._counts), divmod(run.numel(), self._length)
        self._pieces += [run, _padding(self._length - rest, run.dtype, run.device)] if rest else [run]
        self._counts += [self._length] * whole + [rest] * bool(rest)
        return [DeviceRow(self, place) for place in range(first, len(self._counts))]

    def result(self) -> Tensor:
        with _lock:
            if self._result is None:
                matrix = torch.cat(self._pieces).view(-1, self._length)
                self._pieces = []
                is_wide = matrix.dtype is torch.float64
                self._result = _reduced(matrix if is_wide else matrix.float(), self._histograms)
            return self._result

    def rows(self, result: np.ndarray) -> np.ndarray:
        return _rows(result, np.array(self._counts), self._length)


@functools.lru_cache(maxsize=256)
def _padding(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    longest = max(_LENGTHS.values())
    if size == longest:
        return torch.full((size,), math.nan, dtype=dtype, device=device)
    return _padding(longest, dtype, device)[:size]


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    """A lone small tensor, such as an activation, is copied, and is reduced later with others."""
    may_wait = len(tensors) == 1 and tensors[0].numel() <= BATCH // 4 and not is_on_a_side_stream(tensors[0])
    own: dict[object, _Batch] = {}
    batches: Any = _open if may_wait else own
    results: list[list[Any]] = []
    with _lock:
        for tensor in tensors:
            results.append([])
            for run in runs(tensor, BATCH):
                if not run.is_floating_point() or run.element_size() == 1:  # these cannot hold the padding
                    run = run.to(torch.float32 if run.is_mps or run.element_size() < 4 else torch.float64)
                length = next(own for most, own in _LENGTHS.items() if run.numel() <= most)
                key = run.device, run.dtype, length, histograms
                if (batch := batches.get(key)) is None or not batch.has_room_for(run.numel()):
                    if batch is not None:
                        batch.result()
                    batch = batches[key] = _Batch(length, histograms)
                results[-1] += batch.add(run.clone() if may_wait else run)
    for batch in own.values():
        batch.result()
    return results


def _reduced(values: Tensor, histograms: bool) -> Tensor:
    """A row of the columns from `_BAD` on, for each row of `values`, which it overwrites."""
    integers, bits, bias = _FORMATS[values.dtype]

    def exponent_of(sizes: Tensor) -> Tensor:  # as it is stored; MPS has no frexp
        return (sizes.view(integers) >> bits).bitwise_and_(2 * bias + 1)

    def to_bring(exponent: Tensor, to: int) -> Tensor:  # from its bits, since pow() need not be exact
        return ((2 * bias + to - exponent) << bits).view(values.dtype)

    bad = values.nan_to_num_(math.nan, math.nan, math.nan).isnan()
    is_zero, is_negative = values == 0, values < 0
    low, high = values.nan_to_num(math.inf).amin(1, True), values.nan_to_num(-math.inf).amax(1, True)

    # Two exact scalings: of the largest magnitude to about 1, and then of the span to between 64 and 128.
    top = exponent_of(torch.maximum(-low, high)).clamp_(1, 2 * bias - 1)
    shrink = to_bring(top, 0)
    lowest, highest = low * shrink, high * shrink
    span = exponent_of(highest - lowest).clamp_(bias - bits - 2, bias + 3)
    stretch = to_bring(span, partials.BIN_BITS)
    values, lowest, highest = values.mul_(shrink).mul_(stretch), lowest.mul_(stretch), highest.mul_(stretch)
    first = lowest.floor()

    counts = []
    if histograms:
        underflowed = is_negative.logical_and_(values == 0)
        bins = values.floor().masked_fill_(underflowed, -1).sub_(first).add_(1)
        octaves = exponent_of(torch.maximum(-lowest, highest)) - exponent_of(values)
        counts = [_count(bins, bad, _FINE_BINS), _count(octaves, bad | is_zero, OCTAVES)]

    # About zero, or the end nearer to it, so that a large mean cannot swamp a small spread.
    left_out = bad.sum(1, True).to(values.dtype)
    mean = values.sub_(lowest.clamp(min=0) + highest.clamp(max=0)).nansum(1, True) / (values.shape[1] - left_out)
    squares = values.sub_(mean).square_().nansum(1, True)
    columns = (left_out, is_zero.sum(1, True), low, high, top + span - (2 * bias + partials.BIN_BITS), first, mean)
    return torch.cat([column.to(values.dtype) for column in (*columns, squares, *counts)], dim=1)


def _count(index: Tensor, left_out: Tensor, bins: int) -> Tensor:
    """How often each row of `index` holds each number below `bins`. It overwrites `index`."""
    in_lanes = index.clamp_(0, bins - 1).masked_fill_(left_out, bins).long().view(-1, _LANE)
    ones = in_lanes.new_ones((), dtype=torch.float32).expand_as(in_lanes)
    tables = ones.new_zeros(len(in_lanes), bins + 1).scatter_add_(1, in_lanes, ones)
    return tables.view(len(index), -1, bins + 1).sum(1)[:, :bins]


def _rows(result: np.ndarray, counts: np.ndarray, length: int) -> np.ndarray:
    rows = np.zeros((len(result), partials.WIDTH))
    rows[:, partials.COUNT] = counts
    for row, own in zip(rows, result, strict=True):
        if not (finite := length - own[_BAD]):
            continue
        low, high, fine = float(own[_LOW]), float(own[_HIGH]), int(own[_EXPONENT])
        exponent, first = partials.grid(low, high)
        mean = max(low, 0) + min(high, 0) + math.ldexp(own[_MEAN], fine)
        std = math.ldexp(math.sqrt(own[_SQUARES] / finite), fine)
        row[partials.FINITE : partials.COUNTS] = finite, mean, std, low, high, own[_ZEROS], exponent, first
        if len(own) > _COUNTS:
            row[partials.MAGNITUDES :] = own[-OCTAVES:]
            if low < high:
                bins = ((np.arange(_FINE_BINS) + int(own[_FIRST]) - 1) >> min(62, exponent - fine)) - int(first)
                row[partials.COUNTS : partials.MAGNITUDES] = np.bincount(
                    bins.clip(0, BINS - 1), own[_COUNTS:-OCTAVES], BINS
                )
    return rows
