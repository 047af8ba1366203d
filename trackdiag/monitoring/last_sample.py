"""The extra sample at `total_steps`, and how a resume that extends the run takes it back."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from trackdiag.capture.clock.cadence import is_due
from trackdiag.core.records import Report


class LastSample:
    """Remembers what the watch knew before its last step, if the cadence does not sample that step.

    Attributes:
        step: That step, or None if there is none.
    """

    def __init__(self, total_steps: int | None, every: int) -> None:
        self._total_steps = total_steps
        self.step = None if total_steps is None or is_due(total_steps, every) else total_steps
        self._before: dict[str, Any] = {}

    def comes_after(self, step: int) -> bool:
        return step + 1 == self.step

    def is_now(self, step: int) -> bool:
        return step == self.step and bool(self._before)

    def remember(self, measurements: Mapping[str, Any]) -> None:
        self._before = {"measurements": copy.deepcopy(measurements), "kept": []}

    def keep(self, report: Report) -> None:
        """A probe with an `every` of its own would have given this report in a longer run too."""
        if self.is_now(report.step):
            self._before["kept"] += [*report.scalars, *report.attributions, *report.withheld]

    def forget(self) -> None:
        """The loss asked for a sample at that step, so a longer run would have it too."""
        self._before = {}

    def state_dict(self, step: int, findings_before: int) -> dict[str, Any]:
        if not self.is_now(step):
            return {}
        return {"before_last_sample": {"findings": findings_before, **copy.deepcopy(self._before)}}

    def resumed(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """`state`, as a longer run would have saved it. Then `kept` names all that it measured at that step."""
        before = state.get("before_last_sample", {})
        if state["step"] != self._total_steps:
            return {**state, **before}
        self._before = dict(before)
        return dict(state)
