"""Every private part of the W&B SDK that trackdiag touches."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any


def is_open(run: Any) -> bool:
    return not getattr(run, "disabled", False) and not getattr(run, "_is_finished", False)


def hush_debug_log() -> None:
    """On a full disk, each line of W&B's debug log would print a traceback."""
    for handler in logging.getLogger("wandb").handlers:
        if isinstance(handler, logging.FileHandler):
            vars(handler)["handleError"] = lambda _record: None


def intercept(run: Any, after_log: Callable[[Any], None], before_finish: Callable[[], None]) -> Callable[[], None]:
    """Hear of each row that is logged to `run`, and of its end. Returns the call that undoes this."""
    # The private names are the ones that `wandb.log`, `run.log`, `finish` and `with run:` all pass through.
    log_name, finish_name = (f"_{name}" if hasattr(run, f"_{name}") else name for name in ("log", "finish"))
    log, finish = getattr(run, log_name), getattr(run, finish_name)

    def log_and_tell(data: Any, *args: Any, **kwargs: Any) -> Any:
        result = log(data, *args, **kwargs)
        after_log(data)
        return result

    def tell_and_finish(*args: Any, **kwargs: Any) -> Any:
        try:
            before_finish()
        finally:
            result = finish(*args, **kwargs)
        return result

    def undo() -> None:
        for name in (log_name, finish_name):
            vars(run).pop(name, None)

    setattr(run, log_name, log_and_tell)
    setattr(run, finish_name, tell_and_finish)
    return undo
