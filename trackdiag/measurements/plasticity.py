"""How fast the weights turn, and how far they have moved."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.metrics import Metric
from trackdiag.measurements import subsampling
from trackdiag.measurements.arguments import ParameterStep, Weights
from trackdiag.measurements.base import Estimated, Measurement, TotalPool, Values

_MOST_KEPT = 4096  # values of each parameter's first weights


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
    measurement, the angle of a tensor with over 131,072 values is estimated from 32,768 of them.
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
    totals: Mapping[str, TotalPool] = {"moved": "sum", "products": "sum"}
    needs_previous, needs_grad = "sample", False
    if_empty = ""
    pure = True

    def __init__(self, exact: bool = True) -> None:
        self._exact = exact
        self._origins: dict[str, _Origin] = {}
        self._began_late = False

    def before_step(self, param: Weights) -> Values:
        values, source = subsampling.flat(param.value), [*param.shard, param.value.numel()]
        now = subsampling.spaced(values, _MOST_KEPT).float()
        origin = self._origins.get(param.name)
        if origin is None or (origin.source != source and not param.shard):  # a layer may be replaced by a wider one
            origin = self._origins[param.name] = _Origin(now.clone(), source)
        # A state holds one rank's shards. After a resume, the other ranks have nothing to compare with.
        if origin.source != source or not param.trainable:
            return None
        first = origin.values = origin.values.to(now.device)
        both = torch.stack([now - first, first])
        found: dict[str, Any] = {"moved": (both * both).sum(1)}
        if self._began_late:
            found["drift"] = Estimated("from the weights at the resume, since the earlier run kept no first ones")
        elif len(now) < len(values) or param.shard:
            found["drift"] = Estimated(f"from at most {_MOST_KEPT:,} fixed values of each tensor or shard")
        return found

    def on_step(self, param: ParameterStep) -> Values:
        if param.value.ndim < 2 or param.pair is None:
            return None
        products, count = [], 0
        # An angle from a cosine would lose all that is under 3e-4 in float32, so it comes from the step itself.
        for before, after in subsampling.pieces(param.pair, self._exact):
            both = torch.stack([before, after.to(before.dtype)]).to(torch.float32 if before.is_mps else torch.float64)
            weights, step = both[0], both[1].sub_(both[0])
            products.append(torch.stack([weights @ weights, weights @ step, step @ step]))
            count += len(before)
        total = products[0] if len(products) == 1 else torch.stack(products).sum(0)
        if count >= param.value.numel():
            return {"products": total}
        return {"products": total, "angular_update": Estimated("from evenly spaced values of each large tensor")}

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        found = {}
        if "moved" in totals and totals["moved"][1] != 0:
            found["drift"] = math.sqrt(totals["moved"][0] / totals["moved"][1])
        if "products" in totals and totals["products"][0] != 0:
            weights, along, step = totals["products"].tolist()
            found["angular_update"] = math.atan2(math.sqrt(abs(weights * step - along * along)), weights + along)
        return found

    def state_dict(self) -> dict[str, Any]:
        origins = {
            name: [origin.source, base64.b64encode(origin.values.cpu().numpy().astype("<f4").tobytes()).decode()]
            for name, origin in self._origins.items()
        }
        return {"origins": origins, "began_late": self._began_late} if origins else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._began_late = state.get("began_late", True)
        self._origins = {
            name: _Origin(torch.tensor(np.frombuffer(base64.b64decode(text), "<f4"), device="cpu"), list(source))
            for name, (source, text) in state.get("origins", {}).items()
        }
