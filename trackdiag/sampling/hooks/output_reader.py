"""Reads each module's output and that output's gradient, and puts those of the calls that were trained on in a sample.

An output is reduced at once, before anything can overwrite it, and so is a gradient.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from trackdiag.core.notices import Notices, Reason
from trackdiag.observer import isolation, nested, shards, torch_private
from trackdiag.observer.modules import ModuleCall
from trackdiag.reduce import Partial, to_host
from trackdiag.reduce.device_rows import DeviceRow
from trackdiag.sampling.distributed import splits
from trackdiag.sampling.hooks import origins
from trackdiag.sampling.hooks.backward import Backward, BackwardPass
from trackdiag.sampling.hooks.call_measurer import CallMeasurer
from trackdiag.sampling.hooks.calls import Call, Forward, MeasuredGradient
from trackdiag.sampling.hooks.output_gradients import GradientHooks
from trackdiag.sampling.hooks.reading import ESTIMATED, Budget, Thinned
from trackdiag.sampling.hooks.trained_calls import forwards_of, read_calls, unreadable
from trackdiag.sampling.layers import Layers, Site
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.padding.padded_passes import NOT_CALLED, report_padding
from trackdiag.sampling.padding.scopes import Scope
from trackdiag.sampling.padding.selections import UNMATCHED, Selection, Whole, taken
from trackdiag.sampling.sample import ACTIVATIONS, OptimizerSample
from trackdiag.sampling.settings import Settings

_NO_GRADIENT = MeasuredGradient(-1, [])


class OutputReader:
    """Makes a `Call` of each module call that `Activations` shows it.

    Attributes:
        subjects: The signals and the measurements that are read from module calls.
        failed: By module, why its calls are left out.
        traces_nonfinite: Whether to look for the module that makes NaN on any device, which waits at each module.
    """

    def __init__(
        self, layers: Layers, backward: Backward, measurer: Measurer, options: Settings, notices: Notices
    ) -> None:
        self._layers, self._backward, self._options, self._notices = layers, backward, options, notices
        self._signals = [signal for signal in ACTIVATIONS if signal in options.signals]
        self._reads_outputs, self._reads_gradients = (signal in self._signals for signal in ACTIVATIONS)
        self.measurer = CallMeasurer(layers, measurer) if measurer.subjects() else None
        self.subjects = {*self._signals, *measurer.subjects()}
        self._of_gradients = {"act_grad"}.intersection(self._signals) | measurer.subjects(["on_backward"])
        self.budget = Budget(options.activation_budget_mb, options.histograms)
        self.failed: dict[str, Reason] = {}
        self.traces_nonfinite = False
        self._hooks: weakref.WeakSet[GradientHooks[Call]] = weakref.WeakSet()
        self._lock = threading.Lock()  # for `_hooks`
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed, of_passes = True, list(self._hooks)
        for hooks in of_passes:
            hooks.remove()

    def fail(self, name: str, error: Exception) -> None:
        # The module's other calls go too: a part of the step must not pass for the whole.
        self.failed[name] = self._notices.fault("measuring an activation", error)

    def returned(self, forward: Forward, site: Site, called: ModuleCall, scope: Scope | None, counts: bool) -> None:
        """Read a call's output and hook its gradient, inside `unobserved`. `counts` says that gradients were on."""
        tensor = nested.first_floating(called.output)
        if tensor is None or tensor.is_meta or torch_private.is_transformed(tensor) or torch_private.is_tracing():
            return
        call = Call(site, called.module) if counts and site.is_selected else None
        recomputed = torch_private.in_backward()
        if recomputed and call is not None:
            self._backward.current()
        values = tensor if type(tensor) is Tensor else shards.local(tensor)
        if self.measurer is not None and counts:
            self.measurer.follow(forward, call, site, called.args, scope)
        channel_dim = forward.channel_dim = site.channel_dim or forward.channel_dim
        tag = scope.padding.leave(scope, called.module, values, channel_dim) if scope else None
        if call is None:
            return
        call.tag, call.padding = tag, scope.padding if scope else forward.padding
        if forward.meshes or (values is not tensor and shards.is_sharded(tensor)):
            splits.follow_output(call, tensor, channel_dim)
        if recomputed:  # by activation checkpointing: the call counts only if its own gradient arrives
            forward = Forward(channel_dim=channel_dim)
        if values is not tensor:  # writing to a DTensor in place leaves no mark on its local piece
            forward.reductions.clear()
        node: Any = tensor.requires_grad and tensor.grad_fn
        if not call.unreadable:
            if called.args and self._reads_outputs:  # to say where a NaN came from
                call.producer = origins.producer_of(called.args[0])
            if node:
                origins.tag(node, call.name)
            context = forward, call, called, channel_dim, node, not (forward.calls or recomputed)
            call.when_known(tag, values, functools.partial(self._measure, *context))
        forward.calls.append(call)
        if node is not False:
            self._await_gradient(forward, call, tensor, node)

    def _await_gradient(self, forward: Forward, call: Call, output: Tensor, node: Any) -> None:
        # A node's notes stand for it, since they do not keep the graph alive.
        notes, place, last = node.metadata if node else None, output.output_nr, forward.last_hooked
        if last is not None and last[0] is notes and last[1] == place:  # as when a container returns its last child's
            last[2].sharers += (call,)
            return
        forward.last_hooked = None if notes is None else (notes, place, call)
        (forward.hooks() or self._new_hooks(forward)).add(output, call, call.module)

    def _new_hooks(self, forward: Forward) -> GradientHooks[Call]:
        hooks = GradientHooks[Call](functools.partial(self._notices.stopwatches.sampling.run, self._arrived, forward))
        forward.hooks = weakref.ref(hooks)
        with self._lock:
            self._hooks.add(hooks)
        return hooks

    def _measure(
        self,
        forward: Forward,
        call: Call,
        called: ModuleCall,
        channel_dim: int,
        node: Any,
        is_first: bool,
        output: Tensor,
        selection: Selection | Whole,
    ) -> None:
        try:  # here, since it may be called while another module runs
            call.selection, real = selection, taken(selection, output)
            call.may_hold_padding |= selection is UNMATCHED
            if self.measurer is not None:
                self.measurer.of_output(call, called, output, real, channel_dim, node)
            if not self._reads_outputs:
                return
            known = forward.reductions.of(output)
            if known.rows is None or known.selection != selection:
                known.rows, known.selection = self.budget.reduce(real), selection
            rows = call.output = known.rows
            if self.traces_nonfinite:
                to_host([rows])
            if origins.shows_nonfinite(rows, None if real is output else output):
                call.made_nonfinite = origins.made_here(call.module, (called.args, called.kwargs), output)
                forward.bad_input |= is_first and origins.holds_nonfinite((called.args, called.kwargs))
            elif rows and type(rows[-1]) is DeviceRow and type(rows) is not Thinned:
                given = list(map(forward.reductions.total, origins.floats_in((called.args, called.kwargs))))
                total = forward.reductions.total(output, rows if real is output else None)
                call.sums = origins.CallSums(given, total, real is not output)
                forward.inputs += [given] * is_first
        except Exception as error:
            self.fail(call.name, error)

    def _arrived(self, forward: Forward, first: Call, gradient: Tensor | None) -> None:
        if self._closed or isolation.paused():
            return
        read: dict[int, Partial] = {}
        for call in (first, *first.sharers):
            try:
                backward = self._backward.current()
                forward.reached, backward.forwards[forward] = True, None
                call.passes += (backward.number,)
                if call.padding is not None and call.padding.held:
                    call.padding.settle()
                if gradient is not None and (self._reads_gradients or call.for_backward is not None):
                    self._keep_gradient(call, gradient, backward.number, read)
            except Exception as error:
                self.fail(call.name, error)

    def _keep_gradient(self, call: Call, gradient: Tensor, number: int, read: dict[int, Partial]) -> None:
        if "act_grad" in call.unreadable or torch_private.is_transformed(gradient):
            return
        if call.gradient is not None and not self._backward.may_count(call.gradient.number):
            call.gradient = None
        if call.unsummed:
            call.unsummed = tuple(held for held in call.unsummed if self._backward.may_count(held[0]))
        if type(gradient) is not Tensor:
            if shards.is_sharded(gradient) and not splits.follow_gradient(call, gradient):
                return
            gradient = shards.local(gradient)
        if call.gradient or call.unsummed or torch_private.backward_keeps_graph():
            # Two backwards through one graph add up, and statistics do not, so the values must wait.
            call.unsummed += ((number, gradient.detach().clone()),)
        else:
            call.gradient, call.for_backward = self._measured(call, gradient, number, read), None

    def _measured(self, call: Call, gradient: Tensor, number: int, read: dict[int, Partial]) -> MeasuredGradient:
        """Reduce and measure a gradient. `read` has other calls' rows of it, by the id of their selection."""
        selection = call.selection
        real = taken(selection, gradient)
        if (rows := read.get(id(selection))) is None:
            rows = read[id(selection)] = self.budget.reduce(real) if self._reads_gradients else []
        if self.measurer is None or call.for_backward is None:
            return MeasuredGradient(number, rows)
        scale = torch_private.loss_scale(self._options.scaler)
        return MeasuredGradient(number, rows, self.measurer.of_gradient(call, real, scale))

    def take_failures(self, owns: Callable[[str], bool]) -> dict[str, Reason]:
        """The faults in modules that belong to one optimizer's step, which are then forgotten."""
        own = {name: reason for name, reason in self.failed.items() if not name or owns(name)}
        self.failed = {name: reason for name, reason in self.failed.items() if name not in own}
        return own

    def read(self, calls: Collection[Call], passes: list[BackwardPass], into: OptimizerSample) -> None:
        """Put the statistics and the measurements' results of `calls` into a sample."""
        live = {backward.number for backward in passes}
        with torch_private.unobserved():
            for padding in {call.padding for call in calls if call.padding is not None}:
                padding.settle()
            gradients = {
                call: own if (own := call.gradient) and own.number in live else self._summed(call, live)
                for call in calls
            }
        read_calls(gradients, forwards_of(passes), self._layers, self._signals, into)
        for signal in ACTIVATIONS:
            if name := next((call.name for call in calls if signal in call.unreadable), None):
                subjects = self.subjects if signal == "act" else self._of_gradients
                into.withheld |= dict.fromkeys(subjects - into.withheld.keys(), unreadable(signal, name))
        unused = callable(self._options.mask) and any(call.padding and not call.padding.of_model for call in calls)
        if unused:
            self._notices.once("mask function", NOT_CALLED)
        report_padding(calls, self.subjects, unused, into)
        read = {"act": [call.output for call in calls], "act_grad": [own.partial for own in gradients.values()]}
        for signal in (signal for signal, own in read.items() if Thinned in map(type, own)):
            into.estimate(signal, ESTIMATED)

    def _summed(self, call: Call, live: set[int]) -> MeasuredGradient:
        gradients = [gradient for number, gradient in call.unsummed if number in live]
        if not gradients:
            return _NO_GRADIENT
        wide = torch.promote_types(gradients[0].dtype, torch.float32)
        return self._measured(call, sum(gradients[1:], gradients[0].to(wide)), -1, {})
