"""Every n-th value of a large tensor, from which its statistics are estimated."""

from __future__ import annotations

import math

from torch import Tensor

from trackdiag.reduce.device_rows import Partial, repeated
from trackdiag.reduce.layout import in_memory_order


def stride_for(values: Tensor, least: int) -> int:
    stride = least
    while math.gcd(stride, values.numel()) > 1:  # or it would visit only some of the columns
        stride += 1
    return stride


def parts(values: Tensor, stride: int) -> list[Tensor]:
    """The whole tensor, or every `stride`-th value and the few left over at the end."""
    if stride == 1:
        return [values]
    flat = in_memory_order(values).reshape(-1)
    end = len(flat) - len(flat) % stride
    return [flat[:end:stride], flat[end:]]


def whole(reduced: list[Partial], stride: int) -> Partial:
    """The estimate from the rows of `parts`. It has the tensor's true count."""
    return reduced[0] if stride == 1 else [*repeated(reduced[0], stride), *reduced[1]]
