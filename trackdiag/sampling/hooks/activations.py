"""Follows module calls and sorts them into forward passes, from a listener that is there only while a sample is due.

A call counts only if a backward that trains the model goes through its forward pass, which leaves out evaluation,
rollouts and recomputation.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.core.notices import Notices
from trackdiag.observer import distributed_private, isolation, modules, nested, shards, torch_private
from trackdiag.observer.wrapped_modules import unwrap
from trackdiag.sampling.clock.graphs import is_captured
from trackdiag.sampling.hooks import origins
from trackdiag.sampling.hooks.backward import Backward
from trackdiag.sampling.hooks.calls import Forward
from trackdiag.sampling.hooks.model_calls import ModelCalls
from trackdiag.sampling.hooks.output_reader import OutputReader
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.padding.padded_passes import PaddedPasses
from trackdiag.sampling.padding.scopes import Scope
from trackdiag.sampling.settings import Settings

# A module that has yet to return: whether its code is the user's, whether it is the model or a part of it or one of
# those has called it, and its masks.
_Running = tuple[bool, bool, Scope | None]
_PROGRAM: _Running = True, False, None


class _Thread(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        self.running: list[_Running] = []
        self.forward: Forward | None = None
        self.period = (0, False)  # when that began: after how many backward passes, and whether during the last


class Activations:
    """Shows each call of one of the model's modules to an `OutputReader`, with its pass and its masks."""

    def __init__(
        self,
        layers: Layers,
        backward: Backward,
        model_calls: ModelCalls | None,
        reader: OutputReader,
        options: Settings,
        notices: Notices,
    ) -> None:
        self._layers, self._model_calls, self._reader, self._notices = layers, model_calls, reader, notices
        self._timed = notices.stopwatches.sampling.run
        self._padded = PaddedPasses(layers, options.mask if reader.subjects else False)
        self._thread = _Thread()
        self._backwards = 0
        self._closed = False
        self._undo = contextlib.ExitStack()
        backward.on_begin.append(self._count_backward)
        self._undo.callback(modules.listen(self._before))
        if reader.measurer is not None:
            reader.measurer.listen(self._running, self._undo)

    def close(self) -> None:
        self._closed = True
        self._undo.close()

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
        return self._forward(), self._thread.running[-1][2] if self._thread.running else None

    def _is_model(self, module: nn.Module) -> bool:
        root = self._layers.root
        return module is root or (self._layers.name_of(module) is None and unwrap(module) is root)

    def _before(self, call: modules.ModuleCall) -> modules.After | None:
        if isolation.paused():
            if not isolation.active():
                is_captured(self._notices)
            return None
        module, thread = call.module, self._thread
        running = thread.running
        after = functools.partial(self._timed, self._after, len(running))
        try:
            by_user, inside, outer = running[-1] if running else _PROGRAM
            if by_user and thread.forward is not None:
                thread.forward.reductions.clear()
            if not (inside and id(module) in self._layers.sites):
                inside, outer = self._timed(self._enter, call, inside, outer)
            # To time the usual case would double its cost.
            elif outer is None or not outer.padding.lets_pass(outer, module, call.args, call.kwargs):
                outer = self._timed(self._scope_of, call, False, outer)
            running.append((torch_private.runs_users_code(module), inside, outer))
            if inside and torch.is_grad_enabled():
                return modules.with_forwards_view(call, after)
        except Exception as error:
            self._notices.fault("following a module's call", error)
        return after

    def _enter(self, call: modules.ModuleCall, inside: bool, outer: Scope | None) -> tuple[bool, Scope | None]:
        """A call that may begin a pass, or show that the model's structure has changed.

        Returns whether it is inside the model, and its scope.
        """
        module, thread, layers, recomputed = call.module, self._thread, self._layers, torch_private.in_backward()
        training, is_model = torch.is_grad_enabled() and not recomputed, self._is_model(module)
        if is_model and training:
            thread.forward = None
        is_known = id(module) in layers.sites
        moved = training and (not thread.running or inside != is_known) and layers.refresh_if_moved(module)
        if moved and not inside:
            self._forward().ran.clear()
        # A backward ends the passes of all threads, but for those that are still inside a module.
        if not inside and thread.period != (period := (self._backwards, recomputed)):
            thread.forward, thread.period = None, period
        if is_model and training and self._model_calls is not None:
            try:
                self._model_calls.before(call.args)
            except Exception as error:
                self._notices.fault("keeping the model's input", error)
        if outer or module is layers.root or id(module) in layers.sites:
            return True, self._scope_of(call, is_model, outer)
        return inside or is_model, None

    def _scope_of(self, call: modules.ModuleCall, is_model: bool, outer: Scope | None) -> Scope | None:
        # Gradients are also off in a frozen part of a training pass, and in the first run of a checkpointed one.
        if outer or torch.is_grad_enabled() or (self._forward().padding and not is_model):
            try:
                return self._padded.enter(self._forward, call.module, call.args, call.kwargs, outer)
            except Exception as error:
                if padding := outer.padding if outer else self._forward().padding:
                    padding.failed = True
                self._reader.failed[""] = self._notices.fault("finding the padding", error)
        return None

    def _after(self, depth: int, call: modules.ModuleCall, inner: modules.ModuleCall | None = None) -> None:
        thread = self._thread
        running, forward = thread.running, thread.forward
        is_users, _, scope = running[depth] if depth < len(running) else _PROGRAM
        del running[depth:]
        if not call.returned or self._closed:
            return
        module = call.module
        site = self._layers.sites.get(id(module))
        try:
            if is_users and forward is not None:
                forward.reductions.clear()
            if inner is not None:
                call = self._as_measured(call, inner)
            if type(call.output) is not Tensor:
                self._note_mesh(call.output)
            if site is not None:
                forward = self._forward()
                forward.ran[id(module)] = module
                counts = torch.is_grad_enabled()
                if self._reader.subjects and (counts or scope is not None):
                    with torch_private.unobserved():
                        self._reader.returned(forward, site, call, scope, counts)
            elif torch.is_grad_enabled() and self._is_model(module) and not torch_private.in_backward():
                self._model_returned(call, scope)
        except Exception as error:
            self._reader.fail("" if site is None else site.name, error)

    def _as_measured(self, call: modules.ModuleCall, inner: modules.ModuleCall) -> modules.ModuleCall:
        """For a module with hooks: the arguments that `forward` got, and the output that the caller gets."""
        self._note_mesh(inner.output)
        # Tensor parallelism hands `forward` DTensors, and the measurements read plain ones.
        args = call.args if distributed_private.changes_output_layout(call.module) else inner.args
        return modules.ModuleCall(call.module, args, inner.kwargs, call.output, returned=True)

    def _note_mesh(self, output: Any) -> None:
        tensor: Any = nested.first_floating(output) if shards.dtensor_is_loaded() else None
        if tensor is not None and shards.is_sharded(tensor):
            self._forward().meshes[id(tensor.device_mesh)] = tensor.device_mesh

    def _model_returned(self, call: modules.ModuleCall, scope: Scope | None) -> None:
        forward, inputs = self._forward(), (call.args, call.kwargs)
        forward.whole = True
        with torch_private.unobserved():
            if scope is not None:
                scope.padding.settle()
            if forward.bad_input:  # of the first module; the model's own forward may have made that
                forward.bad_input = origins.holds_nonfinite(inputs)
            if forward.inputs:
                forward.inputs.append(list(map(forward.reductions.total, origins.floats_in(inputs))))
        forward.reductions.clear()
        self._thread.forward = None
        if self._model_calls is not None:
            self._model_calls.after(call.kwargs, call.output)
