"""The private torch calls that trackdiag makes, each behind a name that says why it is needed.

Where a torch release lacks one, the fallback measures less and the sample says so. None changes training.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from trackdiag.observer import modules, stack

_Module = torch.nn.Module
_engine = getattr(torch.autograd.Variable, "_execution_engine", None)
_graph_task_id = getattr(torch._C, "_current_graph_task_id", None)
_is_full_backward = getattr(torch.autograd, "_is_checkpoint_valid", None)
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_disable_dispatch_modes = getattr(_python_dispatch, "_disable_current_modes", contextlib.nullcontext)
_no_function_modes = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
_no_subclasses: Any = getattr(torch._C, "DisableTorchFunctionSubclass", contextlib.nullcontext)
_no_autocast = getattr(torch._C, "_DisableAutocast", contextlib.nullcontext)
_any_autocast = getattr(torch._C, "_is_any_autocast_enabled", None)  # which overlooks MPS
_may_autocast = (lambda: True) if _any_autocast is None or torch.backends.mps.is_built() else _any_autocast
_set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
_global_hooks = [getattr(torch.nn.modules.module, f"_global_forward_{kind}", {}) for kind in ("pre_hooks", "hooks")]
_output_hooks = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks", {}) for kind in ("forward", "backward", "backward_pre")
]
_member_tables, _values = operator.attrgetter("_parameters", "_modules"), operator.methodcaller("values")
_version = operator.attrgetter("_version")
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
_FLATTENED = ("_fsdp_flattened", "_is_flat_param", "ds_id")
_step_wrapper = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

# These are asked of each tensor, so they are torch's own functions, with no frame of ours around them.
# Whether a tensor belongs to `vmap`, `torch.func.grad` or their kin, and so has no values of its own.
is_transformed: Callable[[Tensor], bool] = getattr(torch._C._functorch, "is_functorch_wrapped_tensor", lambda _: False)
is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# Whether the running backward may be followed by another on the same graph.
backward_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
# The tensor that a tensor is a view of.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def can_follow_backward() -> bool:
    """Without these calls there is no end of backward to read gradients at."""
    return _graph_task_id is not None and hasattr(_engine, "queue_callback")


def in_backward() -> bool:
    return _graph_task_id is not None and _graph_task_id() != -1


def is_rerun() -> bool:
    """Whether what runs now is no pass of the program's own: it is recomputed in backward, traced or being compiled."""
    return torch.compiler.is_compiling() or in_backward() or is_tracing()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward has ended, gradient reduction by DDP and FSDP included.

    They queue their own callbacks later than we do, so ours queues a second one, which runs after theirs.
    """
    engine: Any = _engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def backward_is_full() -> bool:
    """False inside `autograd.grad` and `backward(inputs=...)`."""
    return True if _is_full_backward is None else _is_full_backward()


class unobserved:
    """Hides our arithmetic from autograd, autocast and torch's modes.

    Selective checkpointing replays the operations that its mode saw, so one of ours there would corrupt gradients.
    It is entered for each traced operation and gradient, where a generator and `no_grad` would cost too much.
    """

    __slots__ = ("_autocast", "_dispatch", "_functions", "_had_grad")

    def __enter__(self) -> None:
        self._functions = _no_function_modes()
        self._functions.__enter__()
        # As a rule autocast is off and there is no dispatch mode, and turning either off is slow.
        self._autocast = _no_autocast() if _may_autocast() else None
        if self._autocast is not None:
            self._autocast.__enter__()
        self._dispatch = _disable_dispatch_modes() if _count_dispatch_modes() else None
        if self._dispatch is not None:
            self._dispatch.__enter__()
        self._had_grad = torch.is_grad_enabled()
        if self._had_grad:
            _set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        _set_grad_enabled(self._had_grad)
        if self._dispatch is not None:
            self._dispatch.__exit__(None, None, None)
        if self._autocast is not None:
            self._autocast.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)


def subclasses_unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keep our reading of a tensor's attributes from calling its subclass's `__torch_function__`."""
    return _no_subclasses()


def each_copied(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """The values of dense tensors of one type, end to end."""
    if all(map(Tensor.is_contiguous, tensors)):  # it would copy any other, but makes no call from Python for each
        return torch._utils._flatten_dense_tensors(tensors)
    return torch.cat([own if own.ndim == 1 else own.flatten() for own in tensors])


def each_norm(tensors: list[Tensor]) -> list[Tensor]:
    """The norms of tensors of one type. Those of a narrow type are taken in float32, where they do not overflow."""
    is_narrow = tensors[0].dtype in (torch.float16, torch.bfloat16)
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32 if is_narrow else None))


def subtract_each_from(minuends: list[Tensor], tensors: list[Tensor]) -> None:
    """Write `minuend - tensor` over each tensor."""
    torch._foreach_neg_(tensors)
    torch._foreach_add_(tensors, minuends)


def version(tensor: Tensor) -> int:
    """How often `tensor`, or a view of it, has been written in place."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):  # one that was made in inference mode has no counter
        return 0


def versions(tensors: Collection[Tensor]) -> list[int]:
    """The `version` of each, as a rule with no Python call for each."""
    try:
        return list(map(_version, tensors))
    except (AttributeError, RuntimeError):
        return list(map(version, tensors))


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """What an autograd node has saved, unless reading it would run a hook, such as a checkpoint's forward pass."""
    if name.endswith("_numel"):
        return None if (count := getattr(node, f"_saved_{name}", None)) is None else torch.tensor(count, device="cpu")
    try:
        is_plain = getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is None
        return getattr(node, f"_saved_{name}") if is_plain else None
    except RuntimeError:  # it was freed or written over, which backward will report
        return None


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, which `values()` would refuse until it is coalesced. A dense tensor as it is."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def identity(tensor: Tensor) -> int:
    """Changes when `torch.utils.swap_tensors` puts another tensor behind the same Python object."""
    return getattr(tensor, "_cdata", 0)


