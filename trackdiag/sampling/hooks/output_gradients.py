"""Get the gradient of a module's output without adding to the graph, whatever is later written over it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from trackdiag.observer import autograd, shards, torch_private

T = TypeVar("T")
_LINEAR = {("torch.nn.modules.linear", "Linear.forward"), ("transformers.pytorch_utils", "Conv1D.forward")}
_Convert = Callable[[Tensor | None], Any]  # gives the output's gradient, or `_ELSEWHERE` if another hook gets that
_ELSEWHERE = object()


class GradientHooks(Generic[T]):
    """Calls `receive`, inside `unobserved`, with an output's key and its gradient in each backward that reaches it.

    Its hooks keep it alive, and it holds neither them nor the keys, so each key goes with its output's graph.
    """

    def __init__(self, receive: Callable[[T, Tensor | None], None]) -> None:
        self.receive = receive
        self._handles: list[Any] = []

    def remove(self) -> None:
        """Take the hooks off, since a node may outlive every sample, as that of an input made only once does."""
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()

    def add(self, output: Tensor, key: T, module: nn.Module | None = None) -> None:
        """Hook `output`, inside `unobserved`. `module`, if given, has just returned it."""
        base = torch_private.base_of(output)
        if base is None or (node := base.grad_fn) is None or not _plain_view(output, base):
            self._hook(output, key)
        elif module is not None and _is_linear(module) and _is_reshaped(output, base):
            # Nothing else has the product, so its gradient is the view's, whether or not that is written over.
            self._handles.append(autograd.before_node(node, _Picker(self, key, base.output_nr, output.shape).arrived))
        else:
            view = _View(output, base)
            self._hook(output, key, view.from_view)
            self._hook(base, key, view.from_base)

    def _hook(self, tensor: Tensor, key: T, convert: _Convert | None = None) -> None:
        if (node := tensor.grad_fn) is not None:
            # On the node, not the tensor: `register_full_backward_hook` changes gradients, and a tensor's hooks
            # make `torch.save` of that tensor warn.
            picker = _Picker(self, key, tensor.output_nr, None, convert)
            self._handles.append(autograd.before_node(node, picker.arrived))
            return
        picker = _Picker(self, key, 0, None, convert)

        def once(gradient: Tensor) -> None:  # a leaf outlives its graph, and must not hear of the next one
            if not torch_private.backward_keeps_graph():
                handle.remove()
            picker.arrived((gradient,))

        self._handles.append(handle := autograd.on_leaf_gradient(tensor, once))


@dataclass(eq=False, slots=True)
class _Picker:
    """Hands on one of a node's gradients. A closure would be several objects for the garbage collector to visit."""

    hooks: GradientHooks[Any]
    key: Any
    position: int
    shape: torch.Size | None
    convert: _Convert | None = None

    def arrived(self, gradients: tuple[Any, ...]) -> None:
        gradient = gradients[self.position]
        with torch_private.unobserved():
            if self.shape is not None and gradient is not None:
                gradient = gradient.reshape(self.shape)
            if self.convert is None or (gradient := self.convert(gradient)) is not _ELSEWHERE:
                self.hooks.receive(self.key, gradient)


class _View:
    """Writing to a view in place takes its node out of the graph, and the gradient then arrives at its base.

    Only backward knows whether that happened, so this keeps the view's version counter, but not its values.
    """

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._counter = view.detach()
        self._counter.data = view.new_empty(0)
        self._version = torch_private.version(self._counter)
        self._base_layout = base.shape, base.stride()
        self._window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def from_view(self, gradient: Tensor | None) -> Any:
        return gradient if torch_private.version(self._counter) == self._version else _ELSEWHERE

    def from_base(self, gradient: Tensor | None) -> Any:
        if torch_private.version(self._counter) == self._version:
            return _ELSEWHERE
        if gradient is None:
            return None
        return gradient.new_empty_strided(*self._base_layout).copy_(gradient).as_strided(*self._window)


def _is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer. For a batch of sequences, one returns a view of a matrix product."""
    forward = module.forward
    if type(forward) is not MethodType or (forward.__module__, getattr(forward, "__qualname__", "")) not in _LINEAR:
        return False
    return not (hasattr(forward, "__wrapped__") or torch_private.has_output_hooks(module))


def _is_reshaped(view: Tensor, base: Tensor) -> bool:
    return view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()


def _plain_view(view: Tensor, base: Tensor) -> bool:
    if type(view) is not Tensor and (shards.is_sharded(view) or shards.is_awaited(view)):
        return False
    if view.dtype is not base.dtype or view.is_nested or base.is_nested:
        return False
    return view.layout is base.layout is torch.strided and (
        0 not in base.stride() or all(step or size <= 1 for size, step in zip(base.shape, base.stride(), strict=True))
    )
