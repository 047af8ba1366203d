"""Decides which optimizer steps are sampled, and so when the forward and backward hooks must be installed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trackdiag.sampling.clock.cadence import is_due
from trackdiag.sampling.clock.counter import OPENING_STEPS, StepCounter
from trackdiag.sampling.clock.optimizers import TrackedOptimizer, held_by
from trackdiag.sampling.layers import Layers

_MOST_STEPS_WAITED = 200  # of other optimizers, for which one whose sample is due keeps the hooks installed


class Schedule:
    """A step is sampled if the cadence says so, if a sample was asked for early, or if it is the `last`.

    The hooks must be installed from the optimizer's step before. While some trainable parameters have no known
    optimizer, they also stay for the opening steps, in case one that steps less often appears.
    """

    def __init__(
        self, layers: Layers, given: Sequence[Optimizer] | None, every: int, last: int | None, counter: StepCounter
    ) -> None:
        self._layers, self._every, self._last, self._counter = layers, every, last, counter
        self._given = None if given is None else set().union(*map(held_by, given))
        self._waiting_since: dict[TrackedOptimizer, int] = {}  # the optimizers for which the hooks are installed
        self._asked_at: dict[TrackedOptimizer, int] = {}  # those to sample early, with their counts at the request
        self._look_for_optimizers_until: int | None = OPENING_STEPS
        self._resumed_with_a_request = False
        self._once_trainable = {id(p) for p in layers.parameters.values() if p.requires_grad}
        self._first_step = 1

    def state_dict(self) -> dict[str, Any]:
        return {"hurried": bool(self._asked_at)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumed_with_a_request = state["hurried"]
        self._look_for_optimizers_until = state["step"] + OPENING_STEPS
        self._first_step = state["step"] + 1

    def met(self, tracked: TrackedOptimizer, resumed: bool) -> None:
        self._set_due(tracked, is_asked_for=resumed and self._resumed_with_a_request)
        tracked.hooked |= self.is_looking

    def joined(self, tracked: TrackedOptimizer, replaced: Iterable[TrackedOptimizer]) -> None:
        """Hooks that were installed for the optimizers that it replaces serve this one."""
        for other in replaced:
            if other in self._waiting_since:
                self._waiting_since[tracked], tracked.hooked = self._waiting_since.pop(other), True
        self._set_due(tracked, is_asked_for=False)

    def _set_due(self, tracked: TrackedOptimizer, is_asked_for: bool) -> None:
        tracked.due = is_asked_for or self.is_planned(tracked.count + 1)

    def is_planned(self, step: int) -> bool:
        """Whether a step is sampled without being asked for."""
        return is_due(step, self._every) or step == self._last

    def sample_soon(self, optimizers: Iterable[TrackedOptimizer], at_once: bool) -> list[TrackedOptimizer]:
        """Ask for an early sample. Returns the optimizers for which the hooks must be installed now."""
        step = self._counter.step
        asked = [t for t in optimizers if not t.due and t.followed and t.active and step - t.count < OPENING_STEPS]
        for tracked in asked:
            self._asked_at[tracked] = tracked.count
            if at_once:
                tracked.due = tracked.hooked = True
                self._waiting_since[tracked] = step
        return asked if at_once else []

    def begins_sample(self, tracked: TrackedOptimizer, sees_its_passes: Callable[[], bool]) -> bool:
        """Whether a step that is due is sampled. A request that came after its forward pass waits for the next."""
        if self._asked_at.get(tracked) == tracked.count and not sees_its_passes():
            return False
        self._asked_at.pop(tracked, None)
        return True

    def hooks_saw(self, tracked: TrackedOptimizer) -> bool:
        """Whether the hooks have been installed since this optimizer's last step."""
        return tracked.hooked and (tracked in self._waiting_since or self.is_looking)

    def counted(self, tracked: TrackedOptimizer) -> None:
        self._set_due(tracked, is_asked_for=tracked in self._asked_at)

    def needs_hooks_after(self, tracked: TrackedOptimizer, optimizers: Sequence[TrackedOptimizer]) -> bool:
        step = self._counter.step
        self._waiting_since = {
            other: since
            for other, since in self._waiting_since.items()
            if other is not tracked and other.active and step - since < _MOST_STEPS_WAITED
        }
        tracked.hooked = tracked.due
        if tracked.due:
            self._waiting_since[tracked] = step
        until = self._look_for_optimizers_until
        if until is not None and (step >= until or self.covers_the_model(optimizers)):
            self.stop_looking()
        return self.needs_hooks

    @property
    def needs_hooks(self) -> bool:
        return bool(self._waiting_since) or self.is_looking

    @property
    def is_looking(self) -> bool:
        """Whether the hooks are installed for optimizers that have not been met yet."""
        return self._look_for_optimizers_until is not None

    def stop_looking(self) -> None:
        self._look_for_optimizers_until = None

    def covers_the_model(self, optimizers: Iterable[TrackedOptimizer]) -> bool:
        """Whether `optimizers` hold every parameter that a followed optimizer might step."""
        return not self.unheld(optimizers)

    def unheld(self, optimizers: Iterable[TrackedOptimizer]) -> dict[str, Tensor]:
        """The parameters that a followed optimizer might step, and that none of `optimizers` holds."""
        held = set().union(*(tracked.held for tracked in optimizers))
        parameters = self._layers.parameters
        # A GAN's loop may freeze each network while the other one steps, so being frozen means little at first.
        if self.is_looking:
            self._once_trainable.update(id(p) for p in parameters.values() if p.requires_grad)

        def might_be_stepped(parameter: Tensor) -> bool:
            if not self.is_looking:
                return parameter.requires_grad and parameter.grad is not None
            return self._counter.step <= self._first_step or id(parameter) in self._once_trainable

        unheld = ((name, p) for name, p in parameters.items() if id(p) not in held)
        return {n: p for n, p in unheld if (self._given is None or id(p) in self._given) and might_be_stepped(p)}
