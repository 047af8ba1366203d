"""Rows that are still on a device, and the one transfer that brings a sample's to the host."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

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
    waiting = [(p, i, row) for p in sample for i, row in enumerate(p) if isinstance(row, DeviceRow)]
    results = {block: block.result() for block in dict.fromkeys(row.block for *_, row in waiting)}
    host = _fetched([*results.values(), *snapshots])
    rows = {block: block.rows(host[id(result)]) for block, result in results.items()}
    for partial, index, (block, place, times) in waiting:
        partial[index] = rows[block][place] if times == 1 else partials.repeated(rows[block][place], times)
    return [host[id(tensor)] for tensor in snapshots]


def _fetched(tensors: Sequence[Tensor]) -> dict[int, np.ndarray]:
    """Each tensor in float64, by its id. Those of one type and shape are joined in one launch."""
    alike: dict[torch.device, dict[object, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        alike[tensor.device][tensor.dtype, tensor.ndim > 0, tensor.shape[1:]][id(tensor)] = tensor
    host: dict[int, np.ndarray] = {}
    for device, groups in alike.items():
        joined = (list(group.values()) for group in groups.values())
        widest = torch.float32 if device.type == "mps" else torch.float64
        flat = [(torch.cat if own[0].ndim else torch.stack)(own).reshape(-1).to(widest) for own in joined]
        ordered = {key: tensor for group in groups.values() for key, tensor in group.items()}
        ends = np.cumsum([tensor.numel() for tensor in ordered.values()])
        parts = np.split(uncounted(torch.cat(flat).cpu).double().numpy(), ends[:-1])
        host |= {key: part.reshape(tensor.shape) for (key, tensor), part in zip(ordered.items(), parts, strict=True)}
    return host
