"""Tells W&B each key's x axis, and which keys to hide, in as few `define_metric` calls as are safe.

W&B's service encodes its whole list of definitions again for each new one (`ToRunConfigData`, in wandb's
core/internal/runmetric), so thousands take many seconds. One glob therefore covers a section's hidden keys. A key's own
definition goes before any glob, but of two globs that match, the service takes either (`matchGlobMetric`, in the same
package). So in a run that may have a glob such as Lightning's or Hugging Face's "*", each key is defined by name.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from trackdiag.core.notices import say
from trackdiag.core.records import TRANSITIONS
from trackdiag.sinks.axes import CLOCK
from trackdiag.sinks.keys import STEP, dashboard_key
from trackdiag.sinks.wandb.private import may_have_definitions

AXES = STEP, CLOCK, TRANSITIONS  # a key moves on to a later one once a row has it
_SLOW = 2000  # definitions, which take W&B's service several seconds


class Definitions:
    """The definitions of one run. The user's thread and the sending thread both call it."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._lock = threading.RLock()
        self._may_glob = not may_have_definitions(run)
        self._axis_of: dict[str, int] = {}  # for each key, the place in `AXES` of its x axis
        self._globs: dict[str, int] = {}
        self._under_a_glob: set[str] = set()
        self._theirs: set[str] = set()
        self._their_globs: dict[str, Callable[[str], object]] = {}  # each with a call that defines a key as it does
        self._is_ours = False
        self._without_an_axis: set[str] = set()
        self._hidden_by_name = 0

    def lacking(self, keys: Iterable[str], axis: int) -> list[str]:
        """Those that have no x axis yet, or an earlier one."""
        return [key for key in keys if self._axis_of.get(key, -1) < axis]

    def define(self, key: str, axis: int, hidden: bool) -> None:
        if axis <= self._axis_of.get(key, -1):
            return
        with self._lock:
            is_new, self._axis_of[key] = key not in self._axis_of, axis
            name = dashboard_key(key)
            if hidden and is_new and self._is_covered(f"{name.partition('/')[0]}/*", axis):
                self._under_a_glob.add(key)
            else:
                self._tell(name, step_metric=AXES[axis], step_sync=False, hidden=hidden or None)
                self._hidden_by_name += hidden
                if hidden and self._hidden_by_name == _SLOW:
                    say(
                        "this W&B run has metric definitions of its own, so each of trackdiag's many keys needs "
                        'one too, and W&B may take a minute to show them. watch(..., detail="summary") sends only 100'
                    )

    def _tell(self, name: str, **options: Any) -> None:
        with self._lock:
            self._is_ours = True
            try:
                self._run.define_metric(name, **options)
            finally:
                self._is_ours = False

    def _is_covered(self, glob: str, axis: int) -> bool:
        """Whether `glob`, which this defines if it can, hides its keys and gives them that axis."""
        if not self._may_glob or any(_overlap(glob, theirs) for theirs in self._their_globs):
            return False
        if glob not in self._globs:
            self._globs[glob] = axis
            self._tell(glob, step_metric=AXES[axis], step_sync=False, hidden=True)
            self._spare(key for key in self._theirs if key.startswith(glob[:-1]))
        return self._globs[glob] == axis

    def hide(self, key: str) -> None:
        """For a key that is drawn against nothing, such as an x axis itself or a chart's table."""
        if key not in self._without_an_axis:
            self._without_an_axis.add(key)
            self._tell(key, hidden=True)

    def note_user_keys(self, keys: Iterable[Any]) -> None:
        """Call it before those keys are logged."""
        if new := {key for key in keys if isinstance(key, str)} - self._theirs:
            with self._lock:
                self._theirs |= new
                self._spare(key for key in new if self._has_our_glob(key))

    def _spare(self, keys: Iterable[str]) -> None:
        """Its own definition keeps our glob from hiding a key of the user's, such as `grad_norm/total`."""
        for key in [key for key in keys if "*" not in key]:
            matching = (define for glob, define in self._their_globs.items() if key.startswith(glob[:-1]))
            next(matching, self._tell)(key)

    def note_definition(self, name: Any, define_alike: Callable[[str], object]) -> None:
        """After a glob that is not ours, the keys that it may match are defined by name when they are next logged."""
        with self._lock:
            if isinstance(name, str) and name.endswith("*") and not self._is_ours:
                self._their_globs[name] = define_alike
                self._spare(key for key in self._theirs if key.startswith(name[:-1]) and self._has_our_glob(key))
                for key in [key for key in self._under_a_glob if key.startswith(name[:-1])]:
                    self._under_a_glob.remove(key)
                    del self._axis_of[key]

    def _has_our_glob(self, key: str) -> bool:
        return "/" in key and f"{key.partition('/')[0]}/*" in self._globs


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other[:-1]) or other.startswith(one[:-1])
