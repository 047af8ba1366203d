"""What a watch costs: the time that it has taken, its share of training, and the `every` that would make it cheap."""

from __future__ import annotations

import itertools
import math
import statistics
import threading
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

from trackdiag.core.stopwatch import Stopwatches, programs_time

TOO_MUCH, LITTLE = 0.05, 0.01  # shares of the training time
FEWEST_SECONDS = 30.0  # of training, before its cost is worth a message
_OPENING_SAMPLES, _JUDGED_SAMPLES = 4, 5  # the first ones load libraries, and are checked for mistakes
_SECONDS_BETWEEN_ENTRIES = 10.0  # in the record, which a killed run is left with


class _Mark(NamedTuple):
    """The clocks at the end of a sample."""

    step: int
    thread: int
    wall: float
    held_up: float  # that thread's time in waiting for a free core
    programs: float  # the processor's time in the program's own code, on that thread
    samples: float  # our time in the work that `every` sets the pace of
    checks: float
    ours: float


class Cost:
    """The training thread calls `stepped` and `sampled`, and the monitor's thread calls the rest."""

    def __init__(self, stopwatches: Stopwatches, every: int) -> None:
        self._stopwatches, self._every = stopwatches, every
        self._earlier: Mapping[str, float] = {}
        self._marks: deque[_Mark] = deque(maxlen=_JUDGED_SAMPLES + 1)
        self._samples = 0
        self._last_step = self._last_entry = -math.inf
        self._has_advised = False

    def stepped(self) -> None:
        self._last_step = perf_counter()

    def sampled(self, step: int) -> None:
        self.stepped()
        self._samples += 1
        if self._samples > _OPENING_SAMPLES:
            watches = self._stopwatches
            samples, ours = watches.sampling.seconds + watches.reporting.seconds, sum(one.seconds for one in watches)
            clocks = self._last_step, _time_without_a_core(), programs_time()
            self._marks.append(_Mark(step, threading.get_ident(), *clocks, samples, watches.checks.seconds, ours))

    def resume(self, meta: Mapping[str, Any]) -> None:
        """Count on from what a record's earlier processes took."""
        self._earlier = meta.get("cost", {})

    @property
    def _elapsed(self) -> float:
        """From the first hook to the latest step, so that neither setting up nor an idle notebook counts."""
        return max(0.0, self._last_step - min(self._stopwatches.sampling.began, self._stopwatches.checks.began))

    def meta(self) -> dict[str, Any]:
        """The record's entry. There is none before the first step."""
        if not self._elapsed:
            return {}
        self._last_entry = self._last_step
        own = {kind: one.seconds for kind, one in self._stopwatches._asdict().items()} | {"training": self._elapsed}
        totals = {kind: seconds + self._earlier.get(kind, 0.0) for kind, seconds in own.items()}
        ours = sum(totals[kind] for kind in Stopwatches._fields)
        return {"cost": totals | {"total": ours, "share": min(1.0, ours / totals["training"])}}

    @property
    def is_due(self) -> bool:
        """Whether the record's entry should be written again."""
        return self._last_step - self._last_entry >= _SECONDS_BETWEEN_ENTRIES

    def advice(self) -> str:
        """What to say if the samples cost too much. It is given once, and is otherwise empty."""
        marks = list(self._marks)
        if self._has_advised or len(marks) <= _JUDGED_SAMPLES or self._elapsed < FEWEST_SECONDS:
            return ""
        gaps = [(a, b) for a, b in itertools.pairwise(marks) if b.step > a.step]
        # Medians, so that a chart, an evaluation or a slow disk in one gap changes nothing.
        sample = statistics.median(b.samples - a.samples for a, b in gaps) if gaps else 0.0
        step = statistics.median(itertools.starmap(_plain_step, gaps)) if gaps else 0.0
        if step <= 0 or (share := sample / (self._every * step + sample)) <= TOO_MUCH:
            return ""
        if sum(one.seconds for one in self._stopwatches) <= TOO_MUCH * self._elapsed:  # the run does much else
            return ""
        self._has_advised = True
        every = _rounded_up(sample / step * (1 - LITTLE) / LITTLE)
        text = (
            f"samples take {share:.1%} of the training time ({_duration(sample)} each, with every={self._every} and "
            f"steps of {_duration(step)}). every={every} would bring that to about {LITTLE:.0%}"
        )
        checks = statistics.median((b.checks - a.checks) / (b.step - a.step) for a, b in gaps)
        if (more := checks / (step + checks)) > LITTLE:
            text += f". The checks for mistakes take another {more:.1%}, unless you pass checks=False"
        return text


def _plain_step(a: _Mark, b: _Mark) -> float:
    """The seconds of a step without the watch. Our threads may run beside training, so both figures are too low."""
    programs, held_up = (b.programs - a.programs, b.held_up - a.held_up) if a.thread == b.thread else (0.0, 0.0)
    # A busy machine holds up the samples as much as the steps, and the samples' time leaves that out.
    return max(b.wall - a.wall - held_up - (b.ours - a.ours), programs) / (b.step - a.step)


def _time_without_a_core() -> float:
    """The seconds for which this thread has been ready to run, and no core was free. Only Linux tells."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


def _rounded_up(number: float) -> int:
    """
    >>> [_rounded_up(number) for number in (7.2, 10, 263, 4100)]
    [8, 10, 300, 5000]
    """
    unit = 10 ** max(0, math.floor(math.log10(number)))
    return math.ceil(number / unit) * unit


def _duration(seconds: float) -> str:
    """
    >>> [_duration(seconds) for seconds in (0.00037, 0.0213, 0.126, 2.54)]
    ['0.37 ms', '21 ms', '130 ms', '2.5 s']
    """
    rounded = float(f"{seconds:.2g}")
    return f"{rounded * 1000:g} ms" if rounded < 1 else f"{rounded:g} s"
