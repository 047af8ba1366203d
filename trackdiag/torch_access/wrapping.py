"""Wraps one of torch's functions for a while, so that several watches can see its calls."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling
from torch.nn import functional

from trackdiag.torch_access.call_hook import Listener, never_compile

_lock = threading.RLock()
_listening = Counter[ModuleType]()
_wrappers: dict[Callable[..., Any], _Wrapper] = {}  # kept for good, since torch.compile would see each new one


class _Wrapper:
    def __init__(self, function: Callable[..., Any], path: str) -> None:
        functools.update_wrapper(self, function)
        self.function, self.path = function, path
        self.listeners: tuple[Listener, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or get_eval_frame_callback() is not None:
            return self.function(*args, **kwargs)
        waiting = [after for listener in self.listeners if (after := listener(args, kwargs)) is not None]
        result = self.function(*args, **kwargs)
        for after in waiting:
            after(result)
        return result

    # Code that takes hold of the function while it is wrapped must still be able to script, pickle and compare it.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.function)

    def __prepare_scriptable__(self) -> Callable[..., Any]:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.function

    def __hash__(self) -> int:
        return hash(self.function)


class _AsImported(ModuleType):
    """Stands in `sys.modules` for a module while some of its functions are wrapped, and gives the real ones.

    pickle looks a function up there, and refuses one that is not what it finds. So without this, a model that holds
    `F.cross_entropy` could not be saved.
    """

    def __init__(self, module: ModuleType) -> None:
        object.__setattr__(self, "_module", module)

    def __getattribute__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_module"), name)
        return found.function if type(found) is _Wrapper else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_module"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(object.__getattribute__(self, "_module"), name)


@contextlib.contextmanager
def listening(owner: ModuleType, name: str, listener: Listener) -> Iterator[None]:
    """Tell `listener` of each call of `owner.name` outside compiled code, and put the function back on exit."""
    never_compile(_Wrapper.__call__)
    with _lock:
        found = getattr(owner, name)
        if type(found) is not _Wrapper:
            found = _wrappers.setdefault(found, _Wrapper(found, f"{owner.__name__}:{name}"))
            setattr(owner, name, found)
        found.listeners += (listener,)
        _listening[owner] += 1
        if owner is functional and sys.modules[owner.__name__] is owner:
            sys.modules[owner.__name__] = _AsImported(owner)
    try:
        yield
    finally:
        with _lock:
            found.listeners = tuple(other for other in found.listeners if other is not listener)
            if not found.listeners and getattr(owner, name) is found:
                setattr(owner, name, found.function)
            _listening[owner] -= 1
            if not _listening[owner] and type(sys.modules[owner.__name__]) is _AsImported:
                sys.modules[owner.__name__] = owner
