"""Tells listeners of the calls of one module, or of every module.

It wraps the call, and registers no forward hook. One on a module would be copied and pickled with it, and would turn
off fused attention. A global one sees no keywords before the call, and sees the output before the user's hooks do.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from trackdiag.observer import compiled, patches

_FSDP = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
_SLOT = "_compiled_call_impl"  # where `Module.compile` puts its function. torch drops it from a module's state


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module, as its caller sees it: before the module's pre-hooks, and after its forward hooks.

    Attributes:
        output: None until the call has returned, and if it raised.
        returned: Tells those from a call that returned None.
    """

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    returned: bool = False


After = Callable[[ModuleCall], None]
# It is told of a call before it runs. It may return a function, which gets the call once it has returned or raised.
Listener = Callable[[ModuleCall], After | None]


def listen(listener: Listener, module: nn.Module | None = None, weakly: bool = False) -> Callable[[], None]:
    """Tell `listener` of each call of `module`, or else of any module. Returns the function that stops it.

    A listener to one module is light enough to stay, is told first, and hears the calls of a compiled module too.
    A listener to all hears nothing inside compiled code. One that listens `weakly` does not keep its module alive.
    """
    if module is None:
        return patches.wrap(nn.Module, "_call_impl", functools.partial(_tell, listener))
    compiled.never_compile(_CallHook.__call__)
    with compiled.lock:
        found = vars(module).get(_SLOT)
        kind = _WeakCallHook if weakly else _CallHook
        hook = vars(module)[_SLOT] = found if isinstance(found, _CallHook) else kind(module)
        hook.listeners += (listener,)
        stop_hiding = _hide_from_jit()

    def stop() -> None:
        with compiled.lock:
            stop_hiding()
            hook.listeners = tuple(other for other in hook.listeners if other is not listener)
            own = getattr(hook.module, "__dict__", {})
            if not hook.listeners and own.get(_SLOT) is hook:
                del own[_SLOT]
                if hook.compiled is not None:
                    own[_SLOT] = hook.compiled

    return stop


def with_forwards_view(call: ModuleCall, after: Callable[..., None]) -> After:
    """For a listener to return. `after` gets the call, and if the module has hooks, the call as `forward` saw it.

    Where FSDP2's hook is the module's last, `after` runs just before it, while the weights are still whole.
    """
    return _inside_hooks(call, after) if call.module._forward_pre_hooks or call.module._forward_hooks else after


def _inside_hooks(call: ModuleCall, after: Callable[..., None]) -> After:
    module, inner, thread = call.module, call, threading.get_ident()

    def first(hooked: nn.Module, *made: Any) -> None:
        nonlocal inner
        # DataParallel's replicas share their hooks, and other threads may be calling the module.
        if hooked is module and threading.get_ident() == thread:
            inner = ModuleCall(module, made[0], made[1], made[2], returned=True)

    def last(hooked: nn.Module, _args: Any, output: Any) -> None:
        if hooked is module and threading.get_ident() == thread:
            finish(ModuleCall(module, call.args, call.kwargs, output, returned=True))

    def finish(call: ModuleCall) -> None:
        if handles:
            while handles:
                handles.pop().remove()
            after(call, inner)

    hooks: Any = module._forward_hooks
    final = next(reversed(hooks), None)
    handles = [module.register_forward_hook(first, with_kwargs=True, prepend=True)]
    if (getattr(hooks.get(final), "__module__", None) or "").startswith(_FSDP):
        handles.append(module.register_forward_hook(last))
        hooks.move_to_end(final)
    return finish


def compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    found = getattr(module, _SLOT, None)
    return (found.compiled if isinstance(found, _CallHook) else found) is not None


def _tell(listener: Listener, proceed: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = ModuleCall(args[0], args[1:], kwargs)
    if (after := listener(call)) is None:
        return proceed()
    try:
        call.output = proceed()
        call.returned = True
    finally:
        after(call)
    return call.output  # saliency replaces an embedding's


def _hide_from_jit() -> Callable[[], None]:
    """`torch.jit.script`, where torch still has it, fails on a module whose slot is set."""
    ignored = getattr(sys.modules.get("torch.jit._recursive"), "ignored_attributes", [])
    ignored.append(_SLOT)
    owed = [_SLOT]
    return lambda: ignored.remove(owed.pop()) if owed else None


class _CallHook:
    """Stands in one module's slot, around what was there."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.compiled = module, vars(module).get(_SLOT)
        self.listeners: tuple[Listener, ...] = ()
        self.begin_uncompiled, self.finish_uncompiled = _with_the_compiler_off()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # This runs at every step, so the usual case is kept short.
        module = self.module
        if is_dynamo_compiling():
            return (self.compiled or module._call_impl)(*args, **kwargs)
        # DataParallel copies a module's attributes into each replica, which must run with its own weights.
        if (called := _getframe(1).f_locals.get("self", module)) is not module:
            return called._call_impl(*args, **kwargs)
        # Inside torch.compile this frame is skipped, but whatever it calls would be compiled.
        is_eager = get_eval_frame_callback() is None
        call, waiting = (_begin if is_eager else self.begin_uncompiled)(self, args, kwargs)
        run = self.compiled or module._call_impl  # only now, since a listener may have begun to listen to all
        if not waiting:
            return run(*args, **kwargs)
        try:
            output = call.output = run(*args, **kwargs)
            call.returned = True
        finally:
            (_finish if is_eager else self.finish_uncompiled)(call, waiting)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for the modules, such as RNNs, that make their own state


class _WeakCallHook(_CallHook):
    """Its `module` is None once the program has dropped that."""

    @property
    def module(self) -> Any:
        return self._reference()

    @module.setter
    def module(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module)


def _begin(hook: _CallHook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ModuleCall, tuple[After, ...]]:
    call = ModuleCall(hook.module, args, kwargs)
    waiting: tuple[After, ...] = ()
    for listener in hook.listeners:
        if (after := listener(call)) is not None:
            waiting = (after, *waiting)
    return call, waiting


def _finish(call: ModuleCall, waiting: tuple[After, ...]) -> None:
    for after in waiting:
        after(call)


@functools.cache
def _with_the_compiler_off() -> tuple[Any, Any]:
    return torch.compiler.disable(_begin), torch.compiler.disable(_finish)