def add_accumulation_hook(parameter: Any, key: int, hook: Callable[[Tensor], None]) -> bool:
    """As `register_post_accumulate_grad_hook`, without a handle, which costs more than the hook. False if it cannot."""
    if type(parameter) is not torch.nn.Parameter or getattr(parameter, "_post_accumulate_grad_hooks", ()) is not None:
        return False
    parameter._post_accumulate_grad_hooks = OrderedDict({key: hook})  # a later handle refers to it weakly
    return True


def remove_accumulation_hooks(parameters: Iterable[Any], key: int) -> None:
    """Remove the hooks with that key, and any table that is left empty.

    torch connects only a new table, so after a swap no later hook would be called.
    """
    for parameter in parameters:
        if (hooks := getattr(parameter, "_post_accumulate_grad_hooks", None)) is not None:
            hooks.pop(key, None)
            if not hooks:
                parameter._post_accumulate_grad_hooks = None


def runs_step_hooks(function: Any) -> bool:
    """Whether `function` is the wrapper that torch puts around the `step` of an optimizer's class."""
    return getattr(function, "__code__", None) is _step_wrapper


def steps_on_stack() -> int:
    """How many calls of an optimizer's `step` are running in this thread, one inside another."""
    return len(stack.running(_step_wrapper))


def children(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    """The module's own table of its children, which is far quicker to compare than `named_children()`."""
    return getattr(module, "_modules", {})


def members(modules: Sequence[torch.nn.Module]) -> list[object]:
    """The names and ids of the modules' own parameters and children. Each must be one that `lists_its_members`."""
    tables = list(chain.from_iterable(map(_member_tables, modules)))
    filled = list(filter(None, tables))
    return [*map(len, tables), *chain.from_iterable(filled), *map(id, chain.from_iterable(map(_values, filled)))]


def lists_its_members(module: torch.nn.Module) -> bool:
    """False if it lists its parameters or its children in a way of its own."""
    kind = type(module)
    if kind.named_parameters is not _Module.named_parameters or kind.named_children is not _Module.named_children:
        return False
    return all(isinstance(getattr(module, name, None), dict) for name in ("_parameters", "_modules"))


def uncompiled(function: Any) -> Any:
    """The module that `torch.compile` wrapped, or else `function` itself."""
    return getattr(function, "_orig_mod", function)


def compiler_is_loaded() -> bool:
    """Asking the compiler anything would import it, which takes seconds."""
    return "torch._dynamo" in sys.modules


def anything_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and getattr(dynamo, "counters", {}).get("stats", {}).get("unique_graphs", 0) > 0


def scaler_state(scaler: Any) -> Tensor | None:
    """A GradScaler's (scale, steps since it changed), on its device: `get_scale()` would wait for the device."""
    scale, tracker = getattr(scaler, "_scale", None), getattr(scaler, "_growth_tracker", None)
    return None if scale is None or tracker is None else torch.stack([scale, tracker])


def loss_scale(scaler: Any) -> Tensor | None:
    """A GradScaler's scale on its device, or None if it scales nothing."""
    return getattr(scaler, "_scale", None)


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed stage 3 holds this parameter, in pieces that we cannot put together."""
    if type(parameter) is torch.nn.Parameter:
        return not vars(parameter).keys().isdisjoint(_FLATTENED)
    return any(hasattr(parameter, mark) for mark in _FLATTENED)


def process_store() -> Any:
    """The key-value store through which the ranks met, or None."""
    getter = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return None if getter is None else getter()


def is_opaque(module: torch.nn.Module) -> bool:
    """Whether `module` is compiled or scripted, so that no hook runs on the modules inside it."""
    compiled = "_orig_mod" in getattr(module, "_modules", ()) or modules.compiled_in_place(module)
    return compiled or isinstance(module, torch.jit.ScriptModule)


def without_users_hooks(root: torch.nn.Module, undo: contextlib.ExitStack) -> bool:
    """Take off the forward hooks that collect losses or count calls, until `undo`. Returns whether there were any."""
    found = False
    for module in root.modules():
        hooks = getattr(module, "_forward_hooks", {})
        kept = type(hooks)((key, hook) for key, hook in hooks.items() if _from_a_library(hook))
        if len(kept) < len(hooks):
            found = True
            undo.callback(setattr, module, "_forward_hooks", hooks)
            module._forward_hooks = kept
    return found


def has_output_hooks(module: torch.nn.Module) -> bool:
    """Whether anything but its `forward` may have seen or replaced its output. Backward hooks replace it too."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks or any(_output_hooks))


def runs_users_code(module: torch.nn.Module) -> bool:
    """Whether its forward or a hook on it is the user's. That may write through `.data`, which leaves no mark."""
    own = vars(module)
    pre_hooks, hooks = own.get("_forward_pre_hooks"), own.get("_forward_hooks")
    if not (pre_hooks or hooks or "forward" in own or any(_global_hooks)):
        return not _is_a_library(getattr(getattr(type(module), "forward", None), "__module__", None))
    found = [hook for table in (pre_hooks, hooks, *_global_hooks) if table for hook in [*table.values()]]
    return not all(map(_from_a_library, (module.forward, *found)))


def _from_a_library(hook: Any) -> bool:
    return _is_a_library(getattr(hook.func if isinstance(hook, functools.partial) else hook, "__module__", None))


@functools.lru_cache(1024)
def _is_a_library(home: str | None) -> bool:
    return home is not None and (home.partition(".")[0] in _LIBRARIES or home == modules.__name__)
