"""Wraps one of torch's functions or methods for a while, so that any number of listeners can see its calls.

While compiled code runs, torch has its own function back.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling

from trackdiag.observer import compiled

# It is told of a call before it runs. It may return a function, which gets the result, or None if the call raised.
Listener = Callable[[tuple[Any, ...], dict[str, Any]], Callable[[Any], None] | None]
# It is given a function that makes the call, and the call's arguments. It must call that, and return its result.
Wrapper = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

_graph_task_id = getattr(torch._C, "_current_graph_task_id", lambda: -1)
_patches: dict[tuple[Any, str], _Patch] = {}


def listen(owner: Any, name: str, listener: Listener) -> Callable[[], None]:
    """Tell `listener` of each call of `owner.name` outside compiled code. Returns the function that stops it.

    `owner` is a Python module, or a class, in which case the first argument is the instance.
    """

    def tell(proceed: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        after, result = listener(args, kwargs), None
        try:
            result = proceed()
        finally:
            if after is not None:
                after(result)
        return result

    return wrap(owner, name, tell)


def wrap(owner: Any, name: str, wrapper: Wrapper, stays: bool = False) -> Callable[[], None]:
    """As `listen`, for code that must tell a call that raised from one that returned. The earliest is outermost.

    A patch that `stays` for a whole run is left on around compiled code, since it is no change to dynamo.
    """
    entry = wrapper, threading.current_thread()
    with compiled.lock:
        if (patch := _patches.get((owner, name))) is None:
            compiled.can_listen()  # loads dynamo, which takes note of some of torch's functions as it is imported
            patch = _patches[owner, name] = _Patch(owner, name, stays)
        patch.wrappers += (entry,)
        patch.update()

    def stop() -> None:
        with compiled.lock:
            patch.wrappers = tuple(other for other in patch.wrappers if other is not entry)
            if not patch.wrappers and _patches.get((owner, name)) is patch:
                del _patches[owner, name]
                patch.close()

    return stop


class _Patch:
    """One patched function, and the wrappers around it, each with the thread that asked for it."""

    def __init__(self, owner: Any, name: str, stays: bool) -> None:
        self.wrappers: tuple[tuple[Wrapper, threading.Thread], ...] = ()
        self._hidden_for: set[int] = set()  # the threads that are inside compiled code
        found, is_method = getattr(owner, name), isinstance(owner, type)
        keeps_identity = not is_method and type(found) is FunctionType and not found.__closure__
        original = _copy_of(found) if keeps_identity else found
        running: set[int] = set()  # a TorchFunctionMode or a tensor subclass calls the function again from inside it

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or get_eval_frame_callback() is not None or not self.wrappers:
                return original(*args, **kwargs)
            if (not stays and compiled.is_inside()) or (running and threading.get_ident() in running):
                return original(*args, **kwargs)
            proceed = functools.partial(original if is_method else once, *args, **kwargs)
            for wrapper, _ in reversed(self.wrappers):
                proceed = functools.partial(wrapper, proceed, args, kwargs)
            return proceed()

        def once(*args: Any, **kwargs: Any) -> Any:
            running.add(threading.get_ident())
            try:
                return original(*args, **kwargs)
            finally:
                running.discard(threading.get_ident())

        compiled.never_compile(patched)
        self._place = _Code(found, original, patched) if keeps_identity else _Attribute(owner, name, original, patched)
        self._stop_listening = (lambda: None) if stays else compiled.listen(self._compiled_changed)
        if not stays and compiled.can_listen() and compiled.is_inside():
            self._hidden_for.add(threading.get_ident())

    def update(self) -> None:
        self._place.switch(bool(self.wrappers) and not self._hidden_for)

    def close(self) -> None:
        self._stop_listening()
        self.update()

    def _compiled_changed(self, is_inside: bool) -> None:
        with compiled.lock:
            if not is_inside:
                self._hidden_for.discard(threading.get_ident())
            elif not self._is_needed_elsewhere():
                self._hidden_for.add(threading.get_ident())
            self.update()

    def _is_needed_elsewhere(self) -> bool:
        """Whether another thread is listening, and would miss calls. It is only waiting if this one is its backward."""
        this = threading.current_thread()
        return _graph_task_id() == -1 and any(own is not this and own.is_alive() for _, own in self.wrappers)


class _Attribute:
    """Patches a method or a built-in function by replacing it."""

    def __init__(self, owner: Any, name: str, original: Any, patched: Any) -> None:
        self._owner, self._name, self._original, self._patched = owner, name, original, patched
        if not isinstance(owner, type):
            patched.__prepare_scriptable__ = lambda: original  # for `torch.jit.script`

    def switch(self, on: bool) -> None:
        """It leaves alone a function that someone else has since put over ours."""
        old, new = (self._original, self._patched) if on else (self._patched, self._original)
        if getattr(self._owner, self._name) is old:
            setattr(self._owner, self._name, new)


class _Code:
    """Patches a Python function by replacing its code, so that it stays the same object.

    pickle refuses a function that is not the one found under its name. So if it were replaced, a model that holds
    `F.cross_entropy` could not be saved.
    """

    def __init__(self, function: Any, original: Any, patched: Any) -> None:
        self._function, self._original, self._patched = function, original, patched
        compiled.never_compile(_redirect)

    def switch(self, on: bool) -> None:
        function, original = self._function, self._original
        # In an order that lets another thread call it at any point.
        if on and function.__code__ is original.__code__:
            function.__wrapped__ = original  # for `inspect`, and so for `torch.jit.script`
            function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_patched": self._patched}
            function.__code__ = _redirect.__code__
        elif not on and function.__code__ is _redirect.__code__:
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
            del function.__wrapped__
            if "__wrapped__" in vars(original):
                function.__wrapped__ = original.__wrapped__


def _redirect(*args: Any, _patched: Any, **kwargs: Any) -> Any:
    return _patched(*args, **kwargs)


def _copy_of(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(vars(function))
    return copy
