"""Matches a mask to the dimensions of an output, and takes the real positions out of it."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from trackdiag.sampling.padding.masks import Mask

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Whole(enum.Enum):
    """Why every value of an output counts."""

    NO_PADDING = enum.auto()  # or it has no dimension of positions
    UNMATCHED = enum.auto()  # it may hold padding, but where cannot be told


NO_PADDING, UNMATCHED = Whole.NO_PADDING, Whole.UNMATCHED  # an enum's own attributes are slow to read


@dataclass(eq=False)
class Selection:
    """The real positions of the outputs that have one layout."""

    real: np.ndarray  # (examples, positions)
    dims: tuple[int, ...]  # of the examples and of the positions, or the one that holds both
    _on_device: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def token_dim(self) -> int:
        """Where the positions are in what `take` returns."""
        return max(self.dims)

    @functools.cached_property
    def lengths(self) -> tuple[int, ...] | None:
        return tuple(self.real.sum(1).tolist()) if len(self.dims) == 2 else None

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._on_device:  # found on the host, since indexing by a boolean waits for the device
            mask, index = (torch.from_numpy(part) for part in (self.real, np.stack(self.real.nonzero())))
            self._on_device[device] = mask.to(device, non_blocking=True), index.to(device, non_blocking=True)
        return self._on_device[device]

    def mask(self, device: torch.device) -> Tensor:
        return self._tensors(device)[0]

    def take(self, tensor: Tensor) -> Tensor:
        """The examples' real positions, end to end, as a batch of one."""
        examples, positions = self._tensors(tensor.device)[1]
        if len(self.dims) == 1:
            return tensor.detach().index_select(0, positions)
        return tensor.detach().movedim(self.dims, (0, 1))[examples, positions][None].movedim(1, self.token_dim)


def taken(selection: Selection | Whole | None, tensor: Tensor) -> Tensor:
    return selection.take(tensor) if isinstance(selection, Selection) else tensor


class Layouts:
    """Tells from an output's shape where one mask's positions are in it. Where two readings fit, it does not guess."""

    def __init__(self, mask: Mask) -> None:
        assert mask.real is not None
        self._mask, self._real = mask, mask.real
        self._made: dict[tuple[str, tuple[int, ...]], Selection] = {}

    def match(
        self, shape: tuple[int, ...], module: nn.Module | None, batch_first: bool | None, channel_dim: int
    ) -> Selection | Whole:
        """`batch_first` is None if the model mixes the two orders."""
        examples, length = self._real.shape
        if not shape:
            return NO_PADDING
        if len(shape) > 2 and (found := self._in_two_dims(shape, module, batch_first, channel_dim)) is not None:
            return found
        if shape[0] == examples * length and length not in shape[1:-1]:
            if batch_first is None and 1 not in (examples, length):
                return UNMATCHED
            return self._selection("flat" if batch_first else "flat by position", (0,))
        if len(shape) == 2 and shape[0] == length and isinstance(module, nn.Embedding):
            return UNMATCHED if examples == length else self._selection("shared", (0,))
        is_a_vector_each = shape[0] == examples and all(size == 1 for size in shape[1:-1])
        if is_a_vector_each and (len(shape) == 1 or shape[-1] != length or isinstance(module, nn.Linear)):
            return NO_PADDING
        return UNMATCHED

    def _in_two_dims(
        self, shape: tuple[int, ...], module: nn.Module | None, batch_first: bool | None, channel_dim: int
    ) -> Selection | Whole | None:
        examples, length = self._real.shape
        last = len(shape) - 1
        readings = [(0, dim) for dim in range(1, last) if shape[dim] == length and shape[0] in (1, examples)]
        if shape[0] == length and shape[1] in (1, examples):
            readings.append((1, 0))
        if {*readings} == {(0, 1), (1, 0)} and batch_first is not None:
            readings = [(0, 1) if batch_first else (1, 0)]
        if shape[last] == length:
            if last == 2 and channel_dim == 1 and shape[0] == examples:
                readings = [(0, last)] if isinstance(module, CONVOLUTIONS) else [*readings, (0, last)]
            elif readings and (last > 2 or isinstance(module, nn.Softmax)):  # attention weights, of queries by keys
                return UNMATCHED
        if len(readings) != 1:
            return UNMATCHED if readings else None
        return self._selection("each" if shape[readings[0][0]] == examples else "shared", readings[0])

    def _selection(self, kind: str, dims: tuple[int, ...]) -> Selection | Whole:
        if not self._mask.has_padding and dims != (1, 0):  # that one is put batch first with or without padding
            return NO_PADDING
        if (kind, dims) not in self._made:
            real = self._real.T if kind == "flat by position" else self._real
            # What all examples share, such as a position embedding, is real wherever one of them is.
            real = real if kind == "each" else real.max(0, keepdims=True) if kind == "shared" else real.reshape(1, -1)
            self._made[kind, dims] = Selection(real, dims)
        return self._made[kind, dims]
