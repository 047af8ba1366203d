"""The part of the fused kernel that counts float32 magnitudes by their exponent.

Adding one to a table for each value would double the kernel's time. A block's values have few distinct exponents, so
it is faster to pack the exponents into bytes and to count each one with vector comparisons, from the largest down.

numba's cache does not notice a change to this file. After editing it, touch `kernel.py`.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from trackdiag.core.magnitudes import OCTAVES

_FRACTION_BITS = 23
# A value's slot is its exponent counted from that of the smallest subnormal, whose slot is 1.
SLOTS = _FRACTION_BITS + 255
_LANES = 32  # each has a counter of one byte, so a block may have at most 255 times as many values
_AT_ONCE = 6  # exponents; with their counters they fill AVX2's registers
_intrinsic: Any = intrinsic  # its functions lose their first argument
_helper = numba.njit(nogil=True, error_model="numpy")


@_intrinsic
def _tally(_context: Any, _address: Any, _vectors: Any, _highest: Any) -> Any:
    """How many bytes equal `highest`, `highest - 1` and so on. LLVM's own vectoriser would widen every byte first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vectors, highest = arguments
        byte, number = ir.IntType(8), ir.IntType(32)
        narrow, wide = ir.VectorType(byte, _LANES), ir.VectorType(number, _LANES)
        in_one_lane = builder.insert_element(narrow(None), builder.trunc(highest, byte), number(0))
        in_every_lane = builder.shuffle_vector(in_one_lane, narrow(None), wide(None))
        keys = [builder.sub(in_every_lane, narrow([byte(i)] * _LANES)) for i in range(_AT_ONCE)]
        counters = [cgutils.alloca_once_value(builder, narrow(None)) for _ in keys]
        start = builder.inttoptr(address, narrow.as_pointer())
        with cgutils.for_range(builder, vectors) as loop:
            loaded = builder.load(builder.gep(start, [loop.index]), align=1)
            for key, counter in zip(keys, counters, strict=True):
                equal = builder.zext(builder.icmp_unsigned("==", loaded, key), narrow)
                builder.store(builder.add(builder.load(counter), equal), counter)
        name = f"llvm.vector.reduce.add.v{_LANES}i32"
        total = cgutils.get_or_insert_function(builder.module, ir.FunctionType(number, [wide]), name)
        totals = [builder.call(total, [builder.zext(builder.load(counter), wide)]) for counter in counters]
        return context.make_tuple(builder, signature.return_type, totals)

    return numba.types.UniTuple(numba.int32, _AT_ONCE)(numba.int64, numba.int64, numba.int64), generate


@_helper
def _slot(bits: Any) -> Any:
    """The slot of one value, which is 0 for a zero."""
    magnitude = np.int64(bits) & 0x7FFFFFFF
    if magnitude >> _FRACTION_BITS:
        return min((magnitude >> _FRACTION_BITS) + _FRACTION_BITS, SLOTS - 1)  # another thread may write a NaN
    return (np.int32(np.float32(magnitude).view(np.int32)) >> _FRACTION_BITS) - 126 if magnitude else 0


@_helper
def _pack_exponents(bits: Any, words: Any) -> None:
    """Four exponents to a word. Their order is of no account, which saves the shuffles that narrowing would take."""
    n = len(words)
    a, b, c, d = bits[:n], bits[n : 2 * n], bits[2 * n : 3 * n], bits[3 * n : 4 * n]
    for i in range(n):
        words[i] = (a[i] >> 23 & 0xFF) | (b[i] >> 15 & 0xFF00) | (c[i] >> 7 & 0xFF0000) | (d[i] << 1 & 0xFF000000)


@_helper
def count_block(bits: Any, zeros: int, largest: Any, words: Any, slots: Any) -> None:
    """Add a block of finite values to `slots`. `largest` is the bits of its largest magnitude; `words` is scratch."""
    vectors, left = len(bits) // _LANES, len(bits) - zeros
    for i in range(vectors * _LANES, len(bits)):
        slot = _slot(bits[i])
        slots[slot] += 1
        left -= slot > 0
    if left <= 0:
        return
    _pack_exponents(bits, words[: vectors * _LANES // 4])
    exponent: Any = np.int64(largest) >> _FRACTION_BITS
    last = exponent - (OCTAVES - 1)  # this one and all below it share the last bin, whatever the other blocks hold
    while left > 0 and exponent > max(last, 0):
        found = _tally(words.ctypes.data, vectors, exponent)
        for i in range(min(_AT_ONCE, exponent)):
            slots[exponent - i + _FRACTION_BITS] += found[i]
            left -= found[i]
        exponent -= _AT_ONCE
    if left > 0 and exponent > 0:
        slots[exponent + _FRACTION_BITS] += left
    elif left > 0:  # subnormals, whose exponent is in their fraction
        for i in range(vectors * _LANES):
            slot = _slot(bits[i])
            slots[slot] += slot <= _FRACTION_BITS


@_helper
def move_to_row(slots: Any, octaves: Any) -> None:
    """Count down from the highest slot in use, and clear `slots` for the next run."""
    top = 0
    for slot in range(SLOTS - 1, 0, -1):
        if slots[slot]:
            top = max(top, slot)
            octaves[min(top - slot, OCTAVES - 1)] += slots[slot]
    slots[:] = 0
