"""The fused CPU kernel. It reads each value from memory once, and bins it while its block is still in cache.

Run as a module, it compiles itself into numba's cache. That cache does not notice a change to the files that this one
imports, so touch this one after editing them.
"""

import math
from typing import Any

import numba
import numpy as np

from trackdiag.core.records import BINS
from trackdiag.reduce.octave_kernel import SLOTS, count_block, move_to_row
from trackdiag.reduce.partials import BFLOAT16, BIN_BITS, COUNT, COUNTS, EDGE_BITS, FINITE, FLOAT32, MAGNITUDES, WIDTH
from trackdiag.reduce.scan_kernel import scan, scan_only
from trackdiag.reduce.tally_kernel import AT_ONCE, BLOCK, FETCHED, TURN, split, tally
from trackdiag.reduce.vectors import LINE, intrinsic

SIGNATURE = "void(int64, int64, int64, int64, int64, int64, boolean, int64)"
_INFINITY_BITS = 0x7F800000
_MOST_MEAN = 8  # in standard deviations. Sums about zero would lose too many digits to a larger one
_helper = numba.njit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@intrinsic
def _pointer(_context: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], numba.core.cgutils.voidptr_t)

    return numba.types.voidptr(numba.types.int64), generate


@_helper
def _extremes(bits: Any) -> tuple[Any, Any, Any]:
    """On integers that sort as their floats do: those vectorise, and put NaN and inf at the ends."""
    low, high, zeros = np.int32(2**31 - 1), np.int32(-(2**31)), np.int32(0)
    for i in range(len(bits)):
        magnitude = np.int32(bits[i] & 0x7FFFFFFF)
        key = np.int32(-magnitude) if bits[i] < 0 else magnitude
        low, high = min(low, key), max(high, key)
        zeros = np.int32(zeros + np.int32(magnitude == 0))
    return low, high, zeros


@_helper
def _scanned(values: Any, scale: Any, bins: int, exponents: int, ahead: int, histograms: bool) -> Any:
    """`_extremes`, and then the sums of `scan`. Its own extremes serve if there are both signs and no zero."""
    given = values.ctypes.data, len(values), scale, bins, exponents, ahead
    signed, unsigned, least_exponent, total, squares = scan(*given) if histograms else scan_only(*given)
    if unsigned < 0 <= signed and least_exponent:
        return np.int32(-(unsigned & 0x7FFFFFFF)), signed, np.int32(0), total, squares
    lowest, highest, zeros = _extremes(values.view(np.int32))
    return lowest, highest, zeros, total, squares


@_helper
def _value_of(key: Any) -> float:
    return math.copysign(np.float64(np.int32(abs(key)).view(np.float32)), key)


@_helper
def _moments(values: Any) -> tuple[float, float]:
    """(mean, sum of squared deviations), about the first value so that a large mean cannot swamp a small spread."""
    origin, total, squares = np.float64(values[0]), 0.0, 0.0
    for i in range(len(values)):
        deviation = np.float64(values[i]) - origin
        total += deviation
        squares += deviation * deviation
    return origin + total / len(values), max(0.0, squares - total * total / len(values))


@_helper
def _grid(low: float, high: float, exponent: int) -> tuple[int, float]:
    """`partials.grid` for float32 values, which float64 holds without overflow, and no finer than `exponent`."""
    exponent = max(exponent, math.frexp(high - low)[1] - BIN_BITS, math.frexp(max(-low, high))[1] - EDGE_BITS)
    if np.floor(math.ldexp(high, -exponent)) - np.floor(math.ldexp(low, -exponent)) >= BINS:
        exponent += 1
    return exponent, np.floor(math.ldexp(low, -exponent))


@numba.njit(nogil=True, error_model="numpy")
def _bin(values: Any, scale: Any, bins: Any) -> None:
    for i in range(len(values)):
        bins[i] = np.int32(np.floor(values[i] * scale))


@numba.njit(nogil=True, error_model="numpy")
def _index(value: float, exponent: int) -> int:
    return int(np.floor(math.ldexp(value, -exponent)))


@_helper
def _padded(values: Any, scratch: Any) -> Any:
    """The values, and as many copies of the first as fill the last turn. Those are counted, and then taken out."""
    if len(values) % TURN == 0:
        return values
    padded = scratch[: len(values) + -len(values) % TURN]
    for i in range(len(values)):
        padded[i] = values[i]
    padded[len(values) :] = values[0]
    return padded


@_helper
def _block(address: int, size: int, kind: int, halves: Any, scratch: Any) -> Any:
    if kind == FLOAT32:
        return numba.carray(_pointer(address), size, np.float32)
    raw, values = numba.carray(_pointer(address), size, np.uint16), scratch[:size]
    if kind == BFLOAT16:
        bits = values.view(np.uint32)
        for i in range(size):
            bits[i] = np.uint32(raw[i]) << 16
    else:
        for i in range(size):
            values[i] = halves[raw[i]]
    return values


