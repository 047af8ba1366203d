"""How fast the weights turn, and how far they have moved."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.metrics import Metric
from trackdiag.measurements import subsampling
from trackdiag.measurements.arguments import ParameterStep, Weights, is_dense
from trackdiag.measurements.base import Estimated, Measurement, TotalPool, Values
from trackdiag.measurements.stacking import Deferred, Stacked, added

_MOST_KEPT = 4096  # values of each parameter's first weights
_FROM_LATER_WEIGHTS = Estimated("from the weights at a resume or a resizing, since no earlier ones fit")
_FROM_FIXED_VALUES = Estimated(f"from at most {_MOST_KEPT:,} fixed values of each tensor")


@dataclass
class _Origin:
    """A subsample of a parameter's first weights, and the shard and the size that it was taken from."""

    values: Tensor
    source: list[int]


class Plasticity(Measurement):
    """Follows the direction of the weights, and their distance from where they began.

    With W before a step and W' after it, the angular update is the angle between them. Where a norm follows, only W's
    direction matters, so this angle is the effective learning rate, and it falls as W grows (Lyle et al. 2024, arXiv
    2407.01800). The drift is |W - W0| / |W0|, on at most 4,096 fixed values of each tensor. W0 is the weights at the
    first sample in which the parameter is trained, and is kept in the monitor's state. Unless you ask for this
    measurement, it leaves out biases and gains, and estimates the angle of a matrix with over 65,536 values from
    16,384 of them.
    """

    metrics = (
        Metric(
            "angular_update",
            "The angle by which one step turns a weight matrix. Before a norm, it is the effective learning rate.",
            scale="log",
            title="Angular update",
            unit="radians",
            section="Plasticity",
        ),
        Metric(
            "drift",
            "How far a parameter has moved since the watch began, relative to its first norm. It is left out for a "
            "parameter that began at zero.",
            scale="log",
            title="Drift from the first weights",
            unit="|W - W0| / |W0|",
            section="Plasticity",
        ),
    )
    totals: Mapping[str, TotalPool] = {"moved": "sum", "first": "sum", "products": "sum"}
    needs_previous, needs_grad = "sample", False
    if_empty = ""
    pure = True

    def __init__(self, exact: bool = True) -> None:
        self._exact, self._least_dims = exact, 0 if exact else 2
        self._origins: dict[str, _Origin] = {}
        self._resumed = self._began_late = False
        self._distances, self._products = Stacked(_distances, flat=True), Stacked(_products, flat=True)

    def before_step(self, param: Weights) -> Deferred | None:
        if param.value.ndim < self._least_dims:
            return None
        value, source = param.value, [*param.shard, param.value.numel()]
        now = value if source[-1] <= _MOST_KEPT and is_dense(value) else subsampling.spaced(value, _MOST_KEPT)
        now = now if now.dtype is torch.float32 else now.float()
        origin = self._origins.get(param.name)
        if origin is None or (origin.source != source and not any(param.shard)):
            self._began_late |= origin is not None  # the layer has been resized, or sharded in another way
            origin = self._origins[param.name] = _Origin(now.flatten().clone(), source)
        # A state holds one rank's shards. After a resume, the other ranks have nothing to compare with.
        if origin.source != source or not param.trainable:
            return None
        if origin.values.device != now.device:
            origin.values = origin.values.to(now.device)
        note = None
        if self._began_late:
            note = _FROM_LATER_WEIGHTS
        elif (now is not value and now.numel() < subsampling.count(value)) or (param.shard and self._resumed):
            note = _FROM_FIXED_VALUES
        return Deferred(_of_drift, (self._distances((now, origin.values)),), note)

    def on_step(self, param: ParameterStep) -> Deferred | None:
        if param.value.ndim < 2 or param.pair is None:
            return None
        pieces, count = subsampling.pieces(param.pair, self._exact)
        products = list(map(self._products, pieces))
        note = None if count >= param.value.numel() else subsampling.SPACED
        return Deferred(_of_angle, products, note)

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        found = {}
        if "moved" in totals and (first := float(totals["first"])) != 0:
            found["drift"] = math.sqrt(float(totals["moved"]) / first)
        if "products" in totals and totals["products"][0] != 0:
            weights, along, _, step = totals["products"].tolist()
            found["angular_update"] = math.atan2(math.sqrt(abs(weights * step - along * along)), weights + along)
        return found

    def state_dict(self) -> dict[str, Any]:
        origins = {
            name: [origin.source, base64.b64encode(origin.values.cpu().numpy().astype("<f4").tobytes()).decode()]
            for name, origin in self._origins.items()
        }
        return {"origins": origins, "began_late": self._began_late} if origins else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumed, self._began_late = True, state.get("began_late", True)
        self._origins = {
            name: _Origin(torch.tensor(np.frombuffer(base64.b64decode(text), "<f4"), device="cpu"), list(source))
            for name, (source, text) in state.get("origins", {}).items()
        }


def _of_drift(results: Sequence[Any], note: Estimated | None) -> Values:
    return dict(zip(("moved", "first"), results[0], strict=True), drift=note)


def _of_angle(results: Sequence[Any], note: Estimated | None) -> Values:
    return {"products": added(results)[0], "angular_update": note}


def _distances(now: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    return (now - first).square_().sum(1), first.square().sum(1)


def _products(before: Tensor, after: Tensor) -> tuple[Tensor]:
    """An angle from a cosine would lose all that is under 3e-4 in float32, so it comes from the step itself."""
    both = before.new_empty((2, *before.shape), dtype=torch.float32 if before.is_mps else torch.float64)
    weights, step = both.unbind()
    torch.sub(after, weights.copy_(before), out=step)
    rows = both.transpose(0, 1)
    return (torch.bmm(rows, rows.mT).flatten(1),)
