"""What is given to `Monitor.log`: which step each value belongs to, and what a bad loss sets off."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from trackdiag.capture.checks.inspector import Inspector
from trackdiag.capture.logged import Logged, Unread
from trackdiag.capture.sampler import Sampler
from trackdiag.core.records import SKIPS_IN_A_ROW, loss_key
from trackdiag.diagnosis.recent_history import of_a_policy
from trackdiag.monitoring.loss_alarm import LossAlarm

_SKIPS_WORTH_NOTING = 10


class LoggedValues:
    """Passes values to `on_values`, with their step, as soon as they can be read without a wait.

    `watches_the_loss` says whether the loss alarm is on.
    """

    def __init__(
        self,
        sampler: Sampler,
        inspector: Inspector | None,
        on_values: Callable[[int, dict[str, float]], None],
        watches_the_loss: bool,
    ) -> None:
        self._sampler, self._inspector, self._on_values = sampler, inspector, on_values
        self._watches_the_loss, self._alarm = watches_the_loss, LossAlarm()
        self._unread = Unread(self._read)
        self._losses = deque[tuple[int, float]](maxlen=64)  # that have been read, and that the alarm has yet to hear
        self._logs_mid_step = False
        self._step, self._keys = 0, frozenset[str]()  # the latest step with values, and their keys

    def add(self, logged: Logged, may_sample: bool) -> None:
        """`may_sample` says whether a loss that jumps or is not finite may bring the next sample forward."""
        step, earlier = self._sampler.step, self._keys
        again = step == self._step and not earlier.isdisjoint(logged.keys)
        self._step, self._keys = step, logged.keys | earlier if step == self._step else logged.keys
        self._logs_mid_step |= again
        # The loss of a step that a scaler skipped must not replace that of the last real one.
        if (again or not step) and self.note_skips():
            logged.drop(earlier if step else logged.keys)
        if self._inspector is not None:
            self._inspector.logged(logged.keys)
        self._unread.add(step, logged)
        while self._losses:
            self._hear(*self._losses.popleft(), may_sample)

    def read_all(self) -> None:
        """Wait for the values that are still on a device."""
        self._unread.read_all()

    def note_skips(self) -> int:
        """Return how many steps in a row a scaler has skipped, and log that if they are many."""
        skips = self._sampler.loss_scale.skipped_in_a_row()
        if skips >= _SKIPS_WORTH_NOTING:
            self._on_values(self._sampler.step, {SKIPS_IN_A_ROW: float(skips)})
        return skips

    def state_dict(self) -> dict[str, Any]:
        return {"alarm": self._alarm.state_dict(), "logged": [self._step, sorted(self._keys), self._logs_mid_step]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, keys, self._logs_mid_step = state.get("logged", (0, (), False))
        self._keys = frozenset(keys)
        self._alarm.load_state_dict(state["alarm"])

    def _read(self, step: int, keys: frozenset[str], values: dict[str, float]) -> None:
        self._on_values(step, values)
        if self._watches_the_loss and (key := _loss_key(keys)) is not None:
            self._losses.append((step, values[key]))

    def _hear(self, step: int, loss: float, may_sample: bool) -> None:
        is_bad = self._alarm(loss)
        if self._inspector is not None:
            self._inspector.loss_logged(step, loss, is_bad)
        if is_bad and may_sample:
            if not math.isfinite(loss):
                self._sampler.trace_nonfinite()
            self._sampler.sample_soon(at_once=not self._logs_mid_step)


@functools.lru_cache(maxsize=64)
def _loss_key(keys: frozenset[str]) -> str | None:
    """None for a policy, whose loss jumps about."""
    return None if of_a_policy(keys) else loss_key(sorted(keys))
