"""Stops the jobs of a sweep that runs on this machine, with checkpoints, when its launcher is stopped or killed."""

from __future__ import annotations

import _thread
import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from trackdiag.core.notices import InputError
from trackdiag.training.launcher import signals

_POLL_SECONDS = 0.2


class Interrupted(InputError):
    """A worker's job was stopped. It must be an Exception: on any other kind, joblib kills the other workers."""


@contextlib.contextmanager
def leading(stop_file: Path) -> Iterator[signals.StopRequests]:
    """In the launcher. A file passes its signals on, since a signal would kill a worker that is still starting."""

    def tell_the_workers() -> None:
        with contextlib.suppress(OSError):
            stop_file.touch()

    with signals.stop_requests() as requests:
        requests.pass_on = tell_the_workers
        try:
            yield requests
        finally:
            stop_file.unlink(missing_ok=True)


@contextlib.contextmanager
def running_a_job(stop_file: Path, launcher: int) -> Iterator[None]:
    """Around one job, in a worker or in the process `launcher` itself."""
    worker = None if os.getpid() == launcher else _worker()
    with signals.stop_requests() as requests:
        try:
            if worker is not None:
                worker.begin(stop_file)
            if requests.received:
                raise signals.exit_for(requests.received[0])
            requests.at_once = True
            yield
        except (KeyboardInterrupt, SystemExit):
            if worker is None or not requests.received:
                raise
            raise Interrupted("a job of the sweep was stopped by a signal") from None
        finally:
            requests.at_once = False
            if worker is not None:
                worker.is_busy = False


class _Worker:
    """A process that runs job after job. It keeps its signal handlers between them, and watches the launcher."""

    def __init__(self) -> None:
        self.is_busy = False
        self._stop_file: Path | None = None
        self._handlers = contextlib.ExitStack()
        self._requests = self._handlers.enter_context(signals.stop_requests())
        threading.Thread(target=self._watch, name="trackdiag-sweep", daemon=True).start()

    def begin(self, stop_file: Path) -> None:
        if self._stop_file not in (None, stop_file):  # joblib keeps its workers for the next sweep
            self._requests.received.clear()
        self._stop_file, self.is_busy = stop_file, True
        if self._must_stop():
            self._requests.received.append(signal.SIGTERM)

    def _must_stop(self) -> bool:
        return _is_orphaned() or (self._stop_file is not None and self._stop_file.exists())

    def _watch(self) -> None:
        while self.is_busy or not _is_orphaned():
            if self.is_busy and not self._requests.received and self._must_stop():
                _thread.interrupt_main(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
        os._exit(128 + signal.SIGTERM)


_worker = functools.cache(_Worker)


def _is_orphaned() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid != os.getppid()
