"""The size of the whole model's weights."""

from __future__ import annotations

import math
from collections.abc import Mapping

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import Weights, WholeStep
from trackdiag.measurements.base import Measurement, TotalPool, Values
from trackdiag.measurements.subsampling import sum_of_squares


class ParamNorm(Measurement):
    """Takes the norm of all trainable parameters together, before any optimizer's step.

    A parameter that `include` or `exclude` leaves out counts if an optimizer holds it, so a target network does not.
    """

    metrics = (
        Metric(
            "global/param_norm",
            "The L2 norm of all trainable parameters, before the step.",
            title="Norm of the parameters",
            section="Plasticity",
        ),
    )
    totals: Mapping[str, TotalPool] = {"squares": "sum"}
    needs_every_parameter = True
    if_empty = ""
    pure = True

    def before_step(self, param: Weights) -> Values:
        return {"squares": sum_of_squares(param.value)} if param.trainable else None

    def combine(self, step: WholeStep) -> Values:
        return {"global/param_norm": math.sqrt(sum(own["squares"] for _, own in step.totals))} if step.totals else None
