"""Does the same arithmetic for many modules or parameters at once, since on a device each operation is a launch."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trackdiag.reduce.device_rows import is_on_a_side_stream

_MOST_WAITING = 1 << 20  # values, in all of one function's stacks
_LARGE = 1 << 17  # values in one call's tensors, beyond which the copy into a stack would cost more than it saves
_lock = threading.RLock()

Function = Callable[..., Sequence[Tensor]]
Later = Callable[[], Sequence[Tensor]]


class Stacked:
    """Calls `function` once for all calls whose tensors have the same shapes and whose other arguments are equal.

    `function` gets each tensor with a new first dimension, must not write to it, and returns tensors that have that
    dimension too. Nothing may write to a call's tensors until its results have been asked for.

    >>> totals = Stacked(lambda values, power: [values.pow(power).sum(1)])
    >>> first, second = totals(torch.ones(3), 2), totals(torch.arange(3.0), 2)
    >>> first(), second()
    ((tensor(3.),), (tensor(5.),))
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        # A stack lives only as long as its calls' results are wanted, so a pass that no step used costs nothing more.
        self._open: weakref.WeakValueDictionary[object, _Stack] = weakref.WeakValueDictionary()

    def __call__(self, *arguments: Any) -> Later:
        key = tuple((own.shape, own.dtype, own.device) if isinstance(own, Tensor) else own for own in arguments)
        tensors = [own for own in arguments if isinstance(own, Tensor)]
        size = sum(map(Tensor.numel, tensors))
        if size > _LARGE or is_on_a_side_stream(tensors[0]):
            alone = _Stack(self._function)
            place = alone.add(arguments, size)
            alone.run()
            return functools.partial(alone.results_of, place)
        with _lock:
            if (stack := self._open.get(key)) is None or not stack.waiting:
                stack = self._open[key] = _Stack(self._function)
            place = stack.add(arguments, size)
            while sum(own.size for own in self._open.values()) > _MOST_WAITING:
                max(self._open.values(), key=lambda own: own.size).run()
        return functools.partial(stack.results_of, place)


class _Stack:
    def __init__(self, function: Function) -> None:
        self.waiting: list[Sequence[Any]] = []
        self.size = 0
        self._function = function
        self._results: list[Sequence[Tensor]] = []

    def add(self, arguments: Sequence[Any], size: int) -> int:
        self.waiting.append(arguments)
        self.size += size
        return len(self.waiting) - 1

    def run(self) -> None:
        calls, self.waiting, self.size = self.waiting, [], 0
        results = self._function(*map(_stacked, zip(*calls, strict=True)))
        self._results = list(zip(*(result.unbind() for result in results), strict=True))

    def results_of(self, place: int) -> Sequence[Tensor]:
        with _lock:
            if self.waiting:
                self.run()
        return self._results[place]


def _stacked(arguments: tuple[Any, ...]) -> Any:
    if not isinstance(first := arguments[0], Tensor):
        return first
    return first.unsqueeze(0) if len(arguments) == 1 else torch.stack(arguments)


def added(parts: Sequence[Later]) -> Sequence[Tensor]:
    """Each result, summed over the calls for the pieces of one tensor."""
    if len(parts) == 1:
        return parts[0]()
    return [torch.stack(own).sum(0) for own in zip(*(part() for part in parts), strict=True)]
