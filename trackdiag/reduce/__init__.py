"""Tensors in, mergeable partial statistics out.

`reduce` works on each tensor's own device and never waits for it, `to_host` fetches a whole sample's results
at once, and `partials.summarise` turns them into `TensorStats`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trackdiag.reduce import batched, fused, partials, plain
from trackdiag.reduce.batched import DeviceRow

# The rows that together describe one tensor. Pooling two tensors is joining their lists.
Partial = list[np.ndarray | DeviceRow]
# A reducer takes real, dense, non-empty tensors of one device, and whether to bin them.
Reducer = Callable[[Sequence[Tensor], bool], Sequence[Partial]]


def reducer_for(device: torch.device) -> Reducer:
    if device.type != "cpu":
        return batched.reduce
    return fused.reduce if fused.ready() else plain.reduce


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
        for index, partial in zip(group, reducer_for(device)(list(group.values()), histograms), strict=True):
            results[index] += partial
    return results


def _stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), 0
    if tensor.is_mkldnn:
        return tensor.to_dense(), 0
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return values, tensor.numel() - values.numel()


def to_host(sample: Iterable[Partial]) -> None:
    """Swap every row that is still on a device for its values, with one transfer from each device."""
    waiting = [(p, i, row) for p in sample for i, row in enumerate(p) if isinstance(row, DeviceRow)]
    for (partial, index, _), values in zip(waiting, batched.fetch([row for *_, row in waiting]), strict=True):
        partial[index] = values


class Numbers:
    """Single values that cross to the host in the same transfer as a sample's rows."""

    def __init__(self, values: Mapping[str, Tensor | float]) -> None:
        self._values = dict(values)
        self._keys: dict[torch.device, list[str]] = defaultdict(list)
        for key, value in values.items():
            if isinstance(value, Tensor) and not value.is_mps and reducer_for(value.device) is batched.reduce:
                self._keys[value.device].append(key)
        self.partials: list[Partial] = []
        for keys in self._keys.values():
            vector, width = torch.stack([self._values.pop(key) for key in keys]).double(), partials.WIDTH - 1  # type: ignore[misc]
            block = torch.nn.functional.pad(vector, (0, -len(vector) % width)).view(-1, width)
            self.partials.append([DeviceRow(block, index, 0) for index in range(len(block))])

    def read(self) -> dict[str, float]:
        """Call after `to_host` on `partials`."""
        values = {key: float(value) for key, value in self._values.items()}
        for keys, rows in zip(self._keys.values(), self.partials, strict=True):
            values.update(zip(keys, np.array(rows)[:, 1:].ravel().tolist(), strict=False))
        return values
