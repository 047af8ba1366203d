"""Recognises the activation functions whose units can get stuck, written as modules or as functions."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, Literal

from torch import Tensor, nn

from trackdiag.measurements.arguments import PRODUCER, ModuleCall, Place
from trackdiag.measurements.base import Measurement, Values
from trackdiag.observer import autograd

Kind = Literal["relu", "smooth relu", "tanh", "sigmoid", "other"]

_SMOOTH_RELUS = (nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
_HUGGING_FACE_RELUS = ("GELUActivation", "NewGELUActivation", "SiLUActivation", "QuickGELUActivation")
_NODES: dict[str, Kind] = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_OTHERS = (nn.ELU, nn.CELU, nn.SELU, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.Softplus, nn.Softsign, nn.GLU, nn.Hardtanh)
# The elementwise autograd nodes from which activations are written by hand: those that bend, and all of them.
_BENT = {
    *("Relu", "Gelu", "Silu", "Mish", "Elu", "Celu", "LeakyRelu", "PreluKernel", "Softplus", "Tanh", "Sigmoid", "Glu"),
    *("Hardswish", "Hardtanh", "Hardsigmoid", "Erf", "Sin", "Cos", "Exp", "Abs", "Clamp", "ClampMin", "Maximum"),
}
_ELEMENTWISE = _BENT | {"Mul", "Add", "Sub", "Rsub", "Div", "Neg", "Pow", "Where", autograd.CAST}
_MOST_NODES = 20
_CUTS = ("Split", "Slice", "View", "Unsqueeze")  # these only cut or shape
# Autograd nodes after which a dead unit is still zero.
_POOLS = ("MaxPool{}D", "MaxPool{}DWithIndices", "AvgPool{}D", "AdaptiveAvgPool{}D", "AdaptiveMaxPool{}D")
_KEEP_ZEROS = {"Unsqueeze", "Mul", "NativeDropout", *(pool.format(dims) for pool in _POOLS for dims in (2, 3))}


def kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, nn.ReLU | nn.ReLU6):
        return "relu"
    if isinstance(module, _SMOOTH_RELUS) or type(module).__name__ in _HUGGING_FACE_RELUS:
        return "smooth relu"
    if isinstance(module, nn.Tanh) or (isinstance(module, nn.Hardtanh) and (module.min_val, module.max_val) == (-1, 1)):
        return "tanh"
    return "sigmoid" if isinstance(module, nn.Sigmoid | nn.Hardsigmoid) else None


class NonlinearityMeasurement(Measurement):
    """Calls `of_activation` once for each output of a non-linearity of one of `kinds`."""

    kinds: tuple[Kind, ...] = ()
    _after_nodes: Container[str] | None = _ELEMENTWISE | _KEEP_ZEROS

    def of_activation(self, kind: Kind, call: ModuleCall) -> Values | Callable[[], Values]:
        raise NotImplementedError

    def _applies_to(self, place: Place) -> bool:
        return kind_of(place.module) in self.kinds or ("other" in self.kinds and _may_be_another(place.module))

    def on_forward(self, call: ModuleCall) -> Values | Callable[[], Values]:
        kind = kind_of(call.module)
        if kind is None and "other" in self.kinds and self._is_another_activation(call):
            kind = "other"
        return self._once(kind, call.grad_fn, call)

    def _is_another_activation(self, call: ModuleCall) -> bool:
        if isinstance(call.module, _OTHERS):
            return True
        whole = call.padded or call
        if len(whole.args) != 1 or whole.kwargs or not isinstance(given := whole.args[0], Tensor):
            return False
        return _may_be_another(call.module) and _is_an_activation(call.grad_fn, given.grad_fn, call.name)

    def between_modules(self, call: ModuleCall) -> Values:
        """Finds a function such as `F.relu` in the graph. A ReLU is also looked for behind pooling and dropout."""
        kind, node = self._behind(call.grad_fn)
        if kind == "other" and kind_of(call.module) is not None:
            return None
        found: Any = self._once(kind, node, call)  # which is never a smooth ReLU, and so is not put off
        return found

    def _finds_after(self, node: Any) -> bool:
        return self._behind(node)[0] is not None

    def _behind(self, top: Any) -> tuple[Kind | None, Any]:
        """The kind and the node of the activation that made the output of `top`, unless that has been measured."""
        node = autograd.behind(top, _KEEP_ZEROS)
        if id(self) in node.metadata:
            return None, None
        if (kind := _NODES.get(autograd.kind(node))) in self.kinds and (node is top or kind == "relu"):
            return kind, node
        return ("other", top) if "other" in self.kinds and _is_an_activation(top) else (None, None)

    def _once(self, kind: Kind | None, node: Any, call: ModuleCall) -> Values | Callable[[], Values]:
        if kind is None or kind not in self.kinds or not call.is_dense or call.output.ndim < 2:
            return None
        if node is not None:  # so that the next layer does not measure the same values again as its input
            node.metadata[id(self)] = True
        return self.of_activation(kind, call)


def _may_be_another(module: nn.Module) -> bool:
    """Whether it is one of torch's other activations, or may be one that is written by hand."""
    if isinstance(module, _OTHERS):
        return True
    if type(module).__module__.startswith("torch.") or next(module.children(), None) is not None:
        return False
    return all(own.ndim < 2 for own in module.parameters())


def _is_an_activation(top: Any, source: Any = None, own_name: str | None = None) -> bool:
    """Whether elementwise functions, of which one bends or gates, made `top` from `source` or from modules' outputs.

    `own_name` is that of the module that returned `top`.
    """
    nodes, bends = [] if top is None else [top], False
    for node in nodes:  # it grows on the way
        producer = node.metadata.get(PRODUCER)
        if node is source or (producer is not None and not (node is top and producer == own_name)):
            continue
        name, inputs = autograd.kind(node), autograd.inputs(node)
        if name not in _ELEMENTWISE:
            if inputs and not name.startswith(_CUTS):
                return False
            continue
        is_a_product = name == "Mul" and sum(autograd.kind(own) != "AccumulateGrad" for own in inputs) == 2
        bends |= name in _BENT or name == "Pow" or is_a_product
        for own in inputs:
            if own not in nodes:
                nodes.append(own)
        if len(nodes) > _MOST_NODES:
            return False
    return bends
