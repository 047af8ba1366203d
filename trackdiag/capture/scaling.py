"""The loss scale of a GradScaler, and how many steps it has skipped."""

from __future__ import annotations

import math
import sys
from types import FrameType

import torch
from torch import Tensor
from torch.amp import GradScaler

from trackdiag.capture import private


class ScaleHistory:
    """A skipped step calls no hook, so skips are counted from how far the scale fell between real steps."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler
        self.skipped = 0
        self._expected = scaler.get_scale()
        self._states: list[Tensor] = []

    def observe(self) -> None:
        """Call at each real step. It does not wait for the device."""
        state = private.scaler_state(self.scaler)
        if state is not None:
            self._states.append(state)

    def read(self) -> float:
        """The scale at the latest real step, with `skipped` brought up to it."""
        states, self._states = self._states, []
        if not states:
            return self.scaler.get_scale()
        for scale, unchanged_for in torch.stack(states).tolist():
            if 0 < scale < self._expected:
                self.skipped += round(math.log(scale / self._expected, self.scaler.get_backoff_factor()))
            grows = unchanged_for + 1 >= self.scaler.get_growth_interval()
            self._expected = scale * self.scaler.get_growth_factor() if grows else scale
        return scale

    def restart(self, skipped: int) -> None:
        self.skipped, self._expected, self._states = skipped, self.scaler.get_scale(), []


def stepped_by_scaler() -> bool:
    """Whether an enabled GradScaler called the running `optimizer.step`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            caller = frame.f_locals.get("self")
            if isinstance(caller, GradScaler) and caller.is_enabled():
                return True
        frame = frame.f_back
    return False
