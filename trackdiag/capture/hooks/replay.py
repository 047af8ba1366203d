"""Measures the eager rerun of a pass whose activations `torch.compile` hid."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from trackdiag.capture.hooks.call_measurer import CallMeasurer, results_of
from trackdiag.capture.hooks.calls import Call, Forward
from trackdiag.capture.hooks.output_gradients import on_gradient
from trackdiag.capture.hooks.padded_passes import PaddedPasses, keywords_of_call, report_padding
from trackdiag.capture.hooks.padding import Scope
from trackdiag.capture.hooks.reading import ESTIMATED, Budget, Thinned
from trackdiag.capture.hooks.selections import Selection, Whole, taken
from trackdiag.capture.layers import Layers
from trackdiag.capture.measurer import Measurer
from trackdiag.capture.sample import ACTIVATIONS, OptimizerSample
from trackdiag.reduce import Partial
from trackdiag.torch_access import nested, shards, torch_private

if TYPE_CHECKING:
    from trackdiag.monitoring.options import WatchOptions


class ReplayRecorder:
    """Takes the signals and the measurements from reruns, in which every call is known to count."""

    def __init__(self, layers: Layers, measurer: Measurer, options: WatchOptions) -> None:
        self._layers, self._options, self._measurer = layers, options, CallMeasurer(layers, measurer)
        self._budget, self._thinned = Budget(options.activation_budget_mb, options.histograms), set[str]()
        self._pools: dict[str, dict[str, Partial]] = {signal: {} for signal in ACTIVATIONS if signal in options.signals}
        self._forwards: list[Forward] = []
        self._subjects = {*self._pools, *measurer.subjects()}
        self._padded = PaddedPasses(layers, options.mask)
        self._scopes: list[Scope | None] = []  # of the modules that have yet to return
        self._thread = threading.get_ident()
        self.needs_gradients = "act_grad" in self._pools or bool(measurer.having("on_backward"))

    @property
    def saw_a_call(self) -> bool:
        return any(forward.calls for forward in self._forwards)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the one forward pass that runs inside."""
        self._forwards.append(forward := Forward())
        with contextlib.ExitStack() as undo:
            undo.enter_context(register_module_forward_pre_hook(self._entered))
            handle = register_module_forward_hook(self._returned, with_kwargs=True, always_call=True)
            undo.callback(torch_private.forget_hook_options, [handle])
            undo.callback(handle.remove)
            self._measurer.listen(self._running, undo)
            yield
        if forward.padding is not None:
            with torch_private.unobserved():
                forward.padding.settle()

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread and not torch_private.in_backward()

    def _running(self) -> tuple[Forward, Scope | None] | None:
        if not (self._is_ours() and torch.is_grad_enabled()):
            return None
        return self._forwards[-1], self._scopes[-1] if self._scopes else None

    def _entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._is_ours():
            outer = self._scopes[-1] if self._scopes else None
            self._scopes.append(self._padded.enter(self._forwards[-1], module, args, keywords_of_call(), outer))

    def _returned(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        if not self._is_ours():
            return
        name, forward, scope = (
            self._layers.name_of(module),
            self._forwards[-1],
            self._scopes.pop() if self._scopes else None,
        )
        if name is None or len(rest) < 2 or (tensor := nested.first_floating(rest[1])) is None:
            return
        self._layers.ran([module])
        counts = torch.is_grad_enabled()
        call = Call(name, module) if counts and self._layers.selected(name) else None
        with torch_private.unobserved():
            if counts:
                self._measurer.follow(forward, call, module, args, scope)
            forward.note_layout(module)
            tag = scope.padding.leave(scope, module, tensor, forward.channel_dim) if scope else None
            if call is None:
                return
            call.tag, call.padding = tag, forward.padding
            self._measure(call, (args, rest[0], rest[1]), tensor, forward.channel_dim)
        forward.calls.append(call)
        if tensor.requires_grad:
            on_gradient(tensor, lambda gradient: self._arrived(call, gradient))

    def _measure(self, call: Call, made: tuple[Any, Any, Any], output: Tensor, channel_dim: int) -> None:
        grad_fn = output.requires_grad and output.grad_fn

        def measure(output: Tensor, selection: Selection | Whole) -> None:
            call.selection, real = selection, taken(selection, output)
            call.may_hold_padding |= selection is Whole.UNMATCHED
            self._measurer.of_output(call, made, output, real, channel_dim, grad_fn)
            self._add("act", call.name, real)

        call.when_known(call.tag, output, measure)

    def _arrived(self, call: Call, gradient: Tensor | None) -> None:
        if gradient is not None:
            with torch_private.unobserved():
                real = taken(call.selection, gradient)
                self._add("act_grad", call.name, real)
                scale = torch_private.loss_scale(self._options.scaler)
                call.results += self._measurer.of_gradient(call, real, scale)

    def _add(self, signal: str, name: str, tensor: Tensor) -> None:
        if signal in self._pools:
            partial = self._budget.reduce(shards.local(tensor))
            if isinstance(partial, Thinned):
                self._thinned.add(signal)
            self._pools[signal].setdefault(name, []).extend(partial)

    def read(self, owns: Callable[[str], bool], into: OptimizerSample) -> None:
        """Put what was seen of one optimizer's modules into its sample, in place of what the real pass showed."""
        for signal, pool in self._pools.items():
            into.partials[signal] = {name: partial for name, partial in pool.items() if owns(name)}
        calls = {call: () for forward in self._forwards for call in forward.calls if owns(call.name)}
        into.results = [r for r in into.results if r.place not in self._layers.modules]
        into.results += results_of(self._forwards, calls)
        report_padding(calls, self._subjects, False, into)
        for signal in self._thinned:
            into.estimate(signal, ESTIMATED)
