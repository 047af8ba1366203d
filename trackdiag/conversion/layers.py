"""Builds a norm layer of any kind, for features along the last dimension or for channels along dimension 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

KINDS = ("layer", "rms", "group", "batch")
DEFAULT_EPS = 1e-5
_MOST_GROUPS, _LEAST_IN_A_GROUP = 32, 8


class ChannelLayerNorm(nn.LayerNorm):
    """A LayerNorm over the channels of each position, as in ConvNeXt."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1).contiguous()  # the model may call `view` next


class ChannelRMSNorm(nn.RMSNorm):
    """An RMSNorm over the channels of each position."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1).contiguous()


class ChannelBatchNorm(nn.BatchNorm1d):
    """A BatchNorm for channels that have any number of dimensions after them."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class FeatureBatchNorm(nn.BatchNorm1d):
    """A BatchNorm of the last dimension's features, over all examples and positions."""

    channel_dim = -1  # for the measurements

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(-1, self.num_features)).reshape(input.shape)


class FeatureGroupNorm(nn.GroupNorm):
    """A GroupNorm of the last dimension's features, at each position on its own."""

    channel_dim = -1

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(-1, self.num_channels)).reshape(input.shape)


@dataclass(frozen=True)
class Layout:
    """Where a norm finds the units that it scales.

    Attributes:
        shape: The number of units, or a LayerNorm's whole `normalized_shape`.
        channels_first: Whether they are dimension 1, and not the last.
        spatial: How many dimensions follow the channels, if that is known.
    """

    shape: tuple[int, ...]
    channels_first: bool = False
    spatial: int | None = None


def groups_for(units: int) -> int:
    """Up to 32 groups, as Wu and He (2018) use, of at least 8 units each.

    >>> [groups_for(units) for units in (6, 16, 48, 97, 512)]
    [1, 2, 6, 1, 32]
    """
    return max((g for g in range(1, _MOST_GROUPS + 1) if units % g == 0 and units // g >= _LEAST_IN_A_GROUP), default=1)


def new_norm(
    kind: str, layout: Layout, *, affine: bool = True, bias: bool = True, eps: float = DEFAULT_EPS, **factory: Any
) -> nn.Module:
    """A fresh norm. `factory` holds its device and dtype."""
    units, first = layout.shape[0], layout.channels_first
    if kind == "layer":
        return (ChannelLayerNorm if first else nn.LayerNorm)(list(layout.shape), eps, affine, bias, **factory)
    if kind == "rms":
        return (ChannelRMSNorm if first else nn.RMSNorm)(list(layout.shape), eps, affine, **factory)
    if kind == "group":
        return (nn.GroupNorm if first else FeatureGroupNorm)(groups_for(units), units, eps, affine, **factory)
    by_rank: dict[int | None, Any] = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
    batch_norm = by_rank.get(layout.spatial, ChannelBatchNorm) if first else FeatureBatchNorm
    return batch_norm(units, eps, affine=affine, **factory)
