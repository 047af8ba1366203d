"""Writes trackdiag's values into the rows of a W&B run without moving the user's steps.

A W&B run has one open row, and committing it advances the run's step. In the user's run, trackdiag adds one waiting
sample to each row that the user logs, and commits the rest after their last row, when the run finishes. If the user
passes `step=`, it commits nothing at all: see `user_steps`. In a run whose steps trackdiag owns, each sample is
committed as a row of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trackdiag.core.records import TRANSITIONS
from trackdiag.sinks.axes import CLOCK
from trackdiag.sinks.keys import STEP, dashboard_key
from trackdiag.sinks.wandb.cursor import Cursor, Part
from trackdiag.sinks.wandb.definitions import AXES, Definitions

CHART_TABLES = "Custom Chart Tables"  # where `split_table=True` puts them


class RowWriter:
    """Knows who owns a run's steps, which keys the user logs, and whether the open row already holds a sample."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._owns_steps = False
        self._user_keys: set[str] = set()
        self.definitions = Definitions(run)
        self._joined_step: int | None = None  # W&B's step for the row that the last sample joined
        self._open_row_is_unchecked = False  # until the user's first call shows whether they pass `step=`
        self._user_commits = 0
        self._left_open: int | None = None  # W&B's step for the user's last row, unless they committed it
        self.shared = run.settings.mode == "shared"  # W&B then ignores `step=`, and raises on `run.step`

    @property
    def user_keys(self) -> set[str]:
        return self._user_keys

    @property
    def owns_steps(self) -> bool:
        return self._owns_steps

    @property
    def user_has_logged(self) -> bool:
        return bool(self._user_keys)

    def own_steps(self) -> None:
        self._owns_steps = True

    def open_row(self) -> int:
        """W&B's step for the open row. In a shared run it is a count that changes whenever the row does."""
        return self._user_commits if self.shared else self._run.step

    def last_user_row(self) -> int | None:
        """W&B's step for the user's last row, if they gave it and the row is still open."""
        return self._left_open if self._left_open == self.open_row() else None

    def note_user_call(self, keys: Iterable[str]) -> None:
        """Record that the user is about to log these keys."""
        self._open_row_is_unchecked |= not self._user_keys
        self._user_keys.update(keys or ("",))

    def note_user_row(self, step: int | None, commit: bool | None) -> None:
        """Record that the user has called `log`, which may have opened a new row."""
        self._user_commits += step is None if commit is None else commit
        if step is not None:
            self._left_open = max(step, self._left_open or 0)
        self._open_row_is_unchecked = True

    def note_row_checked(self) -> None:
        """Record that the open row is about to be tried, so that it is not tried again until the user logs."""
        self._open_row_is_unchecked = False

    def can_send(self, cursor: Cursor) -> bool:
        """Whether a row of `cursor` may be sent before the run finishes."""
        if self._owns_steps:
            return cursor.has_rows
        return self._open_row_is_unchecked and cursor.has_rows

    def without_user_keys(self, values: Mapping[str, float]) -> dict[str, float]:
        return {key: value for key, value in values.items() if self._owns_steps or key not in self._user_keys}

    def holds_a_sample(self, row: int) -> bool:
        """Whether `join_open_row` has put a sample into the row of this W&B step."""
        return row == self._joined_step

    def join_open_row(self, send: Callable[[], None]) -> None:
        """Call `send`, unless the open row already holds a sample."""
        if not self.holds_a_sample(self.open_row()):
            send()
            self._joined_step = self.open_row()  # read afterwards, in case the user committed in between

    def prepare(
        self, step: int, row: dict[str, Any], logged: set[str], parts: Sequence[Part], commit: bool
    ) -> Callable[..., None]:
        """Make room for `row` and define its keys' x axes. Returns the call that logs it, which may be repeated.

        `logged` holds those of its keys that came from `Monitor.log`, and `parts` built the others.
        """
        if commit:
            if self._joined_step is not None and self.holds_a_sample(self.open_row()):
                self._run.log({}, commit=True)  # the open row already holds a sample
            self._joined_step = None
        axes = {key: value for part in parts for key, value in part.axes.items()}
        self._define(row, logged, parts, axes, commit)
        safe = {dashboard_key(key): value for key, value in row.items()}
        ours = axes if commit else self.without_user_keys(axes)
        return functools.partial(self._run.log, {**ours, **safe, STEP: step}, commit=commit)

    def _define(
        self, row: Mapping[str, Any], logged: set[str], parts: Sequence[Part], axes: Iterable[str], commit: bool
    ) -> None:
        of_logged = AXES.index(TRANSITIONS) if TRANSITIONS in logged else 0
        of_samples = max([of_logged, *map(AXES.index, axes)])
        for axis in (STEP, *(axis for axis in axes if axis == CLOCK)):
            self.definitions.hide(axis)
        if not commit:  # the user may yet log these keys, on rows that have no step of ours to draw them against
            self.definitions.note_user_keys(map(dashboard_key, logged))
        hidden = [part.hidden for part in parts if part.hidden]
        for key in self.definitions.lacking(row, of_samples):
            value = row[key]
            if key in logged:
                if commit:
                    self.definitions.define(key, 0 if key == TRANSITIONS else of_logged, hidden=False)
            elif isinstance(value, int | float) or "_hist/" in key:
                self.definitions.define(key, of_samples, any(key in own for own in hidden))
            elif hasattr(value, "table"):  # a custom chart, whose table W&B would show as well
                self.definitions.hide(f"{CHART_TABLES}/{key}_table")
