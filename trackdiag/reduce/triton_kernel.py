"""The Triton kernel. Each program reads one run of values in place, twice, and fills one row of `partials`.

The second pass finds the run in cache. Values are widened to float64 in registers, so the counts are exact.
Triton reads these functions' annotations, so they must stay objects and not strings.
"""

from typing import Any

import triton
import triton.language as tl

from trackdiag.core import magnitudes, records
from trackdiag.reduce import partials

BINS, OCTAVES = tl.constexpr(records.BINS), tl.constexpr(magnitudes.OCTAVES)
WIDTH, COUNTS, MAGNITUDES = map(tl.constexpr, (partials.WIDTH, partials.COUNTS, partials.MAGNITUDES))
FLOAT32, BFLOAT16 = map(tl.constexpr, (partials.FLOAT32, partials.BFLOAT16))
BIN_BITS, EDGE_BITS = map(tl.constexpr, (partials.BIN_BITS, partials.EDGE_BITS))
_jit: Any = triton.jit


@_jit
def _load(address, places, size, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The values at `places` in float32, with zero for each that is absent or not finite, and which those are not."""
    inside = places < size
    if KIND == FLOAT32:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + places, mask=inside, other=0.0)
    elif KIND == BFLOAT16:
        halves = tl.load(address.to(tl.pointer_type(tl.int16)) + places, mask=inside, other=0)
        values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + places, mask=inside, other=0.0).to(tl.float32)
    finite = inside & ((values.to(tl.int32, bitcast=True) & 0x7F800000) != 0x7F800000)
    return tl.where(finite, values, 0.0), finite


@_jit
def _exponent(wide):  # type: ignore[no-untyped-def]
    """That of `math.frexp`, and -1022 for zero."""
    return ((wide.to(tl.int64, bitcast=True) >> 52) & 0x7FF).to(tl.int32) - 1022


@_jit
def _power_of_two(exponent):  # type: ignore[no-untyped-def]
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@_jit
def _counted(index, counts):  # type: ignore[no-untyped-def]
    """What does not count goes in the first bin, and is then taken out of it."""
    tally = tl.histogram(tl.where(counts, index, 0), BINS)
    return tally - tl.where(tl.arange(0, BINS) == 0, tl.sum((~counts).to(tl.int32), 0), 0)


@_jit(do_not_specialize=["start", "total", "length"])  # or it would be compiled again for some values
def reduce_runs(  # type: ignore[no-untyped-def]
    runs,
    rows,
    start: tl.int64,
    total: tl.int64,
    length: tl.int64,
    HISTOGRAMS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`runs` holds an address and a size for each program, and `rows` a row for each.

    A lone tensor needs no such table, and so no copy to the device: its `total` values at `start` are cut by `length`.
    """
    run = tl.program_id(0).to(tl.int64)
    is_listed = total == 0
    own_address, own_size = (
        start + run * length * (4 if KIND == FLOAT32 else 2),
        tl.minimum(length, total - run * length),
    )
    address = tl.where(is_listed, tl.load(runs + 2 * run, mask=is_listed, other=0), own_address)
    size = tl.where(is_listed, tl.load(runs + 2 * run + 1, mask=is_listed, other=0), own_size).to(tl.int32)
    lanes = tl.arange(0, BLOCK)

    lows, highs = tl.full([BLOCK], float("inf"), tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    finites, zeros = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    totals = tl.zeros([BLOCK], tl.float64)
    for offset in range(0, size, BLOCK):
        values, finite = _load(address, offset + lanes, size, KIND)
        lows, highs = (
            tl.where(finite & (values < lows), values, lows),
            tl.where(finite & (values > highs), values, highs),
        )
        finites += finite.to(tl.int32)
        zeros += (finite & (values == 0)).to(tl.int32)
        totals += values.to(tl.float64)
    count = tl.sum(finites, 0)
    divisor = tl.maximum(count, 1).to(tl.float64)
    low = tl.where(count > 0, tl.min(lows, 0), 0.0).to(tl.float64)
    high = tl.where(count > 0, tl.max(highs, 0), 0.0).to(tl.float64)
    mean = tl.sum(totals, 0) / divisor

    # This is `partials.grid`.
    top = _exponent(tl.maximum(-low, high))
    exponent = tl.maximum(tl.maximum(_exponent(high - low) - BIN_BITS, top - EDGE_BITS), -1022)
    scale = _power_of_two(-exponent)
    exponent += (tl.floor(high * scale) - tl.floor(low * scale) >= BINS).to(tl.int32)
    scale = _power_of_two(-exponent)
    first = tl.floor(low * scale)

    squares = tl.zeros([BLOCK], tl.float64)
    bins, octaves = tl.zeros([BINS], tl.int32), tl.zeros([OCTAVES], tl.int32)
    for offset in range(0, size, BLOCK):
        values, finite = _load(address, offset + lanes, size, KIND)
        wide = values.to(tl.float64)
        deviations = tl.where(finite, wide - mean, 0.0)
        squares += deviations * deviations
        if HISTOGRAMS:
            # The masks keep us inside the tables even if another stream writes to the tensor meanwhile.
            bins += _counted(tl.where(finite, tl.floor(wide * scale) - first, 0.0).to(tl.int32) & (BINS - 1), finite)
            octaves += _counted(tl.minimum(top - _exponent(wide), OCTAVES - 1) & (OCTAVES - 1), values != 0)

    row = rows + run * WIDTH
    std = tl.sqrt(tl.sum(squares, 0) / divisor)
    columns = (size, count, mean, std, low, high, tl.sum(zeros, 0), exponent, first)
    for column in tl.static_range(COUNTS):
        tl.store(row + column, columns[column].to(tl.float64))
    tl.store(row + COUNTS + tl.arange(0, BINS), bins.to(tl.float64))
    tl.store(row + MAGNITUDES + tl.arange(0, OCTAVES), octaves.to(tl.float64))
