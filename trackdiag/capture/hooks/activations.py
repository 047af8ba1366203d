"""Activations and their gradients, from one global forward hook that is installed only while a sample is due.

The hook is global because one on a module is copied and pickled with it, and turns off torch's fused attention path.
An output is reduced at once, before anything can overwrite it. It counts only if a backward that trains the model
goes through its forward pass, which leaves out evaluation, rollouts and recomputation.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from trackdiag.capture.clock.graphs import is_captured
from trackdiag.capture.hooks import origins, splits
from trackdiag.capture.hooks.backward import Backward, BackwardPass
from trackdiag.capture.hooks.call_measurer import CallMeasurer
from trackdiag.capture.hooks.calls import Call, Forward, MeasuredGradient
from trackdiag.capture.hooks.model_calls import ModelCalls
from trackdiag.capture.hooks.output_gradients import node_of, on_gradient
from trackdiag.capture.hooks.padded_passes import NOT_CALLED, PaddedPasses, keywords_of_call, report_padding
from trackdiag.capture.hooks.padding import Scope
from trackdiag.capture.hooks.reading import ESTIMATED, Budget, Thinned
from trackdiag.capture.hooks.selections import Selection, Whole, taken
from trackdiag.capture.hooks.trained_calls import forwards_of, read_calls, unreadable
from trackdiag.capture.layers import Layers, unwrap
from trackdiag.capture.measurer import Measurer
from trackdiag.capture.sample import ACTIVATIONS, OptimizerSample
from trackdiag.core.notices import Notices, Reason
from trackdiag.reduce import Partial, to_host
from trackdiag.reduce.device_rows import DeviceRow
from trackdiag.torch_access import distributed_private, isolation, nested, shards, torch_private

if TYPE_CHECKING:
    from trackdiag.monitoring.options import WatchOptions


class _Running(NamedTuple):
    """A module that has yet to return."""

    module: nn.Module | None = None
    in_model: bool = False  # it is the model or a part of it, or one of those has called it
    scope: Scope | None = None
    # Where tensor parallelism changes its input and output: what it was passed, and a hook that runs after those.
    args: tuple[Any, ...] = ()
    last_hook: Any = None


class _Thread(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        self.running: list[_Running] = []
        self.forward: Forward | None = None
        self.period = (0, False)  # when that began: after how many backward passes, and whether during the last

    def depth_of(self, module: nn.Module) -> int:
        """Its place in `running`, or the length of that if it is not there."""
        running = self.running
        return next((i for i in reversed(range(len(running))) if running[i].module is module), len(running))

    def leave(self, depth: int) -> _Running:
        """End the call at `depth` and those inside it, and return that one."""
        left, self.running[depth:] = self.running[depth:], []
        for call in left:
            if call.last_hook is not None:
                call.last_hook.remove()
        return left[0] if left else _Running()


class Activations:
    """Keeps a `Call` for each module call, and says afterwards which of them an optimizer's step trained on."""

    def __init__(
        self,
        layers: Layers,
        backward: Backward,
        model_calls: ModelCalls | None,
        measurer: Measurer,
        options: WatchOptions,
        notices: Notices,
    ) -> None:
        self._layers, self._backward, self._model_calls = layers, backward, model_calls
        self._options, self._notices = options, notices
        self._signals = [signal for signal in ACTIVATIONS if signal in options.signals]
        self._measurer = CallMeasurer(layers, measurer) if measurer.subjects() else None
        self._subjects = {*self._signals, *measurer.subjects()}
        self._of_gradients = {"act_grad"}.intersection(self._signals) | measurer.subjects(["on_backward"])
        self._padded = PaddedPasses(layers, options.mask if self._subjects else False)
        self._traces_nonfinite = False
        self.budget = Budget(options.activation_budget_mb, options.histograms)
        self._thread = _Thread()
        self._backwards = 0
        self._hooked: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._lock = threading.Lock()  # for `_hooked`
        self._closed = False
        self.failed: dict[str, Reason] = {}  # by module
        self.on_first_call: Callable[[], None] | None = None  # of a submodule, which shows that it is not compiled
        self._undo = contextlib.ExitStack()
        backward.on_begin.append(self._count_backward)
        isolation.allow_global_hooks()
        self._handles = [
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, with_kwargs=True, always_call=True),
        ]
        if self._measurer is not None:
            self._measurer.listen(self._running, self._undo)

    def trace_nonfinite(self) -> None:
        """Look for the module that makes NaN on any device. That waits for the device at each module."""
        self._traces_nonfinite = True

    def close(self) -> None:
        with self._lock:
            self._closed, hooked = True, list(self._hooked)
        for handle in (*self._handles, *(handle for forward in hooked for handle in forward.handles)):
            handle.remove()
        torch_private.forget_hook_options(self._handles)
        self._undo.close()
        self.on_first_call = None

    def mark_pass(self, is_over: bool) -> None:
        """A pipeline stage begins or ends a forward pass, which is whole even if it is not a call of the model."""
        forward, self._thread.forward = self._thread.forward, None
        if is_over and forward is not None:
            forward.whole = True
            if forward.padding is not None:
                with torch_private.unobserved():
                    forward.padding.settle()

    def _forward(self) -> Forward:
        thread = self._thread
        if thread.forward is None or thread.forward.reached:
            thread.forward = Forward()
        return thread.forward

    def _count_backward(self) -> None:
        self._backwards += 1

    def _running(self) -> tuple[Forward, Scope | None] | None:
        if not torch.is_grad_enabled() or isolation.paused():
            return None
        return self._forward(), self._thread.running[-1].scope if self._thread.running else None

    def _is_model(self, module: nn.Module) -> bool:
        root = self._layers.root
        return module is root or (self._layers.name_of(module) is None and unwrap(module) is root)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or isolation.active() or is_captured(self._notices):
            return
        try:
            self._entered(module, args, keywords_of_call())
        except Exception as error:
            self._notices.fault("keeping the model's input", error)

    def _entered(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        thread, layers, recomputed = self._thread, self._layers, torch_private.in_backward()
        training, is_model = torch.is_grad_enabled() and not recomputed, self._is_model(module)
        if is_model and training:
            thread.leave(0)  # of what a KeyboardInterrupt left
            thread.forward = None
        caller, inside, outer, *_ = thread.running[-1] if thread.running else _Running()
        self._forget_outputs_after(caller)
        is_known = layers.name_of(module) is not None
        moved = training and (not thread.running or inside != is_known) and layers.refresh_if_moved(module)
        if moved and not inside:
            self._forward().ran.clear()
        # A backward ends the passes of all threads, but for those that are still inside a module.
        if not inside and thread.period != (period := (self._backwards, recomputed)):
            thread.forward, thread.period = None, period
        is_part = module is layers.root or layers.name_of(module) is not None
        thread.running.append(_Running(module, inside or is_model or is_part))
        # Gradients are also off in a frozen part of a training pass, and in the first run of a checkpointed one.
        if outer or (is_part and (torch.is_grad_enabled() or (self._forward().padding and not is_model))):
            try:
                scope = self._padded.enter(self._forward(), module, args, kwargs, outer)
                thread.running[-1] = _Running(module, True, scope)
            except Exception as error:
                self.failed[""] = self._notices.fault("finding the padding", error)
                if padding := outer.padding if outer else self._forward().padding:
                    padding.failed = True
        if is_part and distributed_private.changes_output_layout(module):
            # A global hook runs before the module's own, so it would get a partial sum that has yet to be reduced.
            hook = module.register_forward_hook(self._left, with_kwargs=True)
            thread.running[-1] = thread.running[-1]._replace(args=args, last_hook=hook)
        if is_model and training and self._model_calls is not None:
            self._model_calls.before(args)

    def _forget_outputs_after(self, module: nn.Module | None) -> None:
        """What has been read of an output serves again only if none of the user's code has run since."""
        forward = self._thread.forward
        if forward is not None and forward.known and (module is None or torch_private.runs_users_code(module)):
            forward.known.clear()

    def _after(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling() or isolation.paused():
            return
        running, depth = self._thread.running, self._thread.depth_of(module)
        if len(rest) == 2 and depth < len(running) and shards.dtensor_is_loaded():
            try:
                tensor: Any = nested.first_floating(rest[1])
                if tensor is not None and shards.is_sharded(tensor):
                    self._forward().meshes[id(tensor.device_mesh)] = tensor.device_mesh
            except Exception as error:
                self._fail(self._layers.name_of(module) or "", error)
            if running[depth].last_hook is not None:
                return
        self._left(module, args, *rest)

    def _left(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        left = self._thread.leave(self._thread.depth_of(module))
        scope, args = left.scope, args if left.last_hook is None else left.args
        # torch leaves the keywords out if the module raised, or if another thread is adding or removing this hook.
        if len(rest) < 2:
            return
        kwargs, output = rest
        name = self._layers.name_of(module)
        try:
            self._forget_outputs_after(module)
            if name is not None:
                self._forward().ran[id(module)] = module
                if (tell := self.on_first_call) is not None:
                    self.on_first_call = None
                    tell()
                if self._subjects and (torch.is_grad_enabled() or scope is not None):
                    self._returned(name, module, (args, kwargs), output, scope)
                self._forget_outputs_after(module)  # its own hooks run after this one
            elif torch.is_grad_enabled() and self._is_model(module) and not torch_private.in_backward():
                forward = self._forward()
                forward.whole = True
                with torch_private.unobserved():
                    if scope is not None:
                        scope.padding.settle()
                    if forward.bad_input:  # of the first module; the model's own forward may have made that
                        forward.bad_input = origins.holds_nonfinite((args, kwargs))
                    if forward.inputs:
                        forward.inputs.append(list(map(forward.known.total, origins.floats_in((args, kwargs)))))
                self._thread.forward = None
                if self._model_calls is not None:
                    self._model_calls.after(kwargs, output)
        except Exception as error:
            self._fail(name or "", error)

    def _fail(self, name: str, error: Exception) -> None:
        # The module's other calls go too: a part of the step must not pass for the whole.
        self.failed[name] = self._notices.fault("measuring an activation", error)

    def _returned(
        self, name: str, module: nn.Module, inputs: tuple[Any, Any], output: Any, scope: Scope | None
    ) -> None:
        tensor = nested.first_floating(output)
        if tensor is None or tensor.is_meta or torch_private.is_transformed(tensor) or torch.jit.is_tracing():
            return
        counts, recomputed = torch.is_grad_enabled(), torch_private.in_backward()
        call = Call(name, module) if counts and self._layers.selected(name) else None
        if recomputed and call is not None:
            self._backward.current()
        forward = self._forward()
        with torch_private.unobserved():
            values = shards.local(tensor)
            if self._measurer is not None and counts:
                self._measurer.follow(forward, call, module, inputs[0], scope)
            forward.note_layout(module)
            tag = scope.padding.leave(scope, module, values, forward.channel_dim) if scope else None
            if call is None:
                return
            call.tag, call.padding = tag, scope.padding if scope else forward.padding
            if forward.meshes or shards.is_sharded(tensor):
                splits.follow_output(call, tensor, forward.channel_dim)
            if recomputed:  # by activation checkpointing: the call counts only if its own gradient arrives
                forward = Forward(channel_dim=forward.channel_dim)
            if values is not tensor:  # writing to a DTensor in place leaves no mark on its local piece
                forward.known.clear()
            if not call.unreadable:
                self._measure(forward, call, inputs, output, tensor)
        forward.calls.append(call)
        if tensor.requires_grad:
            call.node = node_of(tensor)
            forward.handles += on_gradient(tensor, lambda gradient: self._arrived(forward, call, gradient))
            with self._lock:
                self._hooked.add(forward)

    def _measure(self, forward: Forward, call: Call, inputs: tuple[Any, Any], returned: Any, output: Tensor) -> None:
        channel_dim, grad_fn = forward.channel_dim, output.requires_grad and output.grad_fn
        is_first = not forward.calls and not torch_private.in_backward()

        def measure(output: Tensor, selection: Selection | Whole) -> None:
            try:  # here, since it may be called while another module runs
                call.selection = selection
                call.may_hold_padding |= selection is Whole.UNMATCHED
                real = taken(selection, output)
                if self._measurer is not None:
                    self._measurer.of_output(call, (*inputs, returned), output, real, channel_dim, grad_fn)
                if "act" in self._signals:
                    call.output = self._reduce(forward, output, selection, real)
                    if self._traces_nonfinite:
                        to_host([call.output])
                    if origins.shows_nonfinite(call.output, None if real is output else output):
                        call.made_nonfinite = origins.made_here(call.module, inputs, output)
                        forward.bad_input |= is_first and origins.holds_nonfinite(inputs)
                    elif _is_on_a_device(call.output) and not isinstance(call.output, Thinned):
                        given = list(map(forward.known.total, origins.floats_in(inputs)))
                        call.witness = origins.Witness(given, forward.known.total(output), real is not output)
                        forward.inputs += [given] * is_first
            except Exception as error:
                self._fail(call.name, error)

        if "act" in self._signals:  # to say where a NaN came from
            call.producer = origins.producer_of(inputs[0][0] if inputs[0] else None)
            origins.tag(output, call.name)
        call.when_known(call.tag, shards.local(output), measure)

    def _arrived(self, forward: Forward, call: Call, gradient: Tensor | None) -> None:
        if self._closed or isolation.paused():
            return
        try:
            backward = self._backward.current()
            forward.reached = True
            backward.forwards[forward] = None
            call.passes.append(backward.number)
            if call.padding is not None:
                with torch_private.unobserved():
                    call.padding.settle()
            wanted = "act_grad" in self._signals or call.for_backward is not None
            if (
                gradient is None
                or not wanted
                or "act_grad" in call.unreadable
                or torch_private.is_transformed(gradient)
            ):
                return
            call.gradients = [held for held in call.gradients if self._backward.may_count(held[0])]
            with torch_private.unobserved():
                if shards.is_sharded(gradient) and not splits.follow_gradient(call, gradient):
                    return
                gradient = shards.local(gradient)
                if call.gradients or torch_private.backward_keeps_graph():
                    # Two backwards through one graph add up, and statistics do not, so the values must wait.
                    call.gradients.append((backward.number, gradient.detach().clone()))
                else:
                    call.gradients.append((backward.number, self._measured(forward, call, gradient)))
                    call.for_backward = None
        except Exception as error:
            self._fail(call.name, error)

    def _measured(self, forward: Forward, call: Call, gradient: Tensor) -> MeasuredGradient:
        real = taken(call.selection, gradient)
        # Another node may be handed the same tensor, after a user's backward has written to it through `.data`.
        part = call.selection, call.node
        partial = self._reduce(forward, gradient, part, real) if "act_grad" in self._signals else []
        if self._measurer is None or call.for_backward is None:
            return MeasuredGradient(partial, [])
        scale = torch_private.loss_scale(self._options.scaler)
        return MeasuredGradient(partial, self._measurer.of_gradient(call, real, scale))

    def _reduce(self, forward: Forward, tensor: Tensor, part: object, real: Tensor) -> Partial:
        rows = forward.known.once("rows", tensor, part, lambda: self.budget.reduce(real))
        return type(rows)(rows)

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
        gradients = {call: self._whole_gradient(call, live) for call in calls}
        read_calls(gradients, forwards_of(passes), self._layers, self._signals, into)
        for signal in ACTIVATIONS:
            if name := next((call.name for call in calls if signal in call.unreadable), None):
                subjects = self._subjects if signal == "act" else self._of_gradients
                into.withheld |= dict.fromkeys(subjects - into.withheld.keys(), unreadable(signal, name))
        unused = callable(self._options.mask) and any(call.padding and not call.padding.of_model for call in calls)
        if unused:
            self._notices.once("mask function", NOT_CALLED)
        report_padding(calls, self._subjects, unused, into)
        read = {"act": (call.output for call in calls), "act_grad": (own.partial for own in gradients.values())}
        for signal in (signal for signal, own in read.items() if any(isinstance(rows, Thinned) for rows in own)):
            into.estimate(signal, ESTIMATED)

    def _whole_gradient(self, call: Call, live: set[int]) -> MeasuredGradient:
        gradients: list[Any] = [gradient for number, gradient in call.gradients if number in live]
        if not gradients or not isinstance(gradients[0], Tensor):
            return gradients[0] if gradients else MeasuredGradient([], [])
        with torch_private.unobserved():
            wide = torch.promote_types(gradients[0].dtype, torch.float32)
            return self._measured(Forward(), call, sum(gradients[1:], gradients[0].to(wide)))


def _is_on_a_device(rows: Partial) -> bool:
    return bool(rows) and isinstance(rows[-1], DeviceRow)
