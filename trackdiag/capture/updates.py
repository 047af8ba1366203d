"""The update is the parameter after a step minus a copy from before it. The copy has a budget."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from trackdiag.reduce import Partial, reduce
from trackdiag.reduce.layout import in_memory_order
from trackdiag.reduce.partials import repeated
from trackdiag.torch_access import shards

_ALWAYS_WHOLE = 4096  # values; thinning smaller tensors would save nothing and cost accuracy


class Updates:
    """Measures one step's updates. Above the budget it estimates them from every n-th value of each large tensor."""

    def __init__(self, parameters: dict[str, Tensor], budget: float) -> None:
        self._parameters = parameters
        values = {name: _values(parameter) for name, parameter in parameters.items()}
        size = sum(v.numel() * max(4, v.element_size()) for v in values.values())
        self.least_stride = max(1, math.ceil(size / budget))
        self._strides = {name: _stride(v, self.least_stride) for name, v in values.items()}
        self._before = {name: [_widened(part) for part in _parts(v, self._strides[name])] for name, v in values.items()}
        self.bytes = size // self.least_stride
        self._results: dict[str, list[Partial]] = {}

    def measure(self, histograms: bool) -> None:
        """Call after the step. The copies become the differences, so no more memory is taken."""
        differences = [
            torch.sub(after, before, out=before)
            for name, parameter in self._parameters.items()
            for after, before in zip(_parts(_values(parameter), self._strides[name]), self._before[name], strict=True)
        ]
        reduced = iter(reduce(differences, histograms))
        self._results = {name: [next(reduced) for _ in parts] for name, parts in self._before.items()}
        self._before = {}

    def whole_copies(self) -> dict[str, Tensor]:
        """The weights from before the step, or nothing if the budget allowed only a part. Call before `measure`."""
        return {name: parts[0] for name, parts in self._before.items()} if self.least_stride == 1 else {}

    def pair(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The same values of a parameter from before the step and now. Call before `measure`."""
        if name not in self._before:
            return None
        return self._before[name][0], _parts(_values(self._parameters[name]).detach(), self._strides[name])[0]

    def partials(self) -> list[Partial]:
        return [partial for parts in self._results.values() for partial in parts]

    def by_name(self) -> dict[str, Partial]:
        """Call once `partials` are on the host."""
        return {
            name: parts[0] if len(parts) == 1 else [*(repeated(r, self._strides[name]) for r in parts[0]), *parts[1]]
            for name, parts in self._results.items()
        }


def _values(parameter: Tensor) -> Tensor:
    values = shards.local(parameter)
    return values if values.layout is torch.strided else values.to_dense()


def _widened(values: Tensor) -> Tensor:
    # A half-precision difference would round away the very steps that are worth knowing of.
    return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)


def _stride(values: Tensor, least: int) -> int:
    if least == 1 or values.numel() <= _ALWAYS_WHOLE:
        return 1
    stride = least
    while math.gcd(stride, values.numel()) > 1:  # or it would visit only some of the columns
        stride += 1
    return stride


def _parts(values: Tensor, stride: int) -> list[Tensor]:
    """The whole tensor, or every `stride`-th value and the few left over at the end."""
    if stride == 1:
        return [values]
    flat = in_memory_order(values).reshape(-1)
    end = len(flat) - len(flat) % stride
    return [flat[:end:stride], flat[end:]]
