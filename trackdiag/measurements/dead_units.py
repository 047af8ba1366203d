"""Dead and dormant units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall
from trackdiag.measurements.base import Sharding, TotalPool, Values
from trackdiag.measurements.nonlinearities import Kind, NonlinearityMeasurement
from trackdiag.measurements.stacking import Deferred, Stacked
from trackdiag.reduce import reducer_for

_DORMANT_BELOW = 0.025  # of the layer's mean activity: the tau of Sokar et al. 2023
_LEAST_INPUTS = 16  # with fewer, a live unit is too often zero for all of them
_LEAST_UNITS = 4  # a tanh or a sigmoid with fewer is a model's output, and no layer of features
_SILENT = 1e-4  # a mean magnitude; GELU and SiLU never reach zero


class DeadUnits(NonlinearityMeasurement):
    """Counts the units of an activation that never fire, or hardly do.

    A unit is a channel after a convolution, and otherwise an index of the last dimension. Its activity is its summed
    magnitude over all of the step's inputs. It is dormant if that is at most 0.025 of the layer's mean (Sokar et al.
    2023, arXiv 2302.12902), and in a ReLU-like layer it is dead if it is zero for each input. An activation or a gate
    that is written as functions is reported under the module that ran before it. Layers that saw under 16 inputs are
    left out. A module that is used at several places reports the worst of them.
    """

    metrics = (
        Metric(
            "dead_units",
            "The share of a ReLU-like layer's units that are zero for every input. Such units pass no gradient.",
            pool="max",
            bounds=(0, 1),
            title="Dead units",
            unit="share of units",
        ),
        Metric(
            "dormant_units",
            "The share of an activation's units whose mean magnitude is at most 0.025 of the layer's.",
            pool="max",
            bounds=(0, 1),
            title="Dormant units",
            unit="share of units",
        ),
    )
    totals: Mapping[str, TotalPool] = {"inputs": "sum", "activity": "sum", "dead": "min", "can_die": "max"}
    kinds = ("relu", "smooth relu", "tanh", "sigmoid", "other")
    pure = True
    _sharding = Sharding("values", by_unit=("activity", "dead"))

    def __init__(self) -> None:
        self._quiet_units = Stacked(_quiet_units)

    def of_activation(self, kind: Kind, call: ModuleCall) -> Values | Deferred:
        values = call.output
        others = [dim for dim in range(values.ndim) if dim != call.channel_dim % values.ndim]
        inputs = values.numel() // values.shape[call.channel_dim]
        can_die = kind in ("relu", "smooth relu")
        if not can_die and values.shape[call.channel_dim] < _LEAST_UNITS:
            return None
        # A sum, since taking the extremes along a dimension is several times slower.
        activity = values.sum(others, dtype=torch.float32) if kind == "relu" else _summed_sizes(values, others)
        if kind != "smooth relu":
            return {"inputs": inputs, "activity": activity, "dead": activity == 0, "can_die": can_die}
        later = self._quiet_units((activity, values.sum(others, dtype=torch.float32)), inputs)
        return Deferred(_of_smooth_units, (later,), inputs)

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        if totals["inputs"] < _LEAST_INPUTS:
            return None
        if np.isnan(totals["activity"]).any():  # NaN compares as false, which would read as no dead unit
            return {"dead_units": np.nan if totals["can_die"] else None, "dormant_units": np.nan}
        dormant = totals["activity"] <= _DORMANT_BELOW * totals["activity"].mean()
        dead = totals["dead"].mean(dtype=np.float32) if totals["can_die"] else None
        return {"dead_units": dead, "dormant_units": dormant.mean(dtype=np.float32)}


def _summed_sizes(values: Tensor, dims: list[int]) -> Tensor:
    """On a device a norm takes one launch and no copy. On the CPU it is ten times slower than these two steps."""
    if values.dtype is not torch.float64 and reducer_for(values.device).stays_on_device:
        return torch.linalg.vector_norm(values, 1, dims, dtype=torch.float32)
    return values.abs().sum(dims, dtype=torch.float32)


def _of_smooth_units(results: Sequence[Any], inputs: int) -> Values:
    return dict(zip(("activity", "dead"), results[0], strict=True), inputs=inputs, can_die=True)


def _quiet_units(inputs: int, activity: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """A quiet unit is dead only on the negative side: small inputs give small outputs of both signs."""
    return activity, (activity <= _SILENT * inputs) & (sums <= -0.999 * activity)
