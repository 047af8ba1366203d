"""Tensors in, mergeable partial statistics out.

`reduce` works on each tensor's own device and never waits for it, `to_host` fetches a whole sample's results
at once, and `partials.summarise` turns them into `TensorStats`.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.notices import InputError
from trackdiag.reduce import batched, fused, partials, plain, triton_reducer
from trackdiag.reduce.device_rows import Partial as Partial
from trackdiag.reduce.device_rows import to_host as to_host


@dataclass(frozen=True)
class Reducer:
    """One way of reducing tensors."""

    name: str
    reduce: Callable[[Sequence[Tensor], bool], Sequence[Partial]]  # (dense tensors of one device, whether to bin them)
    stays_on_device: bool  # whether reading a value would wait for a device, so that all must wait for `to_host`
    reduce_one: Callable[[Tensor, bool], Partial | None] | None = None  # a short way for most tensors, or else None


FUSED, PLAIN = Reducer("fused", fused.reduce, False, fused.reduce_one), Reducer("plain", plain.reduce, False)
TRITON = Reducer("triton", triton_reducer.reduce, True, triton_reducer.reduce_one)
BATCHED = Reducer("batched", batched.reduce, True)
_CPU = torch.device("cpu")
_IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.bool)
_CHOICES = ("auto", "plain", "fused", "batched", "triton")


def reducer_for(device: torch.device) -> Reducer:
    """The fastest for the device, unless `TRACKDIAG_REDUCER` names one that can run there."""
    choice = os.environ.get("TRACKDIAG_REDUCER") or "auto"
    if choice not in _CHOICES:
        raise InputError(f"TRACKDIAG_REDUCER must be one of {', '.join(_CHOICES)}, not {choice!r}")
    if choice == "triton" and not triton_reducer.is_installed():
        raise InputError("TRACKDIAG_REDUCER=triton needs Triton: pip install triton")
    if choice == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        if not torch.cuda.is_initialized():
            raise InputError("on the CPU, TRACKDIAG_REDUCER=triton needs TRITON_INTERPRET=1, set before Python starts")
        choice = "auto"  # it was meant for the GPU, and this is an offloaded layer or a scalar
    if choice == "batched" or device.type not in ("cpu", "cuda"):  # ROCm's devices are named cuda too
        return BATCHED
    if choice == "triton" or device.type == "cuda":
        return TRITON if triton_reducer.is_installed() else BATCHED
    return FUSED if choice != "plain" and fused.ready(waits=choice == "fused") else PLAIN


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[Partial]:
    """A partial for each tensor. An empty tensor gives an empty partial."""
    is_fused = tensors and tensors[0].is_cpu and reducer_for(_CPU) is FUSED
    if is_fused and (reduced := fused.reduce_ordinary(tensors, histograms)) is not None:
        return reduced
    results: list[Partial] = [[] for _ in tensors]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.is_nested:
            tensor, implicit_zeros = _stored_values(tensor.detach())
            if implicit_zeros:
                results[index].append(partials.constant(0.0, implicit_zeros))
        if tensor.numel() == 0:
            continue
        if tensor.is_complex():
            tensor = (tensor.cpu() if tensor.is_mps else tensor).detach().to(torch.complex128).abs()
        by_device[tensor.device][index] = tensor
    for device, group in by_device.items():
        for index, partial in zip(group, reducer_for(device).reduce(list(group.values()), histograms), strict=True):
            results[index] += partial
    return results


class OneByOne:
    """`reduce` for tensors that come one at a time, as activations do. It chooses each device's reducer once."""

    def __init__(self, histograms: bool) -> None:
        self._histograms = histograms
        self._reducers: dict[torch.device | None, Reducer] = {}

    def reduce(self, tensor: Tensor) -> Partial:
        device = None if tensor.is_cpu else tensor.device
        if (reducer := self._reducers.get(device)) is None:
            reducer = self._reducers[device] = reducer_for(tensor.device)
        if reducer.reduce_one is not None and (rows := reducer.reduce_one(tensor, self._histograms)) is not None:
            return rows
        return reduce([tensor], self._histograms)[0]


def _stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), 0
    if tensor.is_mkldnn:
        return tensor.to_dense(), 0
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return values, tensor.numel() - values.numel()


def snapshot(tensor: Tensor, is_own: bool = False) -> Tensor | np.ndarray:
    """A copy of a few values: an array if reading them costs no wait, and otherwise a tensor for `to_host`.

    `is_own` says that nothing else can write to the tensor, which then serves as its own copy.
    """
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if reducer_for(tensor.device).stays_on_device:
        return tensor if is_own else tensor.clone()
    if not tensor.ndim:  # as most are, and this is several times quicker
        return np.array(tensor.item(), np.float64)
    if tensor.dtype in _IN_NUMPY:  # torch would wake its threads for the copy
        return tensor.numpy(force=True).astype(np.float64)
    return tensor.to(torch.float64).numpy()
