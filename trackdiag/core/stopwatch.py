"""Counts the processor's time that a watch takes, on whichever thread its code runs."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


_TRUSTED = 1e-3  # seconds. A thread that loses its core or the GIL seldom has it back sooner


class _Clock:
    """One thread's processor time. To read that is a system call, so between readings it follows the wall clock."""

    __slots__ = ("behind", "counted", "read_at")

    def __init__(self) -> None:
        self.counted = 0.0  # seconds, by all stopwatches together
        self.read_at, self.behind = -math.inf, 0.0

    def uncounted(self) -> float:
        now = perf_counter()
        if not 0 <= now - self.read_at < _TRUSTED:
            self.read_at, self.behind = now, now - thread_time()
        return now - self.behind - self.counted


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clock = _Clock()


_thread = _Thread()


class Stopwatch:
    """Adds up the time of the calls that it makes, less that of any stopwatch's calls inside them.

    It reads the thread's own clock, which stands still while the thread waits for the GIL, a disk or a server.

    Attributes:
        seconds: The time so far.
        began: The `perf_counter` at its first call, or inf.
    """

    def __init__(self) -> None:
        self.seconds, self.began = 0.0, math.inf

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if self.began == math.inf:
            self.began = perf_counter()
        clock = _thread.clock
        start = clock.uncounted()
        try:
            return function(*args)
        finally:
            own = max(0.0, clock.uncounted() - start)
            clock.counted += own
            self.seconds += own

    def timed(self, function: Callable[..., T]) -> Callable[..., T]:
        return functools.partial(self.run, function)


class Stopwatches(NamedTuple):
    """One for each kind of work that a watch does.

    Attributes:
        sampling: Taking samples, in the training loop.
        checks: Tracing the loop and checking it for mistakes.
        reporting: Making reports of samples, running the rules on them, and handing them to the sinks.
        other: Logged values, charts, and probes that keep a pace of their own.
    """

    sampling: Stopwatch
    checks: Stopwatch
    reporting: Stopwatch
    other: Stopwatch

    @classmethod
    def new(cls) -> Stopwatches:
        return cls(*(Stopwatch() for _ in cls._fields))


def uncounted(function: Callable[[], T]) -> T:
    """Call a function that waits for a device. A thread spins meanwhile, but for work that training has queued."""
    return Stopwatch().run(function)


def programs_time() -> float:
    """The processor's seconds on this thread that no stopwatch has counted."""
    return _thread.clock.uncounted()
