"""Connects the parts of capture at each optimizer step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trackdiag.core.notices import Notices, Reason
from trackdiag.observer import stack, torch_private
from trackdiag.sampling.clock import wrappers
from trackdiag.sampling.clock.counter import OPENING_STEPS, StepCounter
from trackdiag.sampling.clock.optimizers import StepArguments, StepHooks, TrackedOptimizer
from trackdiag.sampling.clock.scaling import LossScale
from trackdiag.sampling.clock.schedule import Schedule
from trackdiag.sampling.clock.skips import Skips
from trackdiag.sampling.clock.unseen_steps import UnseenSteps
from trackdiag.sampling.collector import SampleCollector
from trackdiag.sampling.groups import Groups
from trackdiag.sampling.hooks.pass_hooks import PassHooks
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.ownership import Ownership, ownership_of
from trackdiag.sampling.sample import Sample
from trackdiag.sampling.settings import Settings
from trackdiag.sampling.step_reader import StepReader
from trackdiag.sampling.weights import WeightRows

_PROFILED = Reason(
    "the optimizer is inside a wrapper, and the end of the wrapper's step cannot be seen under a profiler"
)
_FROM_THE_INNER_STEP = "it leaves out any change that the optimizer's wrapper made before it called the optimizer"


class Sampler:
    """Turns a model's optimizer steps into samples. It runs on the training thread.

    `StepHooks` reports each step, `StepCounter` numbers it, and `Schedule` says whether it is sampled. For one that is,
    `PassHooks` has watched the forward and backward passes, a `StepReader` reads the step itself, and `SampleCollector`
    hands the result to `on_sample`. `on_step` is called whenever the step number advances, and `on_optimizer`
    before an optimizer's first step. `on_real_step`, if it is set, is called before each step with its number.
    """

    def __init__(
        self,
        layers: Layers,
        optimizers: Sequence[Optimizer] | None,
        options: Settings,
        measurer: Measurer,
        notices: Notices,
        *,
        on_sample: Callable[[Sample], None],
        on_step: Callable[[int], None],
        on_optimizer: Callable[[Optimizer], None],
    ) -> None:
        self._layers, self._options, self._measurer, self._notices = layers, options, measurer, notices
        self._on_step, self._on_optimizer = on_step, on_optimizer
        self.on_real_step: Callable[[TrackedOptimizer, Optimizer, int], None] | None = None
        self._stopwatch = notices.stopwatches.sampling
        self._counter, self._groups = StepCounter(layers), Groups(layers)
        self._schedule = Schedule(layers, optimizers, options.every, options.total_steps, self._counter)
        self._collector = SampleCollector(self._is_whole, on_sample)
        self._weights = WeightRows(options.histograms)
        self.loss_scale, self.skips = LossScale(options.scaler), Skips()
        self._reader: StepReader | None = None  # of the running step, if that is sampled
        self._read_ahead: dict[TrackedOptimizer, StepReader] = {}  # of the next steps of optimizers inside wrappers
        self._unfinished: dict[TrackedOptimizer, Callable[[], None]] = {}  # steps whose wrapper has yet to return
        self._pass_hooks: PassHooks | None = None
        self._unseen_steps = UnseenSteps()
        self._traces_nonfinite = False
        self._install_hooks()
        self._steps = StepHooks(layers, optimizers, self, notices)

    @property
    def step(self) -> int:
        """The steps so far. The latest may yet turn out to have been skipped: see `skips`."""
        return self._counter.step

    @property
    def abandoned(self) -> bool:
        """Whether every optimizer that stepped the model is gone."""
        return bool(self._steps.optimizers) and not any(tracked.alive for tracked in self._steps.optimizers)

    def close(self) -> None:
        self.skips.settle()
        self._steps.close()
        self._remove_hooks()
        self._reader, self._read_ahead, self._unfinished = None, {}, {}

    def state_dict(self) -> dict[str, Any]:
        counts = self._counter.state_dict(self._steps.optimizers)
        measured = {"measurements": self._measurer.state_dict(), **self._groups.state_dict()}
        return counts | self._schedule.state_dict() | self.loss_scale.state_dict() | measured

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for part in (self._counter, self._schedule, self.loss_scale, self._groups):
            part.load_state_dict(state)
        if self.step:
            self._measurer.load_state_dict(state.get("measurements", {}))
        self._collector.resume(self.step)

    def sample_soon(self, at_once: bool) -> None:
        """Bring the next sample forward: to the coming step, or with `at_once=False` to the one after it."""
        self.skips.settle()
        for tracked in self._schedule.sample_soon(self._steps.optimizers, at_once):
            self._install_hooks().stepped(tracked.number, tracked.held)

    def manual_step(self, parameters: list[nn.Parameter], lr: float | None) -> contextlib.AbstractContextManager[None]:
        return self._steps.manual_step(parameters, lr)

    def trace_nonfinite(self) -> None:
        """From now on, let samples wait for the device at each module, to find the one that makes NaN or inf."""
        self._traces_nonfinite = True

    def send_waiting(self) -> None:
        """Hand on a sample that is still waiting for other optimizers."""
        self._collector.send()

    def send_early(self) -> None:
        """The same, unless the sample is of use only whole."""
        self._collector.send_early()

    def catch_up(self, counts: Sequence[int]) -> None:
        """Take on the optimizers' counts of other ranks, which went on while this one had no inputs."""
        self.skips.settle()
        for tracked in self._counter.catch_up(self._steps.optimizers, counts):
            self._schedule.counted(tracked)
            self._set_hooks_after(tracked)
        self._collector.resume(self.step)

    def found(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        self.skips.settle()
        resumed = self._counter.resume(tracked)
        if not resumed:
            self._join(tracked)
        self._schedule.met(tracked, resumed)
        if not tracked.by_hand:
            self._on_optimizer(optimizer)

    def before_step(self, tracked: TrackedOptimizer, optimizer: Optimizer, call: StepArguments) -> bool:
        self._reader = None
        if self._unfinished:
            self._wrapper_returned(tracked)
        self.skips.settle()
        if self.skips.is_skipped(optimizer, lambda: self._is_ordinary(tracked)):
            return False
        if tracked.retired:
            self._join(tracked)
        if self.on_real_step is not None:
            self.on_real_step(tracked, optimizer, max(self.step, tracked.count + 1))
        if tracked.count >= self.step or tracked.due:
            self.loss_scale.observe()
        if tracked.due and self._schedule.begins_sample(tracked, lambda: self._sees_passes(tracked, call)):
            self._stopwatch.run(self._begin_sample, tracked, optimizer, call)
        return True

    def after_step(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        reader, self._reader = self._reader, None
        advanced = self._counter.count(tracked)
        self._schedule.counted(tracked)
        self.skips.counted(undo=lambda: self._take_back(tracked))
        if reader is None and self._pass_hooks is None and not tracked.due and not self._collector.is_waiting:
            if advanced:  # as on most steps
                self._on_step(tracked.count)
            return
        wrapper = wrappers.wrapping_call(optimizer) if reader is not None or tracked.due else None
        if wrapper is not None:
            if stack.after_return(wrapper, functools.partial(self._wrapper_returned, tracked)):
                self._unfinished[tracked] = lambda: self._end_wrapped_step(tracked, optimizer, reader, advanced)
                return
            if reader is not None:
                reader.withhold_update(_PROFILED)
        self._stopwatch.run(self._end_step, tracked, optimizer, reader, advanced)

    def _is_ordinary(self, tracked: TrackedOptimizer) -> bool:
        """Whether the coming step only moves the count on, so that it can be taken back."""
        is_alone = self._steps.optimizers == [tracked] and tracked.count == self.step >= OPENING_STEPS
        is_busy = tracked.due or self._pass_hooks is not None or self._collector.is_waiting
        return is_alone and not is_busy and not self._schedule.is_planned(tracked.count + 2)

    def _take_back(self, tracked: TrackedOptimizer) -> None:
        self._counter.take_back(tracked)
        self.loss_scale.forget_latest()

    def _wrapper_returned(self, tracked: TrackedOptimizer) -> None:
        try:
            self._stopwatch.run(self._unfinished.pop(tracked, lambda: None))
        except Exception as error:
            self._notices.fault("measuring after an optimizer step", error)

    def _end_wrapped_step(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, reader: StepReader | None, advanced: bool
    ) -> None:
        """A wrapper may change the weights before the inner step too, so the next step begins where this one ends."""
        self._end_step(tracked, optimizer, reader, advanced)
        if tracked.due:
            self._read_ahead[tracked] = self._new_reader(tracked, self._ownership(tracked))

    def _end_step(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, reader: StepReader | None, advanced: bool
    ) -> None:
        if reader is not None:
            reader.after_step(optimizer)
        if torch_private.in_backward():
            torch_private.after_backward(lambda: self._stopwatch.run(self._finish_step, tracked, reader, advanced))
        else:
            self._finish_step(tracked, reader, advanced)

    def _join(self, tracked: TrackedOptimizer) -> None:
        self._schedule.joined(tracked, self._counter.join(tracked, self._steps.optimizers))

    def _sees_passes(self, tracked: TrackedOptimizer, call: StepArguments) -> bool:
        hooks = self._pass_hooks
        return call.closure is not None or (hooks is not None and hooks.saw_whole_pass(tracked.held))

    def _begin_sample(self, tracked: TrackedOptimizer, optimizer: Optimizer, call: StepArguments) -> None:
        if not (self._collector.is_waiting and torch_private.in_backward()):
            self._layers.refresh()
        tracked.refresh(optimizer)
        hooks = None
        if self._schedule.hooks_saw(tracked):  # they are off if this step was tried before, and its closure raised
            hooks = self._pass_hooks or (self._install_hooks() if call.closure else None)
        reader, ownership = self._read_ahead.pop(tracked, None), self._ownership(tracked)
        if reader is None or not reader.is_for(tracked.count + 1, ownership):
            reader = self._new_reader(tracked, ownership)
            if "update" in self._options.signals and wrappers.wrapping_call(optimizer) is not None:
                reader.sample.estimated["update"] = _FROM_THE_INNER_STEP
        self._reader = reader
        self.loss_scale.note(optimizer, reader.sample)
        reader.before_step(optimizer, max(self.step, reader.sample.step), self._groups.of(optimizer))
        leads = reader.sample.step > self.step
        call.when_gradients_are_ready(
            self._stopwatch.timed(lambda: reader.read_passes(hooks, with_saliency=leads)),
            on_retry=lambda: self._leave_passes(tracked),
        )

    def _leave_passes(self, tracked: TrackedOptimizer) -> None:
        """A sample is of a closure's first call. The others are watched only if another optimizer may use them."""
        try:
            if self._pass_hooks and self._steps.optimizers == [tracked] and self._schedule.covers_the_model([tracked]):
                self._remove_hooks()
        except Exception as error:
            self._notices.fault("removing the hooks of a sample", error)

    def _ownership(self, tracked: TrackedOptimizer) -> Ownership:
        return ownership_of(tracked, self._steps.optimizers, self._layers)

    def _new_reader(self, tracked: TrackedOptimizer, ownership: Ownership) -> StepReader:
        reader = StepReader(
            tracked, ownership, self._layers, self._options, self._measurer, self._notices, self._weights
        )
        reader.read_weights(leads=reader.sample.step > self.step)
        return reader

    def _finish_step(self, tracked: TrackedOptimizer, reader: StepReader | None, advanced: bool) -> None:
        if self._steps.closed:
            return
        try:
            try:
                self._collector.reached(tracked.count)
                if self._pass_hooks is not None and len(self._steps.optimizers) > 1:
                    self._pass_hooks.backward.note_used(tracked.held)
                if reader is not None:
                    self._collector.add(reader.finish(self._pass_hooks))
            finally:
                self._set_hooks_after(tracked)
        except Exception as error:
            self._notices.fault("finishing a sample", error)
        if advanced:
            self._on_step(tracked.count)

    def _set_hooks_after(self, tracked: TrackedOptimizer) -> None:
        self._measurer.step_ended()
        if self._schedule.needs_hooks_after(tracked, self._steps.optimizers) or self._shares_a_pass(tracked):
            self._install_hooks().stepped(tracked.number, tracked.held)
        else:
            self._remove_hooks()

    def _is_whole(self, arrived: set[int]) -> bool:
        optimizers = self._steps.optimizers
        waited_for = (tracked for tracked in optimizers if tracked.followed and tracked.active)
        return all(tracked.number in arrived for tracked in waited_for) and self._schedule.covers_the_model(optimizers)

    def _shares_a_pass(self, tracked: TrackedOptimizer) -> bool:
        """Whether another optimizer may yet use a gradient from the backward pass of the sample that is waiting."""
        if self._pass_hooks is None or not self._collector.is_waiting:
            return False
        others = (other for other in self._steps.optimizers if other.followed and other.active and other is not tracked)
        return any(self._pass_hooks.backward.passes_into(other.held) for other in others)

    def _look_for_unseen_steps(self) -> None:
        if not self._schedule.is_looking or self._pass_hooks is None:
            return
        backward = self._pass_hooks.backward
        unheld = {n: p for n, p in self._schedule.unheld(self._steps.optimizers).items() if p.requires_grad}
        reached = backward.discarded.union(*(earlier.reached for earlier in backward.passes))
        if reached or self._steps.optimizers:  # a target network moves too, but gets no gradient
            unheld = {name: p for name, p in unheld.items() if id(p) in reached}
        if (name := self._unseen_steps.found_in(unheld)) is not None:
            self._notices.once(
                "no step",
                f"{name} keeps changing, but no torch optimizer that holds it has taken a step, so its training is not "
                "measured. If you update the weights by hand, or the optimizer holds copies of them (master weights, "
                "DeepSpeed's ZeRO), put each update inside `with monitor.manual_step():`",
            )
            self._schedule.stop_looking()
            torch_private.after_backward(lambda: None if self._schedule.needs_hooks else self._remove_hooks())

    def _install_hooks(self) -> PassHooks:
        if self._pass_hooks is None:
            self._layers.refresh()
            self._pass_hooks = PassHooks(self._layers, self._options, self._measurer, self.loss_scale, self._notices)
            self._pass_hooks.backward.on_begin.append(self._look_for_unseen_steps)
        self._pass_hooks.hook_new_parameters()
        if self._traces_nonfinite:
            self._pass_hooks.trace_nonfinite()
        return self._pass_hooks

    def _remove_hooks(self) -> None:
        if self._pass_hooks is not None:
            self._pass_hooks.close()
            self._pass_hooks = None
