"""Turns Ctrl-C and SIGTERM into a request to stop at the end of the step, when a checkpoint can be saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trackdiag.core.notices import say


@dataclass
class StopRequests:
    """The signals that this process has received.

    Attributes:
        at_once: Whether a signal raises, because the code that is running would never look at `received`.
        pass_on: Called at each signal.
    """

    received: list[int] = field(default_factory=list)
    at_once: bool = False
    pass_on: Callable[[], None] = lambda: None

    def handle(self, number: int, _frame: Any) -> None:
        is_a_second_ctrl_c = number == signal.SIGINT and number in self.received
        self.received.append(number)
        self.pass_on()
        if is_a_second_ctrl_c or self.at_once:
            self.at_once = False
            raise exit_for(number)


_open: list[StopRequests] = []


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequests]:
    """Collects the signals. A job inside a sweep shares the sweep's, so it misses none that came before its loop."""
    if _open:
        yield _open[0]
        return
    requests = StopRequests()
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, requests.handle) or signal.SIG_DFL)
            _open.append(requests)
            undo.callback(_open.clear)
        yield requests


def wait_for_the_loop() -> None:
    """From here on a loop will look at the requests, so none need raise."""
    for requests in _open:
        requests.at_once = False


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def stop(number: int, message: str) -> NoReturn:
    say(message)
    raise exit_for(number)
