"""Recognises the layers that normalise each position or example, and says how each does it."""

from __future__ import annotations

import functools
import itertools
import math
import re
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trackdiag.measurements.arguments import ModuleCall, is_dense
from trackdiag.measurements.subsampling import widened
from trackdiag.torch_access import isolation

_NAMED_AS_A_NORM = re.compile(r"(?i)(rms|layer)_?norm")
EPS_ATTRIBUTES = ("eps", "variance_epsilon", "epsilon", "_eps")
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
        if self.groups and self.dim == -1:
            return values.reshape(-1, self.groups, values.shape[-1] // self.groups)
        if self.groups:
            return values.reshape(len(values), self.groups, -1)
        return values.movedim(1, -1) if self.dim == 1 else values.flatten(self.dim)

    def norms(self, grouped: Tensor) -> Tensor:
        """The L2 norm of each group, less its mean if the layer subtracts that. It is ten times quicker than `var`."""
        return torch.linalg.vector_norm(self._centred(grouped), dim=-1, keepdim=True)

    def squared_divisor(self, norms: Tensor, size: int) -> Tensor:
        """v + eps, for groups of `size` values."""
        return norms.square().div_(size - self.correction).add_(self.eps)

    def normalised(self, grouped: Tensor) -> Tensor:
        return self._centred(grouped) * self.squared_divisor(self.norms(grouped), grouped.shape[-1]).rsqrt_()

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


def channel_dim(norm: nn.Module) -> int:
    """Where a batch or group norm has its channels. Those that `convert_norms` makes for features have them last."""
    return getattr(norm, "channel_dim", 1)


def formula_of(call: ModuleCall) -> Formula | None:
    """The formula of a module for which `is_a_norm` holds, or None if its output fits none."""
    module: Any = call.module
    forward = type(module).forward
    if isinstance(module, nn.GroupNorm):
        return Formula(module.eps, True, channel_dim(module), module.num_groups)
    if forward is nn.LayerNorm.forward or forward is nn.RMSNorm.forward:
        default = torch.finfo(torch.float64 if call.dtype is torch.float64 else torch.float32).eps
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
    given = call.input
    tensors = dict(call.module.named_parameters(recurse=False))
    if given is None or given.shape != call.output.shape or not all(map(is_dense, tensors.values())):
        return None, True
    if (eps := eps_of(call.module, given)) is None:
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


def eps_of(module: nn.Module, given: Tensor) -> float | None:
    """From an attribute, or else from how the layer's output shrinks once its input is small."""
    for name in EPS_ATTRIBUTES:
        if isinstance(value := getattr(module, name, None), float | int):
            return float(value)
    shape = (1, *given.shape[1:]) if given.ndim > 1 else given.shape
    signs = torch.from_numpy(1 - 2 * (np.indices(shape).sum(0) % 2)).to(given)  # a variance of 1 along any dimension
    sizes = [4.0**power for power in range(3, -14, -1) if 16.0**power > torch.finfo(given.dtype).tiny]
    try:
        with isolation.random_state_restored():
            # The difference leaves the bias out. It is 2 * gain * size / sqrt(size^2 + eps).
            spans = [
                float((module.forward(size * signs) - module.forward(-size * signs)).float().norm()) for size in sizes
            ]
    except Exception:  # it takes more arguments
        return None
    size, span = min(zip(sizes[1:], spans[1:], strict=True), key=lambda pair: abs(pair[1] - 0.7 * spans[0]))
    if not 0 < span < spans[0] < math.inf:
        return None
    squared = (span / spans[0]) ** 2
    return float(f"{(1 - squared) / (squared / size**2 - 1 / sizes[0] ** 2):.2g}")
