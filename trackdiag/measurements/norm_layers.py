"""Recognises the layers that normalise each position or example, and says how each does it."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.measurements.arguments import ModuleCall, is_dense
from trackdiag.measurements.subsampling import widened

_NAMED_AS_A_NORM = re.compile(r"(?i)(rms|layer)_?norm")
_EPS_ATTRIBUTES = ("eps", "variance_epsilon", "epsilon", "_eps")
_MOST_COMPARED = 16  # positions


@dataclass(frozen=True)
class Formula:
    """A layer divides by sqrt(v + eps), where v is the variance or the mean square of a group of its input's values.

    Attributes:
        centred: Whether it subtracts the mean, so that v is a variance.
        dim: 1 if the units are that dimension of the input, and otherwise minus the number of dimensions they fill.
        groups: For a GroupNorm, the number of groups of channels.
        correction: 1 if the variance is the unbiased one.
    """

    eps: float
    centred: bool
    dim: int = -1
    groups: int = 0
    correction: int = 0

    def grouped(self, values: Tensor) -> Tensor:
        """With each group of values that is normalised together along the last dimension."""
        if self.groups:
            return values.reshape(len(values), self.groups, -1)
        return values.movedim(1, -1) if self.dim == 1 else values.flatten(self.dim)

    def squared_divisor(self, grouped: Tensor) -> Tensor:
        """v + eps for each group."""
        norms = torch.linalg.vector_norm(self._centred(grouped), dim=-1, keepdim=True)  # ten times quicker than `var`
        return norms.square_().div_(grouped.shape[-1] - self.correction).add_(self.eps)

    def normalised(self, grouped: Tensor) -> Tensor:
        return self._centred(grouped) * self.squared_divisor(grouped).rsqrt_()

    def _centred(self, grouped: Tensor) -> Tensor:
        wide = widened(grouped)
        return wide - wide.mean(-1, keepdim=True) if self.centred else wide


_found: weakref.WeakKeyDictionary[nn.Module, Formula | None] = weakref.WeakKeyDictionary()


def is_a_norm(module: nn.Module) -> bool:
    kind: Any = type(module)
    return _is_a_kind_of_norm(kind) and next(module.children(), None) is None


@functools.lru_cache(1024)
def _is_a_kind_of_norm(kind: Any) -> bool:
    return issubclass(kind, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm) or bool(_NAMED_AS_A_NORM.search(kind.__name__))


def formula_of(call: ModuleCall) -> Formula | None:
    """The formula of a module for which `is_a_norm` holds, or None if its output fits none."""
    module: Any = call.module
    forward = type(module).forward
    if isinstance(module, nn.GroupNorm):
        return Formula(module.eps, True, 1, module.num_groups)
    if forward is nn.LayerNorm.forward or forward is nn.RMSNorm.forward:
        default = torch.finfo(torch.promote_types(call.dtype, torch.float32)).eps
        eps = default if module.eps is None else module.eps
        return Formula(eps, forward is nn.LayerNorm.forward, -len(module.normalized_shape))
    if module not in _found:
        found, is_certain = _best_fit(call.padded or call)
        if not is_certain:
            return found
        _found[module] = found
    return _found[module]


def _best_fit(call: ModuleCall) -> tuple[Formula | None, bool]:
    """A name can mislead: T5's LayerNorm is an RMSNorm. So each formula is tried on a few of the call's own positions.

    This waits for the device, once for each hand-written layer. It also returns whether the call could tell.
    """
    given, eps = call.input, _eps_of(call)
    tensors = dict(call.module.named_parameters(recurse=False))
    if given is None or eps is None or given.shape != call.output.shape or not all(map(is_dense, tensors.values())):
        return None, True
    coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (given, call.output, *tensors.values()))
    fits: list[tuple[float, Formula | None]] = []
    is_rms = "rms" in type(call.module).__name__.lower()
    for dim in (-1, 1) if given.ndim > 2 else (-1,):
        x, y = (values.movedim(dim, -1).reshape(-1, given.shape[dim]) for values in (given, call.output))
        x, y = (values[:: -(-len(x) // _MOST_COMPARED)].cpu().double() for values in (x, y))
        vectors: list[Any] = [own.detach().flatten().cpu().double() for own in tensors.values()]
        if not (x.isfinite().all() and y.isfinite().all() and x.any()):
            return None, False
        if len(vectors) > 2 or any(len(vector) not in (1, x.shape[1]) for vector in vectors):
            continue
        for centred, correction in ((not is_rms, 0), (is_rms, 0), (True, 1)):
            formula = Formula(eps, centred, dim, correction=correction)
            unit = formula.normalised(x)
            for gain, bias, *_ in itertools.permutations([*vectors, 0.0, 0.0][: max(2, len(vectors))]):
                for offset in (0, 1):  # Gemma keeps its gain less 1
                    difference = (unit * (gain + offset) + bias - y).norm() / y.norm().clamp(min=1e-300)
                    fits.append((max(float(difference), coarsest), formula))
    error, best = min(fits, key=lambda fit: fit[0], default=(1.0, None))  # in a tie, the name decides
    return (best if error < max(1e-3, 3 * coarsest) else None), bool(call.output.any())


def _eps_of(call: ModuleCall) -> float | None:
    module = call.module
    for name in _EPS_ATTRIBUTES:
        if isinstance(value := getattr(module, name, None), float | int):
            return float(value)
    constants = getattr(getattr(module.forward, "__code__", None), "co_consts", ())
    written = {value for value in constants if isinstance(value, float) and 0 < value <= 1e-3}
    if not written and call.grad_fn is not None and "LayerNorm" in call.grad_fn.name():
        return 1e-5  # it calls F.layer_norm, and leaves eps at its default
    return written.pop() if len(written) == 1 else None
