"""The part of the fused kernel that counts small integers, with vector instructions and no table.

Adding one to a table for each value is the slowest part of a histogram, and slower still where the values crowd. Here
each value becomes a word with one bit set, and carry-save adders count every bit position at once. That is the
positional population count of Klarqvist, Muła and Lemire 2021 (arXiv 1911.02696). It is written in LLVM's own terms,
since its vectoriser does not find this.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

AT_ONCE = 32  # different integers
# The words that fill a register. With more, the counters would not all stay in registers.
_LANES = 16 if "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features()) else 8  # type: ignore[attr-defined]
_PLANES = 4
GROUP = _LANES << _PLANES  # values in one turn of the loop. The counters are bytes, so there may be 255 turns
_LINE = 64  # bytes of memory that are fetched together
_WORD = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, _LANES)
_intrinsic: Any = intrinsic  # its functions lose their first argument


@_intrinsic
def tally(_context: Any, _address: Any, _groups: Any, _lowest: Any, _found: Any, _ahead: Any) -> Any:
    """Write how many of the int32s at `address` equal `lowest`, `lowest + 1` and so on, to the int32s at `found`.

    Meanwhile it fetches a third as many bytes from `ahead` on, so that three calls bring the next block into cache.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address, groups, lowest, found, ahead = arguments
        first_lane = builder.insert_element(_all(0), builder.trunc(lowest, _WORD), _WORD(0))
        lowest = builder.shuffle_vector(first_lane, _all(0), _all(0))
        planes = [cgutils.alloca_once_value(builder, _all(0)) for _ in range(_PLANES)]  # worth 1, 2, 4 and 8
        carried = [cgutils.alloca_once_value(builder, _all(0)) for _ in range(8)]  # worth 16, by the bit of a byte
        start = builder.inttoptr(address, _VECTOR.as_pointer())
        with cgutils.for_range(builder, groups) as loop:
            words = []
            for i in range(1 << _PLANES):
                place = builder.add(builder.mul(loop.index, groups.type(1 << _PLANES)), groups.type(i))
                words.append(_one_bit(builder, builder.sub(builder.load(builder.gep(start, [place]), align=4), lowest)))
                if i % (3 * _LINE // (4 * _LANES)) == 0:
                    _prefetch(builder, builder.add(ahead, builder.mul(place, groups.type(-(-4 * _LANES // 3)))))
            for plane in planes:
                words = [_add(builder, plane, *pair) for pair in zip(words[::2], words[1::2], strict=True)]
            for bit, counter in enumerate(carried):
                builder.store(builder.add(builder.load(counter), _bytes(builder, words[0], bit)), counter)
        _store_totals(builder, planes, carried, builder.inttoptr(found, _WORD.as_pointer()))

    return numba.void(*[numba.int64] * 5), generate


def _all(value: int) -> Any:
    return _VECTOR([_WORD(value)] * _LANES)


def _one_bit(builder: Any, places: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", places, _all(AT_ONCE)), builder.shl(_all(1), places), _all(0))


def _add(builder: Any, plane: Any, a: Any, b: Any) -> Any:
    """Add two words to `plane`, bit by bit, and return the carries."""
    before, either = builder.load(plane), builder.xor(a, b)
    builder.store(builder.xor(before, either), plane)
    return builder.or_(builder.and_(a, b), builder.and_(before, either))


def _bytes(builder: Any, words: Any, bit: int) -> Any:
    """That bit of each byte, as 0 or 1."""
    return builder.and_(builder.lshr(words, _all(bit)), _all(0x01010101))


def _store_totals(builder: Any, planes: list[Any], carried: list[Any], found: Any) -> None:
    name = f"llvm.vector.reduce.add.v{_LANES}i32"
    add_lanes = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, [_VECTOR]), name)
    for bit, counter in enumerate(carried):
        rest = _all(0)
        for plane in reversed(planes):
            rest = builder.add(builder.add(rest, rest), _bytes(builder, builder.load(plane), bit))
        for shift in (0, 8):  # two bytes at a time, each with 16 bits in which to grow
            high, low = (
                builder.and_(builder.lshr(own, _all(shift)), _all(0x00FF00FF)) for own in (builder.load(counter), rest)
            )
            both = builder.call(add_lanes, [builder.add(builder.shl(high, _all(_PLANES)), low)])
            builder.store(builder.and_(both, _WORD(0xFFFF)), builder.gep(found, [_WORD(shift + bit)]))
            builder.store(builder.lshr(both, _WORD(16)), builder.gep(found, [_WORD(16 + shift + bit)]))


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(prefetch, [builder.inttoptr(address, cgutils.voidptr_t), _WORD(0), _WORD(2), _WORD(1)])
