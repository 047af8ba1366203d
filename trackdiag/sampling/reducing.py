"""Reduces named tensors to partial statistics, out of sight of autograd and autocast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trackdiag.observer import shards, torch_private
from trackdiag.reduce import Partial, reduce, snapshot

MOST_SUMMED = 1 << 18  # values in a tensor whose terms go to rank 0 to be added up


class PieceRows(list[Any]):
    """The rows of this rank's piece of a DTensor. Statistics do not add up, so a term of a sum keeps its values."""

    def __init__(self, rows: Partial, tensor: Tensor) -> None:
        super().__init__(rows)
        self.piece, values = shards.piece_of(tensor), shards.local(tensor)
        self.values = snapshot(values) if self.piece.term and values.numel() <= MOST_SUMMED else None


def reduce_named(tensors: Mapping[str, Any], histograms: bool) -> dict[str, Partial]:
    if not tensors:
        return {}
    with torch_private.unobserved():
        if shards.are_ordinary(tensors.values()):
            return dict(zip(tensors, reduce(list(tensors.values()), histograms), strict=True))
        reduced = reduce([shards.local(tensor) for tensor in tensors.values()], histograms)
        return {
            name: PieceRows(rows, tensor) if shards.is_sharded(tensor) else rows
            for (name, tensor), rows in zip(tensors.items(), reduced, strict=True)
        }
