"""Decides when the checks look at training, and connects their hooks. It runs on the training thread."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trackdiag.capture.checks.bad_steps import BadSteps
from trackdiag.capture.checks.interludes import Interludes
from trackdiag.capture.checks.look import Look
from trackdiag.capture.checks.loss_calls import listen_to_losses
from trackdiag.capture.checks.networks import TRAINING, After, Mode, Network, Networks, recorded
from trackdiag.capture.checks.outcomes import Outcomes
from trackdiag.capture.checks.ring import Ring
from trackdiag.capture.clock.cadence import is_due
from trackdiag.capture.layers import Layers
from trackdiag.core.notices import Notices
from trackdiag.core.observations import Observation
from trackdiag.core.records import evaluation_key, loss_key
from trackdiag.measurements.checks.base import UNSEEN, Interlude, Model, StepCall, is_plain
from trackdiag.measurements.checks.catalog import CHECKS
from trackdiag.measurements.checks.losses import Loss
from trackdiag.torch_access import call_hook, isolation, shards, sources, step_hooks, torch_private

_FIRST_STEPS, _FIRST_PASSES = 8, 20  # of the first look
_LATER_PASSES = 4
_MOST_BACKWARDS = 1100  # for which the first look waits for a step
_NEVER_RAN = {
    "on_backward": "no call of backward() reached the model",
    "after_backward": UNSEEN,
    "on_layer": UNSEEN,
    "on_step": "no optimizer stepped the model",
    "on_interlude": "no evaluation was seen",
}


class Inspector:
    """Looks at the first steps, and then at one sampled step each time that the run has doubled in length.

    Between looks, only the hook on the model's root runs. `send` gets what the checks see.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        every: int,
        send: Callable[[list[Observation]], None],
        batches_folder: Callable[[], Path | None],
        notices: Notices,
    ) -> None:
        self.step, self.wants_every_call, self.notices = 0, True, notices
        self._layers, self._every = layers, every
        self._concerns = 1  # the step that an observation made now is about
        watched = Model(layers.root, layers.name_of, lambda: layers.parameters)
        self._outcomes = Outcomes(watched, CHECKS, lambda: self._concerns, send, notices)
        self._ring = Ring()
        self._bad_steps = BadSteps(self._ring, batches_folder)
        self._interludes = Interludes(layers.root, self._listen_to_losses, self._interlude_ended)
        self._networks = Networks(model, self._ring, self)
        self._thread: int | None = None
        self._look: Look | None = None
        self._look_until, self._next_look = _FIRST_STEPS, 2 * _FIRST_STEPS
        self._first_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._stop_hearing_steps: Callable[[], None] | None = None
        self._begin_look(_FIRST_PASSES)

    def resume(self, step: int) -> None:
        self.step, self._concerns = step, step + 1
        self._look_until, self._next_look = step + _FIRST_STEPS, 2 * max(step, _FIRST_STEPS)

    def close(self, is_complete: bool) -> None:
        """What only a whole run can show is not judged of one that an error has ended."""
        self._networks.close()
        self._concerns = self.step
        try:
            self._interludes.end_all("close")
            self._end_look()
            if is_complete:
                self._outcomes.run("on_close", self.step)
        finally:
            self._outcomes.close(_NEVER_RAN)
            self._ring.clear()

    def stepped(self, step: int) -> None:
        """The watch's step number has advanced."""
        look = self._look
        if look is not None and step >= self._look_until and not (self._outcomes.is_tracing and look.passes_left > 0):
            self._outcomes.guarded(self._end_look)()
        self.step, self._concerns = step, step + 1
        if step + 1 >= self._next_look and self._look is None and is_due(step + 1, self._every):
            self._look_until, self._next_look = step + 1, 2 * (step + 1)
            self._outcomes.guarded(self._begin_look)(_LATER_PASSES)

    def logged(self, keys: frozenset[str]) -> None:
        """A logged validation metric shows that the calls since the last step were an evaluation."""
        if (metric := evaluation_key(keys)) is not None:
            self._outcomes.guarded(self._evaluated)(metric, loss_key(keys) is not None)

    def loss_logged(self, step: int, loss: float, is_bad: bool) -> None:
        if (optimizer := self._first_optimizer()) is not None:
            self._ring.rates.append(optimizer.param_groups[0].get("lr"))
        if is_bad:
            self._outcomes.guarded(self._went_wrong)(step, loss)

    def called(self, network: Network, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After:
        if isolation.paused() or self._thread not in (None, threading.get_ident()):
            return None
        return self._outcomes.guarded(self._called)(network, mode, args, kwargs)

    def _called(self, network: Network, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After:
        if torch_private.in_backward() or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        if mode != network.mode:
            self._interludes.changed(network, mode, self.step)
        if self._look is not None and self._look.backwards > _MOST_BACKWARDS:
            self._end_look()
        if self._interludes.open:
            self._interludes.called(network, lambda: recorded(network, args, kwargs))
        self._update()
        if self._look is None or not mode[0]:
            return None
        return self._look.network_called(lambda: recorded(network, args, kwargs), network.is_compiled)

    def _update(self) -> None:
        looks = self._look is not None and self._look.passes_left > 0
        self.wants_every_call = looks or (bool(self._interludes.open) and self._interludes.wants_every_call)
        hears_steps = self._look is not None or bool(self._interludes.open)
        if hears_steps and self._stop_hearing_steps is None:
            self._stop_hearing_steps = step_hooks.listen(lambda *_: None, self._optimizer_stepped, first=True)
        elif not hears_steps and self._stop_hearing_steps is not None:
            self._stop_hearing_steps()
            self._stop_hearing_steps = None

    def _begin_look(self, passes: int) -> None:
        self._look = Look(self._outcomes, passes, lambda: self.step, self._networks.called_directly)
        self._look.thread = self._thread
        if self.step:
            self._look.listen_to_losses()
        self._update()

    def _end_look(self) -> None:
        look, self._look = self._look, None
        if look is not None:
            look.close()
        self._outcomes.stop_tracing()
        self._update()

    def _listen_to_losses(self, on_loss: Callable[[Loss, Tensor], None], undo: contextlib.ExitStack) -> None:
        if not call_hook.compile_was_called():
            listen_to_losses(on_loss, self._outcomes.guarded, undo)

    def _interlude_ended(self, interlude: Interlude) -> None:
        concerned, self._concerns = self._concerns, max(1, self.step)
        self._outcomes.run("on_interlude", interlude)
        self._concerns = concerned

    def _optimizer_stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """It runs before the sampler's hook, so `step` has yet to advance."""
        self._outcomes.guarded(self._read_step)(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    def _read_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        held = {name: parameter for name, parameter in self._layers.parameters.items() if id(parameter) in ids}
        look = self._look
        if held:
            if not torch_private.in_backward():  # which on a GPU runs on a thread of its own
                self._thread = threading.get_ident()
            if self._first_optimizer() is None:
                self._first_optimizer = weakref.ref(optimizer)
            self._interludes.end_all("step", held=ids)
        if look is not None and not torch_private.in_backward() and self._thread in (None, threading.get_ident()):
            look.thread = self._thread
            with torch_private.unobserved():
                gradients = [shards.local(p.grad) for p in reversed(held.values()) if p.grad is not None]
                had_gradients = any(not is_plain(gradient) or bool(gradient.any()) for gradient in gradients)
            cleared = look.left_gradients and not gradients
            self._outcomes.run(
                "on_step",
                StepCall(self.step + 1, optimizer, held, had_gradients, cleared, has_closure, sources.users_line()),
            )
        self._update()

    def _evaluated(self, metric: str, with_the_loss: bool) -> None:
        in_training = all(network.mode == TRAINING for network in self._networks.all)
        self._interludes.end_all("metric", metric)
        for network in self._networks.all:  # so that training which goes on in the same mode is noticed
            network.mode = TRAINING
        self._update()
        if in_training and self.step:
            self._interludes.find_among(self._ring.calls, self.step, metric, with_the_loss)

    def _went_wrong(self, step: int, loss: float) -> None:
        is_a_new_phase = self._thread is not None and self._first_optimizer() is None
        with torch_private.unobserved():
            self._outcomes.pass_on(self._bad_steps.explain(step, loss, is_a_new_phase))
        if not math.isfinite(loss):  # the next graph shows which operations could have done it
            if self._look is None:
                self._look_until = self.step + 1
                self._begin_look(_LATER_PASSES)
            assert self._look is not None
            self._look.follows_nonfinite = True
            self._outcomes.trace()
