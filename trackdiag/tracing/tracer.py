"""Connects the observer to the recorder on the traced steps and evaluations. It runs on the training thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from trackdiag.core.notices import Notices
from trackdiag.observer import compiled, isolation, loaders, modules, operations, patches, step_hooks, torch_private
from trackdiag.observer.modules import After, ModuleCall
from trackdiag.tracing import passes
from trackdiag.tracing.copies import Copies
from trackdiag.tracing.events import Backward, NetworkCall, Phase
from trackdiag.tracing.examples import lately_trained_on
from trackdiag.tracing.kept_batches import KeptBatches
from trackdiag.tracing.kept_operands import KeptOperands
from trackdiag.tracing.loaders import Loaders, Progress
from trackdiag.tracing.networks import TRAINING, Mode, Network, Networks
from trackdiag.tracing.phases import Phases, count_call, later_ops
from trackdiag.tracing.recorder import Recorder
from trackdiag.tracing.schedule import Schedule
from trackdiag.tracing.trace import Model, Trace

Event = Literal["backward", "step", "phase", "copy", "loader", "kept"]
_FUSED = "torch's fused attention runs in eval mode, where it cannot be traced"


class Tracer:
    """Adds each traced event to `trace`, and then calls `on_event`. Between those, only light listeners run.

    Operations are recorded from the first call of one of the model's modules until the optimizer's step.
    """

    def __init__(
        self,
        wrapped: nn.Module,
        model: Model,
        is_sampled: Callable[[int], bool],
        on_event: Callable[[Event], None],
        notices: Notices,
    ) -> None:
        self.trace, self.batches, self.notices = Trace(model), KeptBatches(), notices
        self.step, self.period, self.wants_every_call = 0, 0, True
        self.operands = KeptOperands(self._own_step, is_sampled, lambda: self._on_event("kept"), self.guarded)
        self._model, self._on_event = model, on_event
        self._schedule, self._phases = Schedule(is_sampled), Phases(model.root, self._phase_ended)
        self._recorder = Recorder(model, self._phases.loss_called)
        self._operations = operations.Operations(self.guarded(self._operation))
        self._networks = Networks(wrapped, self)
        self._loaders = Loaders(self._progress, self._loader_was_empty)
        self._copies = Copies(model.root, self._networks.all, self.guarded, lambda: self.period, self._is_ours)
        self.trace.loaders, self.trace.copies = self._loaders.all, self._copies.all
        self.trace.networks = self._networks.all
        self._standing = contextlib.ExitStack()
        self._standing.callback(self._copies.close)
        self._standing.callback(loaders.listen(self.guarded(self._loaders.drawn)))
        self._standing.callback(self.operands.close)
        self._hooks: contextlib.ExitStack | None = None
        self._trainer: threading.Thread | None = None  # the thread that steps the model
        self._recorded: threading.Thread | None = None  # the thread that ran the model in this pass
        self._passes: list[Backward] = []  # since the model's last step
        self.first_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._blind_spot = ""
        self._suspended = 0  # the running calls whose operations are not recorded
        self._is_in_backward = self._left_gradients = self._paused_by_a_step = self._is_in_a_step = False
        self._stepped_since_backward = False
        self._update()

    def resume(self, step: int) -> None:
        self.step = self.trace.step = step
        self._schedule.resume(step)

    def close(self) -> None:
        self._networks.close()
        self._schedule.is_open, self._schedule.passes_left = False, 0
        try:
            self._standing.close()
            self._loaders.settle()
            self._phases.end_all("close")
        finally:
            self._on_event, self._recorder.call = lambda _: None, None  # it may be closed in the middle of a pass
            self._update()
            self._operations.close()
            self.batches.clear()

    def end_phases(self) -> None:
        self._loaders.settle()
        self._phases.end_all("close")
        self._update()

    def stepped(self, step: int) -> None:
        """The watch's step number has advanced."""
        self.step = self.trace.step = step
        self.period += 1
        self._copies.stepped(step)
        if self._schedule.stepped(step):
            self.guarded(self._update)()

    def trace_next_step(self) -> None:
        self._schedule.trace_next(self.step)
        self._update()

    def evaluated(self, metric: str, with_the_loss: bool) -> None:
        """A validation metric was logged, so the calls since the last step were an evaluation."""
        in_training = all(network.mode == TRAINING for network in self._networks.all)
        self._phases.scored(metric, self.step)
        for network in self._networks.all:  # so that training which goes on in the same mode is noticed
            network.mode = TRAINING
        if in_training and self.step:
            self._phases.find_among(self.batches.calls, self.step, metric, with_the_loss)
        if self._copies.evaluated(metric):
            self._tell("copy", [])
        self.period += 1
        self._update()

    def scored(self, metric: str) -> None:
        """A score was logged whose key does not say of which data it is."""
        called = [network for network in self._networks.all if network.period == self.period]
        if not (self.step and called and all(network.mode == TRAINING for network in called)):
            return
        if self.trace.updates and all(len(update.passes) == 1 for update in self.trace.updates):  # no accumulation
            self._phases.find_among(self.batches.calls, self.step, metric, may_be_training=True)

    def _progress(self) -> Progress:
        training = other = 0
        for network in self._networks.all:
            training, other = training + network.training_calls, other + network.other_calls
        return Progress(self.step, training, other)

    def _own_step(self) -> int | None:
        return self.step + 1 if self._trainer in (None, threading.current_thread()) else None

    def _loader_was_empty(self) -> None:
        if self._is_ours():  # and not a thread that prefetches, while the loop's own checks may be running
            self._tell("loader", [])

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with a fault of its own made a warning.

        It guards any function that `function` returns too, as a listener does for the end of a call.
        """

        def guarded(*args: Any) -> Any:
            try:
                after = self.notices.stopwatches.checks.run(function, *args)
            except Exception as error:
                self.notices.fault("tracing the training loop for the checks", error)
                return None
            return None if after is None else self.guarded(after)

        return guarded

    def _is_ours(self) -> bool:
        """Whether the code that is running is the training loop's own."""
        this = threading.current_thread()
        is_elsewhere = any(one not in (None, this) and one.is_alive() for one in (self._trainer, self._recorded))
        return not (is_elsewhere or self._is_in_backward or isolation.paused() or torch_private.is_rerun())

    def _update(self) -> None:
        """Install or remove what the schedule and the open phases need."""
        wants_hooks = self._schedule.is_open or bool(self._phases.open)
        if wants_hooks and self._hooks is None:
            self._hooks = hooks = contextlib.ExitStack()
            hooks.callback(modules.listen(self.guarded(self._module_called)))
            hooks.callback(patches.wrap(torch.autograd, "backward", self._around_backward))
            hooks.callback(step_hooks.listen(self.guarded(self._step_begins), self.guarded(self._step_ended), True))
        self._recorder.trains = self._schedule.passes_left > 0
        records = self._recorder.trains or self._phases.wants_losses
        if not (records or self._recorder.call):
            self._recorded = None
            self._phases.keep_later_ops(self._recorder.tape.ops)
            self._recorder.clear()
        self._switch_operations()
        if not wants_hooks and self._hooks is not None:
            self._hooks.close()
            self._hooks, self._passes = None, []
        self.wants_every_call = records or self._phases.wants_every_call or self._operations.lingers

    def _switch_operations(self) -> None:
        is_full = self._recorder.is_spent if self._recorder.call is None else self._recorder.is_full
        is_on = self._recorded is not None and not (self._suspended or is_full)
        if not is_on or self._recorded is threading.current_thread():
            self._operations.turn(is_on)

    def _operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_in_backward or isolation.paused() or torch_private.is_rerun():
            return None
        return self._recorder.operation(func, args, kwargs)

    def network_called(self, network: Network, mode: Mode, call: ModuleCall) -> After | None:
        return self.guarded(self._network_called)(network, mode, call)

    def _network_called(self, network: Network, mode: Mode, call: ModuleCall) -> After | None:
        self._operations.settle()
        if not self._is_ours() or self._recorder.call is not None:
            return None
        if mode != network.mode:
            now, was_open = self._progress(), network in self._phases.open
            start = now._replace(other_calls=now.other_calls - 1)
            self._phases.changed(network, mode, self.step, start, self._loaders.place)
            if not (self.wants_every_call or was_open or network in self._phases.open):
                return None  # as at most steps of an agent, which acts and makes its targets with no gradient
        self._update()
        phase, trains = self._phases.following(network), mode[0] and self._schedule.passes_left > 0
        if self._recorder.is_spent or (phase is None and not trains):
            return self._suspend() if self._operations.is_on else None
        self._recorded = threading.current_thread()
        made = self._recorder.call = self._recorder.described(network.module, call)
        if phase is not None:
            count_call(phase, made)
        # A phase's later calls run as usual, and only the losses between them are recorded.
        resume = None if trains or (phase is not None and phase.count == 1) else self._suspend()
        self._switch_operations()
        return functools.partial(self._network_returned, made, resume)

    def _network_returned(self, made: NetworkCall, resume: After | None, call: ModuleCall) -> None:
        self._recorder.call = None
        if resume is not None:
            resume(call)
        self._switch_operations()
        self._recorder.network_returned(made, call.output)

    def _suspend(self) -> After:
        self._suspended += 1
        self._switch_operations()

        def resume(_: ModuleCall) -> None:
            self._suspended -= 1
            self._switch_operations()

        return resume

    def _module_called(self, call: ModuleCall) -> After | None:
        self._operations.settle()
        module, recorder, ends = call.module, self._recorder, list[After]()
        if self._suspended or not self._is_ours():
            return None
        if recorder.call is None and not recorder.modules:
            self._copies.notice(module, call)
        is_direct = recorder.call is None and not recorder.modules and self._model.name_of(module) is not None
        if is_direct and torch.is_grad_enabled() and self._schedule.passes_left > 0:
            self._recorded = threading.current_thread()
            network = self._networks.called_directly(module)
            ends += filter(None, [network.called(call)] if network else [])
        if self._recorded is None:
            return None
        self._switch_operations()
        if operations.would_change(module):
            ends.append(self._suspend())
            self._blind_spot = _FUSED if recorder.call and torch.is_grad_enabled() else self._blind_spot
        recorder.modules.append(module)

        def returned(call: ModuleCall) -> None:
            recorder.modules.pop()
            for end in reversed(ends):
                end(call)

        return returned

    def _around_backward(self, proceed: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        after, has_returned = self.guarded(self._backward_called)(args, kwargs), False
        try:
            result, has_returned = proceed(), True
        finally:
            if after is not None:
                after(has_returned)
        return result

    def _backward_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[bool], None] | None:
        if not (self._schedule.is_open and self._is_ours()):
            return None
        backward, handles = None, []
        with torch_private.unobserved():
            if self._schedule.passes_left > 0:
                blind_spot, self._blind_spot = self._blind_spot, ""
                blind_spot = blind_spot if compiled.can_listen() else "this release of torch cannot be traced"
                backward, graph = passes.read_backward(
                    self._model, self._recorder, self.step + 1, args, kwargs, blind_spot
                )
                if not (backward.reaches_the_model or self._recorded):  # another model's
                    return None
                self.operands.follow(graph)
            self._copies.pass_traced(backward.batch_size if backward else None)
            if not self.trace.updates and not self.step:
                self.trace.before_any_step.append(backward.before if backward else passes.weights_now(self._model))
            if backward is not None:  # last, so that no fault leaves hooks on the graph
                handles = graph.measure(1.0 if backward.scale is None else backward.scale, self.guarded)
        self._is_in_backward = True
        return functools.partial(self._backward_ended, backward, handles)

    def _backward_ended(self, backward: Backward | None, handles: list[Any], has_returned: bool) -> None:
        """One that raised is not checked, since the device may be out of memory."""
        for handle in handles:
            handle.remove()
        self._is_in_backward, parameters = False, self._model.parameters().values()
        self._left_gradients = any(parameter.grad is not None for parameter in parameters)
        self._stepped_since_backward = False
        try:
            if backward is not None and has_returned:
                self._passes.append(backward)
                if backward.reaches_the_model or backward.calls:
                    self.trace.backwards.append(backward)
                    self._tell("backward", backward.tape.ops)
        finally:
            if backward is not None:
                with torch_private.unobserved():
                    backward.retire(self._recorder.tape)
            if self._is_in_a_step:  # this was its closure, and the update comes next
                self._pause()
                self._schedule.closure_ended()
            has_stepped = bool(self.step or self.trace.updates)
            self._schedule.backward_ended(has_stepped, self._recorder.work, lambda: sum(map(torch.numel, parameters)))
            self._update()

    def _step_begins(self, *_: Any) -> None:
        self._is_in_a_step, self._schedule.closure_passes = True, 0
        self._pause()

    def _pause(self) -> None:
        """Record nothing until the model is next called."""
        if self._recorded is threading.current_thread() and not self._recorder.modules:
            self._recorded, self._paused_by_a_step = None, True
            self._switch_operations()

    def _step_ended(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """It runs before the sampler's hook, so `step` has yet to advance."""
        self._is_in_a_step = False
        self._pause()  # its closure may have run the model
        was_paused, self._paused_by_a_step = self._paused_by_a_step, False
        if isolation.paused():
            return
        has_closure, in_backward = any(map(callable, (*args[1:], *kwargs.values()))), torch_private.in_backward()
        with torch_private.unobserved():
            step = passes.read_step(
                self._model, optimizer, self.step + 1, self._passes, self._left_gradients, has_closure
            )
        if step.own:
            if not in_backward:  # which on a GPU runs on a thread of its own
                self._trainer, self._recorded = threading.current_thread(), None
            if self.first_optimizer() is None:
                self.first_optimizer = step.reference
            step.shares_a_backward, self._stepped_since_backward = self._stepped_since_backward, True
            self._passes = []
            self._phases.end_all("step", held=step.held)
        elif not in_backward:
            self._schedule.another_model_stepped()
        if was_paused and (not step.own or self._recorder.tape.ops):
            self._recorded = threading.current_thread()  # a generator's output may yet be scored
        if self._schedule.is_open and not in_backward and self._is_ours():
            self.trace.steps.append(step)
            self._tell("step", [])
        self._update()

    def _phase_ended(self, phase: Phase) -> None:
        phase.loader = self._loaders.behind(phase.start) if phase.start else None
        phase.later_ops = phase.later_ops or later_ops(phase, self._recorder.tape.ops)
        if phase.is_validation:
            with torch_private.unobserved():
                phase.trained_on = lately_trained_on(self.batches, self.step)
        self.trace.phases.append(phase)
        self._tell("phase", [*phase.calls[0].ops, *phase.losses])
        phase.retire()

    def _tell(self, event: Event, ops: list[Any]) -> None:
        self.trace.latest_ops, self.trace.known_axes = ops, None
        try:
            with torch_private.unobserved():
                self._on_event(event)
        finally:
            self.trace.latest_ops, self.trace.known_axes = [], None
