"""Gives a call to W&B a time limit. The SDK itself would retry a failing server for minutes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def begin(call: Callable[[], T]) -> Future[T]:
    """An executor's thread would keep the process alive while the call hangs, and a daemon does not."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="trackdiag-wandb-call", daemon=True).start()
    return future


def result_of(future: Future[T], seconds: float) -> T:
    try:
        return future.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"W&B did not answer in {seconds:g} s") from None


def within(seconds: float, call: Callable[[], T]) -> T:
    return result_of(begin(call), seconds)
