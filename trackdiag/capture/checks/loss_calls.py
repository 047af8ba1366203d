"""Sees the calls of torch's loss functions for a while."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trackdiag.measurements.checks.base import is_plain
from trackdiag.measurements.checks.losses import FUNCTIONS, Loss, first_rows
from trackdiag.torch_access import isolation, sources, torch_private, wrapping

_NAMES = {name: list(inspect.signature(getattr(functional, name)).parameters) for name in FUNCTIONS}
_OPTIONS = ("reduction", "ignore_index", "weight", "pos_weight", "log_target")


def listen_to_losses(
    on_loss: Callable[[Loss, Tensor], None], guarded: Callable[..., Any], undo: contextlib.ExitStack
) -> None:
    """Until `undo`, call `on_loss(loss, result)` after each loss function that this thread calls."""
    thread = threading.get_ident()

    def called(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        if threading.get_ident() != thread or isolation.paused() or torch_private.in_backward():
            return None
        return guarded(functools.partial(returned, name, dict(zip(_NAMES[name], args, strict=False)) | kwargs))

    def returned(name: str, arguments: dict[str, Any], result: Any) -> None:
        given, target = (arguments[key] for key in _NAMES[name][:2])
        if torch.jit.is_tracing() or not all(isinstance(one, Tensor) and is_plain(one) for one in (given, target)):
            return
        options = {key: arguments[key] for key in _OPTIONS if key in arguments}
        if arguments.get("reduce") is False or arguments.get("size_average") is False:  # from before `reduction`
            options["reduction"] = "none" if arguments.get("reduce") is False else "sum"
        with torch_private.unobserved():
            values, labels = first_rows(given), target.detach()
        loss = Loss(
            name, tuple(given.shape), values, labels, given.grad_fn, target.grad_fn, None, options, sources.users_line()
        )
        on_loss(loss, result)

    for name in FUNCTIONS:
        undo.enter_context(wrapping.listening(functional, name, functools.partial(called, name)))
