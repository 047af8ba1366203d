"""Tensors in, mergeable partial statistics out.

`reduce` works on each tensor's own device and never waits for it, `to_host` fetches a whole sample's results
at once, and `partials.summarise` turns them into `TensorStats`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trackdiag.reduce import batched, fused, partials, plain
from trackdiag.reduce.batched import DeviceRow

# The rows that together describe one tensor. Pooling two tensors is joining their lists.
Partial = list[np.ndarray | DeviceRow]


@dataclass(frozen=True)
class Reducer:
    """One way of reducing tensors."""

    reduce: Callable[[Sequence[Tensor], bool], Sequence[Partial]]  # (dense tensors of one device, whether to bin them)
    stays_on_device: bool  # whether reading a value would wait for a device, so that all must wait for `to_host`


BATCHED, FUSED, PLAIN = Reducer(batched.reduce, True), Reducer(fused.reduce, False), Reducer(plain.reduce, False)


def reducer_for(device: torch.device) -> Reducer:
    if device.type != "cpu":
        return BATCHED
    return FUSED if fused.ready() else PLAIN


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[Partial]:
    """A partial for each tensor. An empty tensor gives an empty partial."""
    results: list[Partial] = [[] for _ in tensors]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.is_nested:
            tensor, implicit_zeros = _stored_values(tensor.detach())
            if implicit_zeros:
                results[index].append(partials.constant(0.0, implicit_zeros))
        if tensor.numel() == 0:
            continue
        if tensor.is_mps:  # it has no float64
            tensor = tensor.cpu()
        if tensor.is_complex():
            tensor = tensor.detach().to(torch.complex128).abs()
        by_device[tensor.device][index] = tensor
    for device, group in by_device.items():
        for index, partial in zip(group, reducer_for(device).reduce(list(group.values()), histograms), strict=True):
            results[index] += partial
    return results


def _stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), 0
    if tensor.is_mkldnn:
        return tensor.to_dense(), 0
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return values, tensor.numel() - values.numel()


def snapshot(tensor: Tensor) -> Tensor | np.ndarray:
    """A copy of a few values: an array if reading them costs no wait, and otherwise a tensor for `to_host`."""
    if reducer_for(tensor.device).stays_on_device:
        return tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64, copy=True)
    if not tensor.ndim:  # as most are, and this is several times quicker
        return np.array(tensor.item(), np.float64)
    return tensor.detach().to(torch.float64, copy=True).numpy()


def to_host(sample: Iterable[Partial], snapshots: Sequence[Tensor] = ()) -> list[np.ndarray]:
    """Swap each row that is still on a device for its values, and return those of `snapshots`.

    It makes one transfer from each device.
    """
    waiting = [(p, i, row) for p in sample for i, row in enumerate(p) if isinstance(row, DeviceRow)]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for tensor in (*(row.block for *_, row in waiting), *snapshots):
        by_device[tensor.device][id(tensor)] = tensor
    host: dict[int, np.ndarray] = {}
    for tensors in by_device.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).cpu().double().numpy()
        parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors.values()])[:-1])
        host |= {key: part.reshape(tensor.shape) for (key, tensor), part in zip(tensors.items(), parts, strict=True)}
    for partial, index, row in waiting:
        partial[index] = np.concatenate(([row.count], host[id(row.block)][row.index]))
    return [host[id(tensor)] for tensor in snapshots]
