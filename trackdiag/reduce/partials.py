"""The row of numbers that a reducer makes of a tensor, and how rows merge.

Bins are 2**exponent wide and start at a multiple of their width. Scaling by a power of two is exact, so every
value lands in its true bin, and a coarser grid is a union of whole bins, so merged counts stay exact too.
The price is that a histogram uses between 32 and 64 bins, not always 64.

The non-zero magnitudes are also counted by octave, from that of the row's largest magnitude down.
Merging moves a row's counts down by whole octaves, and the last count takes what falls off the end, so it is exact too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.core.records import BINS, StatsTable

COUNT, FINITE, MEAN, STD, MIN, MAX, ZEROS, EXPONENT, FIRST, COUNTS = range(10)
MAGNITUDES = COUNTS + BINS
WIDTH = MAGNITUDES + OCTAVES
FLOAT32, BFLOAT16, FLOAT16 = range(3)  # the kernel's codes for dtypes, which `fused` must know without loading numba
BIN_BITS = 6
LOWEST_EXPONENT = -1022  # 2**-exponent must be finite
EDGE_BITS = 52  # a narrower bin would have two equal float64 edges


def grid(low: float, high: float) -> tuple[int, float]:
    """The finest (exponent, index of the first bin) whose `BINS` bins cover `low` to `high`."""
    span = high - low
    exponent = (math.frexp(span)[1] if span < math.inf else 1025) - BIN_BITS
    exponent = max(exponent, math.frexp(max(-low, high))[1] - EDGE_BITS, LOWEST_EXPONENT)
    if bin_index(high, exponent) - bin_index(low, exponent) >= BINS:
        exponent += 1
    return exponent, bin_index(low, exponent)


def bin_index(value: float, exponent: int) -> float:
    index = float(math.floor(math.ldexp(value, -exponent)))
    return -1.0 if value < 0 and index == 0 else index  # a tiny negative value underflows to -0


def constant(value: float, count: int) -> np.ndarray:
    """The row of `count` equal values. It needs no bins: merging puts them all at `value`."""
    row = np.zeros(WIDTH)
    row[:EXPONENT] = count, count, value, 0, value, value, count * (value == 0)
    row[MAGNITUDES] = count * (value != 0)
    return row


def repeated(row: Any, times: int) -> np.ndarray:
    """The row of the same values, each taken `times` times."""
    row = row.copy()
    row[[COUNT, FINITE, ZEROS]] *= times
    row[COUNTS:] *= times
    return row


def merge(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The row of all the values of `rows` together."""
    if len(rows) == 1:
        return rows[0]
    stacked = np.array(rows)
    merged = np.zeros(WIDTH)
    merged[[COUNT, FINITE, ZEROS]] = stacked[:, [COUNT, FINITE, ZEROS]].sum(0)
    parts = stacked[stacked[:, FINITE] > 0]
    if not len(parts):
        return merged
    low, high = float(parts[:, MIN].min()), float(parts[:, MAX].max())
    flat = parts[:, MIN] == parts[:, MAX]
    exponent = int(parts[~flat, EXPONENT].max(initial=grid(low, high)[0]))
    first = bin_index(low, exponent)

    # In units of one bin, so that no square overflows or vanishes.
    weights = parts[:, FINITE] / merged[FINITE]
    means = np.ldexp(np.where(flat, parts[:, MIN], parts[:, MEAN]), -exponent)
    stds = np.ldexp(np.where(flat, 0, parts[:, STD]), -exponent)
    mean = means[0] + weights @ (means - means[0])
    std = math.sqrt(weights @ (stds**2 + (means - mean) ** 2))
    merged[MEAN : MAX + 1] = *np.ldexp([mean, std], exponent), low, high
    merged[[EXPONENT, FIRST]] = exponent, first

    binned = parts[~flat]
    shifts = np.minimum(exponent - binned[:, EXPONENT, None], 62).astype(np.int64)
    targets = ((binned[:, FIRST, None].astype(np.int64) + np.arange(BINS)) >> shifts) - int(first)
    merged[COUNTS:MAGNITUDES] = np.bincount(
        np.minimum(targets, BINS - 1).ravel(), binned[:, COUNTS:MAGNITUDES].ravel(), BINS
    )
    for part in parts[flat]:
        merged[COUNTS + int(bin_index(part[MIN], exponent) - first)] += part[FINITE]

    # A row of zeros has no top, and no counts to move.
    tops = _top_exponents(parts)
    targets = np.clip(math.frexp(max(-low, high))[1] - tops[:, None] + np.arange(OCTAVES), 0, OCTAVES - 1)
    merged[MAGNITUDES:] = np.bincount(targets.ravel(), parts[:, MAGNITUDES:].ravel(), OCTAVES)
    return merged


def _top_exponents(rows: np.ndarray) -> np.ndarray:
    """For each row, the exponent of the first power of two above its largest magnitude."""
    return np.frexp(np.maximum(-rows[:, MIN], rows[:, MAX]))[1]


def summarise(partials: Mapping[str, Sequence[Any]], histograms: bool, scale: float = 1.0) -> StatsTable:
    """The statistics of each name's rows, which must be on the host, for values divided by `scale`."""
    names = [name for name, rows in partials.items() if rows]
    rows = np.array([merge(partials[name]) for name in names]).reshape(-1, WIDTH)
    finite, low, high = rows[:, FINITE], rows[:, MIN], rows[:, MAX]
    flat = (low == high) & (finite > 0)
    mean, std = np.where(flat, low, rows[:, MEAN]), np.where(flat, 0, rows[:, STD])
    with np.errstate(all="ignore"):
        moments = np.stack([mean, std, np.hypot(mean, std) * np.sqrt(finite), low, high], 1) / scale
    moments[finite == 0] = np.nan
    statistics = np.column_stack([rows[:, COUNT], moments, rows[:, ZEROS], rows[:, COUNT] - finite])

    counts = rows[:, COUNTS:MAGNITUDES].astype(np.int64)
    exponent, first = rows[:, EXPONENT].astype(np.int32), rows[:, FIRST].copy()
    # A constant gets one bin, about 1% of its value wide, so that a chart can show it.
    exponent[flat] = np.maximum(np.where(low[flat] == 0, -30, np.frexp(low[flat])[1] - 7), LOWEST_EXPONENT)
    first[flat] = np.floor(np.ldexp(low[flat], -exponent[flat]))
    counts[flat] = 0
    counts[flat, 0] = finite[flat]
    used = np.where((finite > 0) & histograms, BINS - np.argmax(counts[:, ::-1] > 0, axis=1), 0)
    grids = np.column_stack([first, np.ldexp(1.0, exponent) / scale, used])

    # In 32 bits where they fit, because hundreds of samples may wait in memory for W&B.
    octaves = (rows[:, MAGNITUDES:] * histograms).astype(np.int32 if finite.max(initial=0) < 2**31 else np.int64)
    tops = np.where(octaves.any(1), np.ldexp(0.5, _top_exponents(rows)) / scale, 0)
    return StatsTable(names, statistics, grids, counts, tops, octaves)
