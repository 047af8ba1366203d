"""Rows that are still on a device, and the one transfer that brings a sample's to the host."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.stopwatch import uncounted
from trackdiag.reduce import partials


class Block(Protocol):
    """What a device has made, or will make, of several runs of values."""

    def result(self) -> Tensor: ...

    def rows(self, result: np.ndarray) -> np.ndarray:
        """The rows of `partials`, from that result in float64."""


class DeviceRow(NamedTuple):
    """A row that has not crossed to the host yet. Each of its values stands for `times` values."""

    block: Block
    place: int
    times: int = 1


# The rows that together describe one tensor. Pooling two tensors is joining their lists.
Partial = list[np.ndarray | DeviceRow]


def repeated(partial: Partial, times: int) -> Partial:
    """The rows of the same values, each taken `times` times."""
    return [
        row._replace(times=row.times * times) if isinstance(row, DeviceRow) else partials.repeated(row, times)
        for row in partial
    ]


def is_on_a_side_stream(tensor: Tensor) -> bool:
    """Work on it must then not be put off, since it might be done on another stream before the tensor is ready."""
    return tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(tensor.device)


def to_host(sample: Sequence[Partial], snapshots: Sequence[Tensor] = ()) -> list[np.ndarray]:
    """Swap each row that is still on a device for its values, and return those of `snapshots`.

    It makes one transfer from each device.
    """
    if not snapshots and DeviceRow not in map(type, itertools.chain.from_iterable(sample)):
        return []
    blocks = {row.block: None for partial in sample for row in partial if type(row) is DeviceRow}
    host = _fetched([*(block.result() for block in blocks), *snapshots])
    rows = {block: block.rows(result) for block, result in zip(blocks, host, strict=False)}
    for partial in sample:
        for index, row in enumerate(partial):
            if type(row) is DeviceRow:
                own = rows[row.block][row.place]
                partial[index] = own if row.times == 1 else partials.repeated(own, row.times)
    return host[len(blocks) :]


def _fetched(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Each tensor in float64. Those of one type and shape are joined in one launch."""
    alike: dict[torch.device, dict[tuple[Any, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    shapes = [tensor.shape for tensor in tensors]
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        alike[tensor.device][tensor.dtype, bool(shape), *shape[1:]].append(index)
    host: list[Any] = [None] * len(tensors)
    for device, groups in alike.items():
        widest = torch.float32 if device.type == "mps" else torch.float64
        joined = [(torch.cat if key[1] else torch.stack)([tensors[i] for i in own]) for key, own in groups.items()]
        rest = uncounted(torch.cat([one.reshape(-1).to(widest) for one in joined]).cpu).double().numpy()
        for one, indices in zip(joined, groups.values(), strict=True):
            whole, rest, start = rest[: one.numel()].reshape(one.shape), rest[one.numel() :], 0
            for index in indices:
                end = start + (shapes[index][0] if shapes[index] else 1)
                host[index], start = whole[start:end] if shapes[index] else whole[start, ...], end
    return host
