"""The state of Adam, and the rate and the gradient of each parameter group."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.metrics import Metric
from trackdiag.measurements import subsampling
from trackdiag.measurements.arguments import ParameterStep, WholeStep
from trackdiag.measurements.base import Measurement, TotalPool, Values, Withheld
from trackdiag.measurements.stacking import Deferred, Stacked, added

_LEAST_FLOOR = 1e-37  # with eps=0, an element that has never had a gradient would give 0 / 0
_NO_GRADIENT = Withheld("the optimizer writes over the gradient in its step, and no copy of it was kept")


class Optimizer(Measurement):
    """Reads the second moment of Adam and its kin, and each parameter group's learning rate and gradient norm.

    With v the bias-corrected second moment after the step, an element with sqrt(v) < eps hardly moves (Wortsman et al.
    2023, arXiv 2309.14322). `adam_rms` is sqrt(mean(g^2 / max(v, eps^2))), for the gradient g that the optimizer got
    (Wortsman et al. 2023, arXiv 2304.13013). Groups are numbered through the optimizers, in the order of their first
    steps. Unless you ask for this measurement, it leaves out biases and gains, and estimates a matrix with over 65,536
    values from 16,384 of them.
    """

    metrics = (
        Metric(
            "adam_eps_share",
            "The share of a parameter's elements whose second moment is under Adam's eps. Such elements hardly move.",
            bounds=(0, 1),
            title="Elements under Adam's eps",
            unit="share of elements",
            section="Optimizer",
        ),
        Metric(
            "adam_rms",
            "The size of the gradient, relative to what Adam's second moment expects. Well above 1, that moment is "
            "out of date, and a loss spike may follow.",
            scale="linear",
            bounds=(0, 3),
            title="Gradient over Adam's second moment",
            unit="RMS",
            section="Optimizer",
        ),
        Metric(
            "group_lr",
            "The learning rate of each parameter group.",
            title="Learning rate by group",
            chart="lines",
            section="Optimizer",
        ),
        Metric(
            "group_grad_norm",
            "The norm of each parameter group's gradient, before clipping.",
            scale="log",
            title="Gradient norm by group",
            chart="lines",
            section="Optimizer",
        ),
    )
    totals: Mapping[str, TotalPool] = {"elements": "sum", "under_eps": "sum", "squares": "sum"}
    needs_grad = False
    if_empty = ""
    pure = True

    def __init__(self, exact: bool = True) -> None:
        self._exact, self._least_dims, self._sums = exact, 0 if exact else 2, Stacked(_sums, flat=True)
        self._as_it_is = Stacked(_unchanged)

    def on_step(self, param: ParameterStep) -> Deferred | None:
        if param.value.ndim < self._least_dims:
            return None
        state, group = param.state, param.group
        moment: Any = state.get("max_exp_avg_sq", state.get("exp_avg_sq"))  # AMSGrad divides by the first
        step: Any = state.get("step", group.get("step"))
        is_adam = "betas" in group and isinstance(group.get("eps"), float | numbers.Real)
        if not is_adam or step is None or type(moment) is not Tensor or moment.shape != param.value.shape:
            return None
        is_on_a_device = isinstance(step, Tensor) and not step.is_cpu  # as a fused Adam's is. Reading it would wait.
        step, beta, eps = step if is_on_a_device else float(step), float(group["betas"][1]), group["eps"]
        grad = param.grad
        read = (moment,) if grad is None or grad.is_sparse else (moment, grad)
        pieces, count = subsampling.pieces(read, self._exact)
        sums = [
            self._sums((step, *own), beta, eps) if is_on_a_device else self._sums(own, beta, eps, step)
            for own in pieces
        ]
        found: dict[str, Any] = {"elements": count}
        if count < moment.numel():
            found["adam_eps_share"] = found["adam_rms"] = subsampling.SPACED
        if grad is None:
            found["adam_rms"] = _NO_GRADIENT
        elif grad.is_sparse:  # as a dense one, it would be as large as the embedding
            rows, (correction, floor) = grad.coalesce(), _correction_and_floor(step, beta, eps)
            whole = (rows.values().square() / moment.sparse_mask(rows).values().clamp(min=floor)).sum()
            squares = self._as_it_is([whole * correction * (count / moment.numel())])
            return Deferred(_with_sparse_squares, [*sums, squares], found)
        return Deferred(_with_sums, sums, found)

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        count = float(totals["elements"])
        rms = math.sqrt(float(totals["squares"]) / count) if "squares" in totals else None
        share = math.nan if math.isnan(rms or 0) else float(totals["under_eps"]) / count  # NaN is never under eps
        return {"adam_eps_share": share, "adam_rms": rms}

    def combine(self, step: WholeStep) -> Values:
        norms = {
            number: math.hypot(*own)
            for number, group in step.groups.items()
            if (own := [step.grad_norms[name] for name in group.parameters if name in step.grad_norms])
        }
        return {"group_lr": {number: group.lr for number, group in step.groups.items()}, "group_grad_norm": norms}


def _unchanged(values: Tensor) -> list[Tensor]:
    return [values]


def _with_sums(results: Sequence[Any], found: dict[str, Any]) -> dict[str, Any]:
    return found | dict(zip(("under_eps", "squares"), added(results), strict=False))


def _with_sparse_squares(results: Sequence[Any], found: dict[str, Any]) -> Values:
    return _with_sums(results[:-1], found) | {"squares": results[-1][0]}


def _correction_and_floor(step: Any, beta: float, eps: float) -> tuple[Any, Any]:
    """Adam's bias correction, and what eps squared comes to in the moment as it is stored."""
    correction = 1 - beta**step
    return correction, eps**2 * correction + _LEAST_FLOOR


def _sums(beta: float, eps: float, step: Any, moment: Tensor, grad: Tensor | None = None) -> list[Tensor]:
    correction, floor = _correction_and_floor(step.view(-1, 1) if isinstance(step, Tensor) else step, beta, eps)
    moment = subsampling.widened(moment)
    scratch = torch.lt(moment, floor, out=torch.empty_like(moment))  # booleans are slow to add up
    under = scratch.sum(1)
    if grad is None:
        return [under]
    ratios = torch.div(grad, torch.clamp(moment, min=floor, out=scratch), out=scratch)
    return [under, (ratios.mul_(grad).sum(1, True) * correction).view(-1)]
