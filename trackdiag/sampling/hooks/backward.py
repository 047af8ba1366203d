"""Follow each backward pass: which parameters it reached, and their gradients as it left them.

A pass counts toward a step only while its gradient is still in `.grad`. That one rule sorts out accumulation,
GANs, gradient penalties and the steps that a scaler skips.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trackdiag.measurements.values import Result
from trackdiag.observer import autograd, isolation, shards, torch_private
from trackdiag.reduce import Partial
from trackdiag.sampling.hooks.gradient_marks import GradientMarks
from trackdiag.sampling.layers import Layers

MOST_PASSES = 2048  # bounds memory where backward goes on and no step comes


@dataclass(eq=False)
class BackwardPass:
    """One outermost backward."""

    number: int
    full: bool
    reached: set[int] = field(default_factory=set)  # parameters whose `.grad` still holds its gradient
    gradients: dict[str, Partial] = field(default_factory=dict)  # of all that it reached, as it left them
    forwards: dict[Any, None] = field(default_factory=dict)  # the forward passes that it went through, in order
    used: set[str] = field(default_factory=set)  # parameters that an optimizer stepped with `.grad` as it left it
    results: list[Result] = field(default_factory=list)  # of the measurements of its losses and its gradients


class Backward:
    """Hooks the parameters, and keeps the backward passes whose gradients no optimizer has used yet."""

    def __init__(
        self,
        layers: Layers,
        measure: Callable[[dict[str, Tensor]], dict[str, Partial]] | None,
        guard: Callable[[Callable[..., object]], Callable[..., None]],
        may_skip: bool,
    ) -> None:
        """`measure` reduces named gradients, and `guard` keeps a hook's faults away from training.

        `may_skip` says that a GradScaler may skip steps, after which gradients are cleared with no step taken.
        """
        self._layers, self._measure, self._guard = layers, measure, guard
        self.passes: list[BackwardPass] = []
        self.gradients: dict[int, Partial] = {}
        self.on_begin: list[Callable[[], None]] = []
        self.discarded: set[int] = set()  # parameters that had a gradient cleared with no step taken on it
        self.incomplete: set[int] = set()  # parameters whose earliest passes were forgotten
        self._may_skip = may_skip
        self._marks = GradientMarks()
        # For each optimizer, whether each parameter still has the gradient that its last step used.
        self._carried_over: dict[int, dict[int, bool]] = {}
        self._stepped_since_backward = False
        self._unsynced: list[BackwardPass] = []
        self.stage: int | None = None  # the pipeline stage whose backward is running
        self._of_stages: dict[int, list[BackwardPass]] = {}  # whose gradients the schedule has yet to finish
        self._numbers = itertools.count()
        self._beginning = threading.RLock()  # a backward has a thread for each GPU
        self._open: BackwardPass | None = None
        self._ending: Callable[[], Any] = lambda: None
        self._begin = guard(self._begin_with)
        self._hooks = autograd.AfterAccumulation(self._accumulated)
        self._alone: dict[int, Any] = {}  # the handles of further hooks, by the parameter

    @property
    def hooks_any(self) -> bool:
        return bool(self._hooks.parameters)

    def hook_new_parameters(self) -> None:
        """Frozen ones too, since a GAN's loop turns `requires_grad` on and off within a step."""
        hooks = self._hooks
        for parameter in self._layers.parameters.values():
            if id(parameter) not in hooks.parameters and _can_be_trained(parameter):
                hooks.add(parameter)

    def _accumulated(self, parameter: Tensor) -> None:
        """Note that the pass reached a parameter. To guard or time this would cost ten times what it does."""
        if (running := self.running) is None:
            self._begin(parameter)
        elif not isolation.active():
            running.reached.add(id(parameter))

    def is_hooked(self, parameter: Tensor) -> bool:
        return self._hooks.is_on(parameter)

    def close(self) -> None:
        while self._alone:
            self._alone.popitem()[1].remove()
        self._hooks.remove()
        self.passes.clear()
        self.on_begin.clear()
        self._unsynced.clear()
        self._of_stages.clear()
        self._open, self._marks, self.gradients = None, GradientMarks(), {}  # now, since it is part of a cycle

    @property
    def running(self) -> BackwardPass | None:
        # The engine drops the callback of a backward that raised, so a dead reference means that it is over.
        return None if self._ending() is None else self._open

    def current(self, accumulated: Tensor | None = None) -> BackwardPass:
        """The running pass. The first hook that asks for it begins it."""
        if (running := self._open) is not None and self._ending() is not None:
            return running
        with self._beginning:
            if self._open is None or self.running is None:
                self._forget_cleared(accumulated)
                self._open = BackwardPass(next(self._numbers), torch_private.backward_is_full())
                end = self._guard(self._end)
                self._ending = weakref.ref(end)
                torch_private.after_backward(end)
                for listener in self.on_begin:
                    listener()
            return self._open

    def _begin_with(self, parameter: Tensor) -> None:
        if torch_private.in_backward():  # a pipeline's schedule has FSDP2 call these hooks after the last backward
            self.current(parameter).reached.add(id(parameter))

    def _end(self) -> None:
        ended, self._open = self._open, None
        if ended is None:
            return
        if self.stage is not None:
            self._of_stages.setdefault(self.stage, []).append(ended)
            return
        self._layers.refresh()
        changed = {}
        for name, parameter in self._layers.parameters.items():
            if parameter.grad is not None and (id(parameter) in ended.reached or not self.unchanged(parameter)):
                changed[name] = parameter
        self._mark()
        if not changed:
            ended.reached = set()
            # FSDP2 keeps the gradients of a pass that it does not reduce out of sight, until one that it does.
            if ended.full and any(map(shards.is_sharded, self._layers.parameters.values())):
                self._unsynced.append(ended)
            return
        passes, self._unsynced = [*self._unsynced, ended], []
        self._keep(passes, changed)

    def end_stage(self, stage: int, holds: Callable[[str], bool]) -> None:
        """A pipeline's schedule has finished the gradients of a stage, whose parameters are those that it `holds`."""
        if passes := self._of_stages.pop(stage, None):
            self._layers.refresh()
            self._mark()
            self._keep(passes, {n: p for n, p in self._layers.parameters.items() if p.grad is not None and holds(n)})

    def _keep(self, passes: list[BackwardPass], changed: Mapping[str, Tensor]) -> None:
        """`passes` have together left the gradients of `changed`."""
        for one in passes:
            one.reached = set(map(id, changed.values()))
        for earlier in self.passes:  # or each micro-batch would hold its rows, on the device, until the step
            if earlier.gradients and earlier.reached <= passes[-1].reached:
                earlier.gradients = {name: rows for name, rows in earlier.gradients.items() if name not in changed}
        self.passes += passes
        while len(self.passes) > MOST_PASSES:
            self.incomplete |= self.passes.pop(0).reached
        if self._measure is not None:
            for parameter in changed.values():  # so that a fault below leaves no older value in its place
                self.gradients.pop(id(parameter), None)
            measured = self._measure({name: p.grad for name, p in changed.items() if p.grad is not None})
            self.gradients.update({id(changed[name]): partial for name, partial in measured.items()})
            passes[-1].gradients = measured

    def _mark(self) -> None:
        self._marks = GradientMarks(self._layers.parameters.values())

    def unchanged(self, parameter: Tensor) -> bool:
        return self._marks.unchanged(parameter)

    def _forget_cleared(self, accumulated: Tensor | None) -> None:
        """Drop what `zero_grad` has wiped since the last pass."""
        pending = set().union(*(earlier.reached for earlier in self.passes))
        used = {key for own in self._carried_over.values() for key, carried in own.items() if carried}
        tracked = pending | used
        cleared, doubtful = set(), {}
        look_at_all, self._stepped_since_backward = self._stepped_since_backward or self._may_skip, False
        for parameter in self._layers.parameters.values():
            if id(parameter) not in tracked or parameter is accumulated:
                continue
            if parameter.grad is None:
                cleared.add(id(parameter))
            # `.grad.data.zero_()` leaves no mark, so only the values can tell. Between micro-batches that is not
            # worth a wait for the device, unless a scaler may have skipped a step there.
            elif look_at_all or parameter.is_cpu or id(parameter) not in pending or not self.unchanged(parameter):
                doubtful[id(parameter)] = parameter.grad
        cleared |= _all_zero(doubtful, pending)
        for own in self._carried_over.values():
            own.update(dict.fromkeys(own.keys() & cleared, False))
            if own.get(id(accumulated)):  # already written to, so there is no telling
                del own[id(accumulated)]
        for earlier in self.passes:
            # This backward has already written to `accumulated`, which went the way of the others.
            if earlier.reached & cleared and earlier.reached - cleared == {id(accumulated)}:
                earlier.reached.clear()
        self.discarded.update(*(earlier.reached & cleared for earlier in self.passes))
        self._forget(cleared)
        self._mark()

    def _forget(self, parameters: set[int]) -> None:
        for earlier in self.passes:
            earlier.reached -= parameters
        self.passes = [earlier for earlier in self.passes if earlier.reached]
        self.incomplete -= parameters
        for key in parameters:
            self.gradients.pop(key, None)

    def combined_by_hand(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the user cleared some passes' gradients and then set new ones, as gradient surgery does."""
        return bool(self.discarded) and any(id(p) in self.discarded and self._marks.replaced(p) for p in parameters)

    def may_count(self, number: int) -> bool:
        waiting = itertools.chain([self._open], self.passes, self._unsynced, *self._of_stages.values())
        return any(p is not None and p.number == number for p in waiting)

    def passes_into(self, parameters: set[int]) -> list[BackwardPass]:
        """The passes that made the gradients of `parameters`."""
        return [earlier for earlier in self.passes if not earlier.reached.isdisjoint(parameters)]

    def stale_share(self, optimizer: int, parameters: Iterable[Tensor]) -> float:
        """The share of `parameters` whose gradient still holds the one that this optimizer's last step used."""
        own = self._carried_over.get(optimizer, {})
        known = [own[id(parameter)] for parameter in parameters if id(parameter) in own]
        return sum(known) / len(known) if known else 0.0

    def note_used(self, parameters: set[int]) -> None:
        """An optimizer has stepped `parameters`. Marks each in the last pass that reached it."""
        last = {key: earlier for earlier in self.passes for key in earlier.reached & parameters}
        for name, parameter in self._layers.parameters.items():
            if id(parameter) in last:
                last[id(parameter)].used.add(name)

    def stepped(self, optimizer: int, parameters: set[int]) -> None:
        """What is in the `.grad` of `parameters` has been used by the optimizer of that number."""
        self._forget(parameters)
        self._of_stages.clear()
        self.discarded -= parameters
        self._carried_over[optimizer] = dict.fromkeys(parameters, True)
        self._stepped_since_backward = True
        # One that is alone, such as SAC's temperature, has no neighbour to tell whether `zero_grad` was called.
        alone = self._hooks.parameters.get(next(iter(parameters))) if len(parameters) == 1 else None
        if alone is not None and id(alone) not in self._alone and alone.requires_grad:
            self._alone[id(alone)] = autograd.on_leaf_gradient(alone, self._guard(lambda _: self.current()))


def _can_be_trained(parameter: Tensor) -> bool:
    if type(parameter) is torch.nn.Parameter and parameter.requires_grad:
        return parameter.is_leaf
    if torch.nn.parameter.is_lazy(parameter) or not parameter.is_leaf:
        return False
    # A frozen one of another class may be quantised.
    is_ordinary = type(parameter) is torch.nn.Parameter and not parameter.is_inference()
    return parameter.requires_grad or (is_ordinary and parameter.is_floating_point())


def _all_zero(gradients: dict[int, Tensor], exactly: set[int]) -> set[int]:
    """One read of each device, and only where gradients were not set to None.

    Those not in `exactly` serve only to notice a missing `zero_grad`, for which their first values are enough.
    """
    zero: set[int] = set()
    with torch_private.unobserved():
        flags = {
            key: _any(shards.local(g.coalesce().values() if g.is_sparse else g), key in exactly)
            for key, g in gradients.items()
        }
        for device in {flag.device for flag in flags.values()}:
            keys = [key for key, flag in flags.items() if flag.device == device]
            values = torch.stack([flags[key] for key in keys]).tolist()
            zero.update(key for key, nonzero in zip(keys, values, strict=True) if not nonzero)
    return zero


def _any(values: Tensor, exactly: bool) -> Tensor:
    if values.is_contiguous() and (values.is_cpu or not exactly):
        head = values.view(-1)[:1024].any()
        if not exactly or head:  # the usual case, without reading the rest
            return head
    return values.any()