@numba.njit(nogil=True, cache=True, error_model="numpy")
def reduce_runs(
    table: int, number: int, address: int, size: int, kind: int, rows_at: int, histograms: bool, halves_at: int
) -> None:
    """Fill a zeroed row of `partials` for each of a `number` of runs of values.

    `table` has the address, size and kind of each. For a lone run it may be 0, and then the next three arguments serve.
    At `halves_at` is float16's value for each of its bit patterns. An array is slower to pass than its address.
    """
    runs = numba.carray(_pointer(table), (number, 3), np.int64)
    rows = numba.carray(_pointer(rows_at), (number, WIDTH), np.float64)
    halves = numba.carray(_pointer(halves_at), 1 << 16, np.float32)
    memory = np.empty(7 * BLOCK + LINE, np.uint8)
    memory = memory[-np.int64(memory.ctypes.data) % LINE :]  # or each vector would lie across two lines
    scratch, bins = memory[3 * BLOCK : 7 * BLOCK].view(np.float32), np.int64(memory.ctypes.data)
    exponents, one_bits = bins + BLOCK, bins + 2 * BLOCK
    moved, slots = np.empty(BINS), np.zeros(SLOTS, np.int64)
    for run in range(number):
        if table:
            address, size, kind = runs[run, 0], runs[run, 1], runs[run, 2]
        following = runs[run + 1, 0] if run + 1 < number else address
        counts = rows[run, COUNTS:MAGNITUDES]
        finite, zeros, mean, squares, low, high = 0, 0, 0.0, 0.0, math.inf, -math.inf
        exponent, first, scale = -1022, 0.0, np.float32(0)
        width = 4 if kind == FLOAT32 else 2
        for start in range(0, size, BLOCK):
            values = _block(address + start * width, min(BLOCK, size - start), kind, halves, scratch)
            count, values = len(values), _padded(values, scratch)
            # To fetch what lies beyond a tensor's end would only push useful memory out of the cache.
            coming = address + (start + BLOCK) * width if start + BLOCK < size else following
            # It bins on the grid so far, which a block seldom changes.
            given: Any = scale, bins, exponents, coming, histograms
            lowest, highest, block_zeros, total, block_squares = _scanned(values, *given)
            if lowest <= -_INFINITY_BITS or highest >= _INFINITY_BITS:
                kept = 0
                for i in range(count):
                    if math.isfinite(values[i]):
                        scratch[kept] = values[i]
                        kept += 1
                if kept == 0:
                    continue
                count, values = kept, _padded(scratch[:kept], scratch)
                lowest, highest, block_zeros, total, block_squares = _scanned(values, *given)
            copied, padding, binned_for = np.float64(values[0]), len(values) - count, exponent

            new_low, new_high = min(low, _value_of(lowest)), max(high, _value_of(highest))
            if new_low < new_high and (new_low < low or new_high > high):
                new_exponent, new_first = _grid(new_low, new_high, exponent)
                if histograms and low == high:  # all values so far were equal, and had no bin
                    counts[_index(low, new_exponent) - int(new_first)] = finite
                elif histograms and finite and (new_exponent != exponent or new_first != first):
                    moved[:] = 0
                    for old in range(BINS):
                        if counts[old]:
                            target = ((int(first) + old) >> min(62, new_exponent - exponent)) - int(new_first)
                            moved[target & (BINS - 1)] += counts[old]
                    for new in range(BINS):
                        counts[new] = moved[new]
                exponent, first = new_exponent, new_first
            low, high = new_low, new_high

            block_mean, block_squares = total / count, block_squares - total * total / count
            if padding or _MOST_MEAN**2 * block_squares < total * block_mean:
                block_mean, block_squares = _moments(values[:count])
            squares += block_squares + (block_mean - mean) ** 2 * (finite / (finite + count)) * count
            mean += (block_mean - mean) * (count / (finite + count))
            finite, zeros = finite + count, zeros + block_zeros - padding * (copied == 0)
            if not histograms:
                continue

            ahead = coming + 2 * len(values)  # `scan` has fetched up to here
            bits, largest = values.view(np.uint32), max(-lowest, highest)
            ahead = count_block(bits, padding, block_zeros, largest, exponents, one_bits, slots, ahead)
            if low < high:
                if not -126 < exponent <= 0:  # float32 would not be exact
                    _bin(values, math.ldexp(1.0, -exponent), memory)
                elif exponent != binned_for:
                    scale = np.float32(math.ldexp(1.0, -exponent))
                    _bin(values, scale, memory)
                least, most = _index(_value_of(lowest), exponent), _index(_value_of(highest), exponent)
                split(bins, len(values), least, one_bits)
                # The masks keep us inside the row even if another thread writes to the tensor meanwhile.
                for group in range(0, min(most - least + 1, BINS), AT_ONCE):
                    found, ahead = tally(bins, len(values), group, one_bits, ahead), ahead + FETCHED
                    for i in range(AT_ONCE):
                        counts[(least - int(first) + group + i) & (BINS - 1)] += found[i]
                if padding:
                    counts[(_index(copied, exponent) - int(first)) & (BINS - 1)] -= padding
        if histograms:
            move_to_row(slots, rows[run, MAGNITUDES:])
        rows[run, COUNT] = size
        if finite:
            results = (
                float(finite),
                mean,
                math.sqrt(squares / finite),
                low,
                high,
                float(zeros),
                float(exponent),
                first,
            )
            for column in range(len(results)):
                rows[run, FINITE + column] = results[column]
