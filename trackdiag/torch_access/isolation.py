"""Run a user's model for a measurement, and leave no trace of it in their training."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import inspect
import random
import sys
import threading
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from trackdiag.torch_access import sources, torch_private

_TORCHS_OWN = frozenset(vars(nn.Module()))
_LARGE = 1 << 24  # an array this large is data, and is not worth a copy
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_MOST_ITEMS = 256  # a container with more holds data, and the containers inside it are not copied
_this_thread = threading.local()


def active() -> bool:
    """True while this thread is inside `isolated`, where a watch must not take what it sees for training."""
    return getattr(_this_thread, "isolated", False)


def is_capturing() -> bool:
    """True while a CUDA graph is being captured. What we launched would join the graph, and a read would break it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def paused() -> bool:
    """True where a watch's hooks must do nothing."""
    return active() or is_capturing()


def random_state() -> dict[str, Any]:
    """The state of every global generator, in types that `torch.load(weights_only=True)` accepts."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"] = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in numpy_state["state"].items()}
    state = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Set those generators that `state` holds."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextlib.contextmanager
def random_state_restored() -> Iterator[None]:
    """Put back each global generator that was drawn from inside. Setting any other could rewind another thread."""
    before = random_state()
    try:
        yield
    finally:
        now = random_state()
        set_random_state({name: state for name, state in before.items() if not _is_same(state, now[name])})


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, list):  # one for each GPU
        return all(map(torch.equal, state, other))
    return torch.equal(state, other) if isinstance(state, torch.Tensor) else state == other


def allow_global_hooks() -> None:
    """Hide torch's advice against global hooks on compiled modules: ours expect the extra call it warns of."""
    warnings.filterwarnings("ignore", message=r"Using `torch\.compile\(module\)` when there are global hooks")


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


@contextlib.contextmanager
def isolated(
    *owners: Any, evaluate: bool = True, copied: Callable[[torch.Tensor], torch.Tensor] = _clone
) -> Iterator[None]:
    """Restore modes, buffers, attributes, gradients and RNG state on exit, and meanwhile put modules in eval mode.

    This covers `owners` (modules, their bound methods, or functions that name them) and any module called inside.
    `copied` makes the tensor that stands in for one of theirs.
    """
    seen: set[int] = set()
    thread = threading.get_ident()

    with contextlib.ExitStack() as undo:

        def protect(root: nn.Module, _args: Any = None) -> None:
            if id(root) not in seen and threading.get_ident() == thread:
                for module in root.modules():
                    if id(module) not in seen:
                        seen.add(id(module))
                        _set_aside(module, evaluate, undo, copied)

        undo.enter_context(random_state_restored())
        undo.enter_context(torch.inference_mode(False))
        if torch_private.compiler_is_loaded():  # or else eval mode would compile a second graph
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        allow_global_hooks()
        for owner in owners:
            for module in _modules_behind(owner):
                protect(module)
        undo.callback(register_module_forward_pre_hook(protect).remove)
        # A GPU's backward would otherwise run on a thread of its own, where `active` is False.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(setattr, _this_thread, "isolated", active())
        _this_thread.isolated = True
        yield


def _modules_behind(owner: Any) -> list[nn.Module]:
    """A function may reach a model by a method other than `forward`, which no hook would show us."""
    if isinstance(owner, functools.partial):
        return [m for part in (owner.func, *owner.args, *owner.keywords.values()) for m in _modules_behind(part)]
    named = [getattr(owner, "__self__", owner)]
    if inspect.isfunction(owner):
        with contextlib.suppress(ValueError):  # a variable that is not set yet
            closure = inspect.getclosurevars(owner)
            named += [
                getattr(value, "__self__", value) for value in (*closure.nonlocals.values(), *closure.globals.values())
            ]
    return [value for value in named if isinstance(value, nn.Module)]


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


def _is_users_state(value: Any) -> bool:
    """An object of a class that the user wrote, such as a running mean of the observations."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_theirs = type(value).__module__ == "__main__" or (file is not None and sources.is_the_users(file))
    return is_theirs and hasattr(value, "__dict__") and not isinstance(value, nn.Module | enum.Enum | type)


def _containers_copied(container: Any, depth: int = 2) -> Any:
    """A copy with the same items, in which those that are containers are copied too."""
    clone = copy.copy(container)
    if depth and type(container) is not set and len(container) <= _MOST_ITEMS:
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if type(item) in _CONTAINERS:
                clone[key] = _containers_copied(item, depth - 1)
    return clone


def _point_back(parameter: nn.Parameter, data: torch.Tensor) -> None:
    if parameter.data_ptr() != data.data_ptr():
        parameter.data = data


def _set_attributes_aside(
    attributes: dict[str, Any],
    undo: contextlib.ExitStack,
    copied: Callable[[torch.Tensor], torch.Tensor],
    depth: int = 1,
) -> None:
    undo.callback(_restore, attributes, dict(attributes))
    for name in attributes.keys() - _TORCHS_OWN:
        value = attributes[name]
        if type(value) in _CONTAINERS:
            attributes[name] = _containers_copied(value)
        elif type(value) is np.ndarray and value.nbytes < _LARGE:
            attributes[name] = copy.copy(value)
        elif type(value) is torch.Tensor and not value.requires_grad and (depth or value.numel() < _LARGE):
            attributes[name] = copied(value)
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random:
            attributes[name] = copy.deepcopy(value)
        elif depth and _is_users_state(value):
            _set_attributes_aside(vars(value), undo, copied, depth - 1)


def _set_aside(
    module: nn.Module, evaluate: bool, undo: contextlib.ExitStack, copied: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    # A module may keep state in plain attributes: a hidden state, a list of losses, a generator of its own.
    _set_attributes_aside(vars(module), undo, copied)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:  # it writes to its weight
        undo.callback(setattr, module, "weight", module.weight)
        module.weight = nn.Parameter(copied(module.weight), module.weight.requires_grad)
    # The flag, not eval(): an overridden train() may do more, such as merging LoRA weights.
    undo.callback(setattr, module, "training", module.training)
    if evaluate:
        module.training = False
    # Swapped for copies rather than copied back, which would fail a backward that saved them.
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if not nn.parameter.is_lazy(buffer):
            undo.callback(setattr, module, name, buffer)
            setattr(module, name, copied(buffer))
    for parameter in module.parameters(recurse=False):
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
        # A momentum encoder's forward assigns to `.data`. FSDP does so too, and must be left to it.
        is_own = type(parameter) is nn.Parameter and not torch_private.is_flattened(parameter)
        if is_own and parameter.layout is torch.strided:
            undo.callback(_point_back, parameter, parameter.data)
    if evaluate and isinstance(module, nn.RNNBase) and torch.backends.cudnn.enabled:
        undo.callback(setattr, torch.backends.cudnn, "enabled", True)  # cuDNN has no RNN backward in eval mode
        torch.backends.cudnn.enabled = False
