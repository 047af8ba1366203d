"""Read a tensor of any strides as flat runs of values, without copying it whole."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trackdiag.reduce import partials

# The types that the kernels read in place.
KINDS = {torch.float32: partials.FLOAT32, torch.bfloat16: partials.BFLOAT16, torch.float16: partials.FLOAT16}
_form, _dtype = operator.attrgetter("__class__", "dtype", "layout", "is_nested", "is_cpu"), operator.attrgetter("dtype")
_PLAIN = {(kind, dtype, torch.strided, False, True) for kind in (Tensor, torch.nn.Parameter) for dtype in KINDS}


def extent(tensor: Tensor) -> tuple[int, int, int] | None:
    """The address, size and kind of a tensor that a kernel can read as it lies, in one run. None for any other."""
    kind = KINDS.get(tensor.dtype)
    if kind is None or tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
        return None
    return (tensor.data_ptr(), size, kind) if (size := tensor.numel()) and has_own_memory(tensor) else None


def extents(tensors: Sequence[Tensor]) -> np.ndarray | None:
    """A row of `extent` for each tensor, if each has one and is on the CPU. It reads them by column, for speed."""
    if not _PLAIN.issuperset(map(_form, tensors)) or not all(map(Tensor.is_contiguous, tensors)):
        return None
    if any(map(Tensor.is_neg, tensors)) or not all(map(has_own_memory, filter(Tensor.storage_offset, tensors))):
        return None
    kinds = map(KINDS.__getitem__, map(_dtype, tensors))
    table = np.column_stack(
        [np.fromiter(own, np.int64) for own in (map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors), kinds)]
    )
    return table if table[:, :2].all() else None


def has_own_memory(tensor: Tensor) -> bool:
    """A subclass may have none, a lazily negated or all-zero tensor not the right one, and FSDP frees a storage."""
    if (type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter) or tensor.is_neg():
        return False
    # A freed storage has the address 0, so only a tensor that begins further on can seem to have one.
    return tensor.data_ptr() != 0 and (not tensor.storage_offset() or tensor.untyped_storage().nbytes() != 0)


def in_memory_order(tensor: Tensor) -> Tensor:
    """Statistics ignore order, so a transposed or channels-last tensor can be read as a contiguous one."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def runs(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """1-D tensors of at most `most` values that together hold every value once."""
    tensor = in_memory_order(tensor.detach() if tensor.requires_grad and torch.is_grad_enabled() else tensor)
    if tensor.numel() <= most:
        yield tensor if tensor.ndim == 1 else tensor.reshape(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif len(tensor) == 1:
        yield from runs(tensor[0], most)
    else:
        for block in tensor.split(max(1, most // (tensor.numel() // len(tensor)))):
            yield from runs(block, most)
