"""The fused CPU kernel. It reads each value from memory once, and bins it while its block is still in cache.

Run as a module, it compiles itself into numba's cache.
"""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from trackdiag.core.records import BINS
from trackdiag.reduce.octave_kernel import SLOTS, count_block, move_to_row
from trackdiag.reduce.partials import BFLOAT16, BIN_BITS, COUNT, COUNTS, EDGE_BITS, FINITE, FLOAT32, MAGNITUDES

SIGNATURE = "void(int64[:, ::1], float64[:, ::1], boolean, float32[::1])"
BLOCK = 4096
_PAIRS_FROM = 8192  # values; below that, clearing and folding the table of pairs costs more than it saves
_INFINITY_BITS = 0x7F800000
_intrinsic: Any = intrinsic  # its functions lose their first argument
_helper = numba.njit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@_intrinsic
def _pointer(_context: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], numba.core.cgutils.voidptr_t)

    return numba.types.voidptr(numba.types.int64), generate


@_intrinsic
def _prefetch(_context: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, number = numba.core.cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), number(0), number(2), number(1)])

    return numba.types.void(numba.types.int64), generate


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
def _bin(values: Any, scale: Any, first: Any, index: Any) -> None:
    for i in range(len(values)):
        # The mask keeps us inside the tables even if another thread writes to the tensor meanwhile.
        index[i] = np.int32(np.floor(values[i] * scale) - first) & (BINS - 1)


@_helper
def _count_pairs(index: Any, pairs: Any, next_block: int) -> None:
    """Counting is the slowest part, so one addition counts two values, and the next block is fetched meanwhile."""
    half = len(index) // 2
    left, right = index[:half], index[half : 2 * half]
    for i in range(half):
        left[i] = left[i] * BINS + right[i]
    for line in range(half // 8):
        _prefetch(next_block + 64 * line)
        for i in range(8):
            pairs[left[np.uint64(8 * line + i)]] += 1
    for i in range(half - half % 8, half):
        pairs[left[i]] += 1


@_helper
def _fold(pairs: Any, counts: Any) -> None:
    for left in range(BINS):
        for right in range(BINS):
            counts[left] += pairs[left * BINS + right]
            counts[right] += pairs[left * BINS + right]
    pairs[:] = 0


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
def reduce_runs(runs: Any, rows: Any, histograms: bool, halves: Any) -> None:
    """Fill a zeroed row of `partials` for each (address, size, kind). `halves` maps float16's bits to its values."""
    scratch, index = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.uint16)
    pairs, moved = np.zeros(BINS * BINS, np.uint32), np.empty(BINS)
    words, slots = np.empty(BLOCK // 4, np.uint32), np.zeros(SLOTS, np.int64)
    for run in range(len(runs)):
        address, size, kind = runs[run, 0], runs[run, 1], runs[run, 2]
        counts = rows[run, COUNTS:MAGNITUDES]
        finite, zeros, mean, squares, low, high = 0, 0, 0.0, 0.0, math.inf, -math.inf
        exponent, first, paired = -1022, 0.0, False
        width = 4 if kind == FLOAT32 else 2
        for start in range(0, size, BLOCK):
            values = _block(address + start * width, min(BLOCK, size - start), kind, halves, scratch)
            lowest, highest, block_zeros = _extremes(values.view(np.int32))
            if lowest <= -_INFINITY_BITS or highest >= _INFINITY_BITS:
                kept = 0
                for i in range(len(values)):
                    if math.isfinite(values[i]):
                        scratch[kept] = values[i]
                        kept += 1
                if kept == 0:
                    continue
                values = scratch[:kept]
                lowest, highest, block_zeros = _extremes(values.view(np.int32))

            new_low, new_high = min(low, _value_of(lowest)), max(high, _value_of(highest))
            if new_low < new_high and (new_low < low or new_high > high):
                new_exponent, new_first = _grid(new_low, new_high, exponent)
                if histograms and low == high:  # all values so far were equal, and had no bin
                    counts[int(np.floor(math.ldexp(low, -new_exponent)) - new_first)] = finite
                elif histograms and finite and (new_exponent != exponent or new_first != first):
                    if paired:
                        _fold(pairs, counts)
                    moved[:] = 0
                    for old in range(BINS):
                        if counts[old]:
                            target = ((int(first) + old) >> min(62, new_exponent - exponent)) - int(new_first)
                            moved[target & (BINS - 1)] += counts[old]
                    for new in range(BINS):
                        counts[new] = moved[new]
                exponent, first = new_exponent, new_first
            low, high = new_low, new_high

            block_mean, block_squares = _moments(values)
            total = finite + len(values)
            squares += block_squares + (block_mean - mean) ** 2 * (finite / total) * len(values)
            mean += (block_mean - mean) * (len(values) / total)
            finite, zeros = total, zeros + block_zeros

            if histograms:
                count_block(values.view(np.uint32), block_zeros, max(-lowest, highest), words, slots)
            if histograms and low < high:
                bins = index[: len(values)]
                if -126 < exponent <= 0:  # float32 is then exact, and twice as wide
                    _bin(values, np.float32(math.ldexp(1.0, -exponent)), np.float32(first), bins)
                else:
                    _bin(values, math.ldexp(1.0, -exponent), first, bins)
                counted = len(bins) - len(bins) % 2 if size >= _PAIRS_FROM else 0
                if counted:
                    _count_pairs(bins, pairs, address + (start + BLOCK) * width)
                    paired = True
                for i in range(counted, len(bins)):
                    counts[bins[i]] += 1
        if paired:
            _fold(pairs, counts)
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


if __name__ == "__main__":
    from trackdiag.reduce import kernel  # under its own name, which is the cache's key

    kernel.reduce_runs.compile(SIGNATURE)
