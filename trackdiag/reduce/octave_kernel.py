"""The part of the fused kernel that counts float32 magnitudes by their exponent."""

from typing import Any

import numba
import numpy as np

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.reduce.tally_kernel import AT_ONCE, GROUP, tally

_FRACTION_BITS = 23
# A value's slot is its exponent counted from that of the smallest subnormal, whose slot is 1.
SLOTS = _FRACTION_BITS + 255
_helper = numba.njit(nogil=True, error_model="numpy")


@_helper
def _slot(bits: Any) -> Any:
    """The slot of one value, which is 0 for a zero."""
    magnitude = np.int64(bits) & 0x7FFFFFFF
    if magnitude >> _FRACTION_BITS:
        return min((magnitude >> _FRACTION_BITS) + _FRACTION_BITS, SLOTS - 1)  # another thread may write a NaN
    return (np.int32(np.float32(magnitude).view(np.int32)) >> _FRACTION_BITS) - 126 if magnitude else 0


@_helper
def filled(index: Any, size: int) -> int:
    """Fill the rest of the last group with a number that is never counted, and return how many groups there are."""
    groups = (size + GROUP - 1) // GROUP
    index[size : groups * GROUP] = -GROUP
    return groups


@_helper
def count_block(bits: Any, zeros: int, largest: Any, index: Any, found: Any, slots: Any, ahead: int) -> None:
    """Add a block of finite values to `slots`. `largest` is the bits of its largest magnitude. See `tally` too."""
    left = len(bits) - zeros
    for i in range(len(bits)):
        index[i] = bits[i] >> _FRACTION_BITS & 0xFF
    groups = filled(index, len(bits))
    exponent: Any = np.int64(largest) >> _FRACTION_BITS
    last = exponent - (OCTAVES - 1)  # this one and all below it share the last bin, whatever the other blocks hold
    while left > 0 and exponent > max(last, 0):
        tally(index.ctypes.data, groups, exponent - (AT_ONCE - 1), found.ctypes.data, ahead)
        for i in range(min(AT_ONCE, exponent)):
            slots[exponent - i + _FRACTION_BITS] += found[AT_ONCE - 1 - i]
            left -= found[AT_ONCE - 1 - i]
        exponent -= AT_ONCE
    if left > 0 and exponent > 0:
        slots[exponent + _FRACTION_BITS] += left
    elif left > 0:  # subnormals, whose exponent is in their fraction
        for i in range(len(bits)):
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
