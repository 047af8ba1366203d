"""Does the same arithmetic for many modules or parameters at once, since on a device each operation is a launch."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trackdiag import reduce
from trackdiag.measurements.base import Values
from trackdiag.observer import torch_private
from trackdiag.reduce.device_rows import is_on_a_side_stream

_MOST_WAITING = 1 << 20  # values, in all of one function's stacks
_MORE_ON_A_DEVICE = 4  # times as many, since there a run costs its launches, and not its misses of the cache
_LARGE = 1 << 17  # values in one call's tensors, beyond which the copy into a stack would cost more than it saves
_MOST_KEYS = 256
_lock = threading.RLock()

Function = Callable[..., Sequence[Tensor]]


class Later(NamedTuple):
    """One call's place in a stack. Called, it gives that call's results, and waits if they are still on a device."""

    stack: _Stack
    place: int

    def __call__(self) -> Sequence[Any]:
        return self.stack.results_of(self.place)


class Deferred:
    """What a hook returns for values that follow from stacked calls: `function` of their results, and of `more`.

    A watch runs the stacks at the step, fetches each one whole with the sample, and calls this on its own thread.
    So `more` must hold no tensor.
    """

    __slots__ = ("_function", "_more", "parts")

    def __init__(self, function: Callable[..., Values], parts: Sequence[Later], *more: Any) -> None:
        self._function, self.parts, self._more = function, parts, more

    def run_stacks(self) -> None:
        for stack, _ in self.parts:
            if stack.waiting:
                stack.run()

    def __call__(self) -> Values:
        return self._function([part() for part in self.parts], *self._more)


class Stacked:
    """Calls `function` once for all calls whose tensors have the same shapes and whose settings are equal.

    `function` gets the settings, and then each tensor with a new first dimension. It must not write to those, and
    returns tensors that have that dimension too. Nothing may write to a call's tensors until its results have been
    asked for, unless `copies` is set. A call's results are floats and arrays, from one conversion for the stack.
    With `flat`, tensors need only have equal sizes, and `function` gets each call's values as one row.

    >>> totals = Stacked(lambda power, values: [values.pow(power).sum(1)])
    >>> first, second = totals([torch.ones(3)], 2), totals([torch.arange(3.0)], 2)
    >>> first(), second()
    ((3.0,), (5.0,))
    """

    def __init__(self, function: Function, copies: bool = False, flat: bool = False) -> None:
        self._function, self._copies, self._flat = function, copies, flat
        self._describe = operator.attrgetter("nbytes" if flat else "shape", "dtype", "device")
        # A stack lives only as long as its calls' results are wanted, so a pass that no step used costs nothing more.
        self._open: dict[object, weakref.ref[_Stack]] = {}
        self._at_most = 0  # values are waiting

    def __call__(self, tensors: Sequence[Tensor], *settings: Hashable) -> Later:
        size, first = sum(map(Tensor.numel, tensors)), tensors[0]
        if size > _LARGE or is_on_a_side_stream(first):
            alone = _Stack(self._function, self._flat, settings)
            alone.waiting.append(tensors)
            alone.run()
            return Later(alone, 0)
        if self._copies:  # only now, since a large tensor has not had to wait
            tensors = torch_private.each_copied(list(tensors))
        alike = settings, *map(self._describe, tensors)
        with _lock:
            found = self._open.get(alike)
            if found is None or (stack := found()) is None or not stack.waiting:
                stack = _Stack(self._function, self._flat, settings)
                self._open[alike] = weakref.ref(stack)
            later = Later(stack, len(stack.waiting))
            stack.waiting.append(tensors)
            stack.size += size
            self._at_most += size
            if self._at_most > _MOST_WAITING or len(self._open) > _MOST_KEYS:
                is_on_a_device = reduce.reducer_for(first.device).stays_on_device
                self._make_room(_MOST_WAITING * (_MORE_ON_A_DEVICE if is_on_a_device else 1))
        return later

    def _make_room(self, most: int) -> None:
        """Forget the stacks that are done with, and run the largest of the rest until they are within bounds."""
        live = {key: stack for key, found in self._open.items() if (stack := found()) is not None and stack.waiting}
        self._at_most = sum(stack.size for stack in live.values())
        for key, stack in sorted(live.items(), key=lambda item: -item[1].size):
            if self._at_most > most or len(live) > _MOST_KEYS // 2:
                self._at_most -= stack.size
                del live[key]
                stack.run()
        self._open = {key: weakref.ref(stack) for key, stack in live.items()}


class _Stack:
    def __init__(self, function: Function, flat: bool, settings: Sequence[Any]) -> None:
        self.waiting: list[Sequence[Tensor]] = []
        self.size = 0
        self._function, self._flat, self._settings = function, flat, settings
        self.outputs: Sequence[Any] = ()  # tensors while they are on a device, and then arrays
        self._results: list[Sequence[Any]] = []

    @property
    def is_on_a_device(self) -> bool:
        return bool(self.outputs) and isinstance(self.outputs[0], Tensor)

    def run(self) -> None:
        with _lock:
            if calls := self.waiting:
                try:
                    stacks = (_stacked(own, self._flat) for own in zip(*calls, strict=True))
                    results = self._function(*self._settings, *stacks)
                    self.outputs = [reduce.snapshot(result, is_own=True) for result in results]
                finally:
                    self.waiting, self.size = [], 0

    def results_of(self, place: int) -> Sequence[Any]:
        if not self._results:
            if self.waiting:
                self.run()
            arrays = reduce.to_host([], self.outputs) if self.is_on_a_device else self.outputs
            self._results = list(zip(*(own.tolist() if own.ndim == 1 else own for own in arrays), strict=True))
        return self._results[place]


def _stacked(tensors: tuple[Tensor, ...], flat: bool) -> Tensor:
    if flat:
        return (tensors[0] if len(tensors) == 1 else torch_private.joined(tensors)).reshape(len(tensors), -1)
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def added(results: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Each result, summed over the calls for the pieces of one tensor."""
    return results[0] if len(results) == 1 else [sum(own) for own in zip(*results, strict=True)]
