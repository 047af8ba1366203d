"""Measures the eager rerun of a pass whose activations `torch.compile` hid."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trackdiag.observer import modules, nested, shards, torch_private
from trackdiag.reduce import Partial
from trackdiag.sampling.hooks import origins
from trackdiag.sampling.hooks.call_measurer import CallMeasurer, results_of
from trackdiag.sampling.hooks.calls import Call, Forward
from trackdiag.sampling.hooks.output_gradients import GradientHooks
from trackdiag.sampling.hooks.reading import ESTIMATED, Budget, Thinned
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.padding.padded_passes import PaddedPasses, report_padding
from trackdiag.sampling.padding.scopes import Scope
from trackdiag.sampling.padding.selections import UNMATCHED, Selection, Whole, taken
from trackdiag.sampling.sample import ACTIVATIONS, OptimizerSample
from trackdiag.sampling.settings import Settings


class ReplayRecorder:
    """Takes the signals and the measurements from reruns, in which every call is known to count."""

    def __init__(self, layers: Layers, measurer: Measurer, options: Settings) -> None:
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
            undo.callback(modules.listen(self._entered))
            self._measurer.listen(self._running, undo)
            yield
        if forward.padding is not None:
            with torch_private.unobserved():
                forward.padding.settle()

    def _forward(self) -> Forward:
        return self._forwards[-1]

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread and not torch_private.in_backward()

    def _running(self) -> tuple[Forward, Scope | None] | None:
        if not (self._is_ours() and torch.is_grad_enabled()):
            return None
        return self._forwards[-1], self._scopes[-1] if self._scopes else None

    def _entered(self, called: modules.ModuleCall) -> modules.After | None:
        if not self._is_ours():
            return None
        outer = self._scopes[-1] if self._scopes else None
        self._scopes.append(self._padded.enter(self._forward, called.module, called.args, called.kwargs, outer))
        return modules.with_forwards_view(called, self._returned)

    def _returned(self, called: modules.ModuleCall, inner: modules.ModuleCall | None = None) -> None:
        if inner is not None:
            called = dataclasses.replace(called, args=inner.args, kwargs=inner.kwargs)
        module, args, forward, scope = called.module, called.args, self._forwards[-1], self._scopes.pop()
        site = self._layers.sites.get(id(module))
        if site is None or (tensor := nested.first_floating(called.output)) is None:
            return
        self._layers.ran([module])
        counts = torch.is_grad_enabled()
        call = Call(site, module) if counts and site.is_selected else None
        with torch_private.unobserved():
            if counts:
                self._measurer.follow(forward, call, site, args, scope)
            forward.channel_dim = site.channel_dim or forward.channel_dim
            tag = scope.padding.leave(scope, module, tensor, forward.channel_dim) if scope else None
            if call is None:
                return
            call.tag, call.padding = tag, forward.padding
            self._measure(call, called, tensor, forward.channel_dim)
            forward.calls.append(call)
            if tensor.requires_grad:
                GradientHooks(self._arrived).add(tensor, call)

    def _measure(self, call: Call, called: modules.ModuleCall, output: Tensor, channel_dim: int) -> None:
        grad_fn = output.requires_grad and output.grad_fn
        if grad_fn:
            origins.tag(grad_fn, call.name)

        def measure(output: Tensor, selection: Selection | Whole) -> None:
            call.selection, real = selection, taken(selection, output)
            call.may_hold_padding |= selection is UNMATCHED
            self._measurer.of_output(call, called, output, real, channel_dim, grad_fn)
            self._add("act", call.name, real)

        call.when_known(call.tag, output, measure)

    def _arrived(self, call: Call, gradient: Tensor | None) -> None:
        if gradient is not None:
            real = taken(call.selection, gradient)
            self._add("act_grad", call.name, real)
            scale = torch_private.loss_scale(self._options.scaler)
            call.results += tuple(self._measurer.of_gradient(call, real, scale))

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
