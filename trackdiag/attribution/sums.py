"""Saliency's running sums over chunks of a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def in_float64(values: Tensor) -> Tensor:
    """On the host, if its device has no float64."""
    return (values.cpu() if values.is_mps else values).double()


@dataclass
class Sums:
    """Running sums over the real (not padded) examples, for each feature of one input."""

    shape: tuple[int, ...]
    count: Any = 0.0
    score: Any = 0.0
    error: Any = 0.0  # the variance of `score` over projections
    origin: Any = None  # moments are taken about the first example, so that a large mean costs no precision
    first: Any = 0.0  # the sum of the inputs' distances from `origin`
    second: Any = 0.0  # the sum of their squares
    tokens: bool = False  # whether the input is token ids, which are scored through their embeddings

    def add_inputs(self, values: Tensor, real: Tensor) -> None:
        values = in_float64(values.detach())
        if self.origin is None:
            self.origin = values[0].nan_to_num(0, 0, 0).clone()
        centred = torch.where(real[..., None] if self.tokens else real, values - self.origin, 0)
        self.count += real.sum(0).double()
        self.first += centred.sum(0)
        self.second += centred.square().sum(0)

    def scores(self, pooled: bool, scaled: bool) -> tuple[np.ndarray, np.ndarray]:
        def total(sums: Tensor) -> Tensor:
            return sums.reshape(-1, self.shape[-1]).sum(0) if pooled else sums

        count = total(self.count).clamp(min=1)
        factor = 1 / count
        if scaled and self.tokens:  # a position's variance is its embedding's, averaged over the width
            factor *= (self.second / count[..., None] - (self.first / count[..., None]) ** 2).mean(-1).clamp(min=0)
        elif scaled:
            shift = self.origin - self.origin.reshape(-1, self.shape[-1])[0] if pooled else 0
            first = total(self.first + self.count * shift) / count
            second = total(self.second + 2 * shift * self.first + self.count * shift**2) / count
            factor *= (second - first**2).clamp(min=0)
        values, spread = total(self.score) * factor, total(self.error).sqrt() * factor
        return values.cpu().numpy().reshape(-1), spread.cpu().numpy().reshape(-1)
