"""Read a tensor of any strides as flat runs of values, without copying it whole."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor


def in_memory_order(tensor: Tensor) -> Tensor:
    """Statistics ignore order, so a transposed or channels-last tensor can be read as a contiguous one."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def runs(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """1-D tensors of at most `most` values that together hold every value once."""
    tensor = in_memory_order(tensor.detach())
    if tensor.numel() <= most:
        yield tensor.reshape(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif len(tensor) == 1:
        yield from runs(tensor[0], most)
    else:
        for block in tensor.split(max(1, most // (tensor.numel() // len(tensor)))):
            yield from runs(block, most)
