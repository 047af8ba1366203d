"""The update is the parameter after a step minus a copy from before it. The copy has a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trackdiag.observer import shards, torch_private
from trackdiag.reduce import Partial, reduce, reducer_for, thinning

_ALWAYS_WHOLE = 4096  # values; thinning smaller tensors would save nothing and cost accuracy


class Updates:
    """Measures one step's updates. Above the budget it estimates them from every n-th value of each large tensor."""

    def __init__(self, parameters: Mapping[str, Tensor], budget: float) -> None:
        self._parameters = dict(parameters)
        values = _values(self._parameters)
        size = sum([own.numel() * max(4, own.element_size()) for own in values.values()])
        self.least_stride = max(1, math.ceil(size / budget))
        # Of the tensors that are thinned. As a rule there are none.
        large = [name for name, own in values.items() if own.numel() > _ALWAYS_WHOLE] if size > budget else []
        self._strides = {name: thinning.stride_for(values[name], self.least_stride) for name in large}
        self._copies = _widened(self._parts(values))
        self._before = dict(zip(values, self._copies, strict=False))  # without what is left over
        self.bytes = size // self.least_stride
        self.partials: dict[str, Partial] = {}

    def _parts(self, values: dict[str, Tensor]) -> list[Tensor]:
        """Each tensor or its spaced values, and then what is left over at the end of each thinned one."""
        thinned = {name: thinning.parts(values[name], stride) for name, stride in self._strides.items()}
        spaced = values | {name: parts[0] for name, parts in thinned.items()}
        return [*spaced.values(), *(parts[1] for parts in thinned.values())]

    def measure(self, histograms: bool) -> None:
        """Call after the step. The copies become the differences, so no more memory is taken."""
        copies, now = self._copies, self._parts(_values(self._parameters))
        if _are_alike_on_a_device(now):
            torch_private.subtract_each_from(now, copies)
        else:
            for after, before in zip(now, copies, strict=True):
                torch.sub(after, before, out=before)
        reduced = reduce(copies, histograms)
        self.partials = dict(zip(self._before, reduced, strict=False))
        for (name, stride), rest in zip(self._strides.items(), reduced[len(self._before) :], strict=True):
            self.partials[name] = thinning.whole([self.partials[name], rest], stride)
        self._before, self._copies = {}, []

    def whole_copies(self) -> dict[str, Tensor]:
        """The weights from before the step, or nothing if the budget allowed only a part. Call before `measure`."""
        return self._before if self.least_stride == 1 else {}

    def pair(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The same values of a parameter from before the step and now. Call before `measure`."""
        if name not in self._before:
            return None
        now = _dense(self._parameters[name])
        return self._before[name], thinning.parts(now, self._strides[name])[0] if name in self._strides else now


def _values(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    if shards.are_ordinary(parameters.values()) and {p.layout for p in parameters.values()} == {torch.strided}:
        return parameters
    return {name: _dense(parameter) for name, parameter in parameters.items()}


def _dense(parameter: Tensor) -> Tensor:
    values = shards.local(parameter)
    return values if values.layout is torch.strided else values.to_dense()


def _widened(values: list[Tensor]) -> list[Tensor]:
    """Copies in at least float32. A half-precision difference would round away the steps that are worth knowing of."""
    if _are_alike_on_a_device(values):
        return torch_private.each_copied(values)
    return [own.clone() if own.element_size() >= 4 else own.float() for own in values]


def _are_alike_on_a_device(values: list[Tensor]) -> bool:
    """One launch then serves for many tensors."""
    if not values or not reducer_for(values[0].device).stays_on_device:
        return False
    return shards.are_ordinary(values) and {own.dtype for own in values} == {torch.float32}
