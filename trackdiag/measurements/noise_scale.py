"""The gradient noise scale: the batch size at which a gradient's noise is as large as its signal."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall, WholeStep, is_dense
from trackdiag.measurements.base import Measurement, TotalPool, Values, Withheld
from trackdiag.measurements.norm_layers import formula_of, is_a_norm
from trackdiag.measurements.subsampling import sum_of_squares

_KEY = "global/noise_scale"
_DECAY = 0.8  # of the averages, at each sample
# The signal's standard error over the noise in a whole batch, if that noise is spread over 32 or more directions.
_RELATIVE_ERROR = math.sqrt(2 / 32)


class _TwoSizes(NamedTuple):
    """The mean squared norm of the gradient at a small batch size, and at a large one."""

    small: float
    small_batch: float
    large: float
    large_batch: float


class NoiseScale(Measurement):
    """Estimates the gradient noise scale from the gradient's norm at two batch sizes.

    With mean squared norms S at batch size b and L at batch size B, the signal is (B L - b S) / (B - b), and the noise
    is (S - L) / (1 / b - 1 / B) (McCandlish et al. 2018, arXiv 1812.06162). S comes from the micro-batches and DDP's
    ranks, which are taken to be equal shares of the batch. Without those it comes from each example's gradient for the
    gains of the norm layers (Gray et al. 2024, arXiv 2411.00999). Noise and signal are averaged apart over the last
    five samples or so, and their ratio is withheld until the signal is two standard errors above zero.
    """

    metrics = (
        Metric(
            _KEY,
            "The batch size, in examples, at which the gradient's noise equals its signal. Batches that are much "
            "larger waste computation, and much smaller ones waste steps.",
            scale="log",
            title="Gradient noise scale",
            unit="examples",
            section="Optimizer",
        ),
    )
    totals: Mapping[str, TotalPool] = {
        "batch": "mean",
        **dict.fromkeys(("calls", "passes", "pass_squares", "examples", "example_squares", "gain_gradient"), "sum"),
    }
    if_empty = "it needs gradient accumulation, several ranks under DDP, or a LayerNorm, RMSNorm or GroupNorm layer"
    pure = True

    def __init__(self) -> None:
        self._sums = dict.fromkeys(("noise", "signal", "variance"), 0.0)

    def on_forward(self, call: ModuleCall) -> Values:
        """The batch size, as the layers with weights see it."""
        whole = call.padded or call
        if not whole.is_dense or whole.output.ndim < 2 or next(call.module.parameters(), None) is None:
            return None
        return {"batch": whole.output.shape[_batch_dim(whole)], "calls": 1}

    def on_gradient(self, name: str, grad: Tensor) -> Values:
        return {"passes": 1, "pass_squares": sum_of_squares(grad)}

    def wants_gradient(self, call: ModuleCall) -> bool:
        return is_a_norm(call.module) and call.is_dense and call.output.ndim > 1 and formula_of(call) is not None

    def on_backward(self, call: ModuleCall, grad: Tensor) -> Values:
        formula, given = formula_of(call), call.input
        if formula is None or given is None or not is_dense(grad) or given.shape != grad.shape:
            return None
        if call.padded is not None and (call.lengths is None or formula.groups or formula.dim < -1):
            return None
        products = formula.normalised(formula.grouped(given)) * formula.grouped(grad)
        if formula.groups:
            each = products.reshape(len(given), given.shape[1], -1).sum(2)
        elif call.lengths is not None:
            parts = products.split(call.lengths, call.token_dim - (formula.dim == 1))
            each = torch.stack([part.flatten(0, -2).sum(0) for part in parts])
        elif products.ndim > 1:
            products = products.movedim(_batch_dim(call), 0)
            each = products.reshape(len(products), -1, products.shape[-1]).sum(1)
        else:
            return None
        return {"examples": len(each), "example_squares": sum_of_squares(each), "gain_gradient": each.sum(0)}

    def combine(self, step: WholeStep) -> Values:
        sizes = [float(totals["batch"]) for _, totals in step.totals if "batch" in totals]
        if step.lags or not sizes:
            return None
        found = _of_passes(step, statistics.mode(sizes)) or _of_gains(step, statistics.mode(sizes))
        if found is None or not 0 < found.small < math.inf or not math.isfinite(found.large):
            return None
        # As shares of this sample's S, or the large gradients of the first steps would outweigh all later ones.
        small, large, b, big = 1.0, found.large / found.small, found.small_batch, found.large_batch
        noise, signal = (small - large) / (1 / b - 1 / big), (big * large - b * small) / (big - b)
        sums = self._sums = {
            "noise": _DECAY * self._sums["noise"] + noise,
            "signal": _DECAY * self._sums["signal"] + signal,
            "variance": _DECAY**2 * self._sums["variance"] + (_RELATIVE_ERROR * noise / big) ** 2 * big / (big - b),
        }
        if sums["signal"] <= 2 * math.sqrt(sums["variance"]):
            return {
                _KEY: Withheld("the gradient's signal is lost in its noise, so the scale is well above the batch size")
            }
        return {_KEY: max(0.0, sums["noise"] / sums["signal"])}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums |= state


def _batch_dim(call: ModuleCall) -> int:
    """1 for a sequence in or near one of torch's layers that has batch_first=False."""
    if call.output.ndim != 3:
        return 0
    for holder in (call.module, *reversed(call.parents)):
        for module in holder.modules():
            if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
                return 0 if module.batch_first else 1
    return 0


def _of_passes(step: WholeStep, batch: float) -> _TwoSizes | None:
    own = {name: totals for name, totals in step.totals if "passes" in totals and name in step.grad_norms}
    passes = max((float(totals["passes"]) for totals in own.values()), default=0)
    forward_passes = max(float(totals.get("calls", 0)) for _, totals in step.totals)
    if not 2 <= passes <= forward_passes or step.ranks is None:  # two losses on one batch are not two micro-batches
        return None
    # Each rank adds up its passes, and the ranks are averaged.
    small = sum(float(totals["pass_squares"]) for totals in own.values()) * passes / step.ranks**2
    large = sum(step.grad_norms[name] ** 2 for name in own)
    return _TwoSizes(small, batch, large, passes * batch)


def _of_gains(step: WholeStep, batch: float) -> _TwoSizes | None:
    layers = [totals for _, totals in step.totals if "examples" in totals and totals.get("batch") == batch]
    examples = max((float(totals["examples"]) for totals in layers), default=0)
    if examples < 2:
        return None
    small = examples * sum(float(totals["example_squares"]) for totals in layers)
    large = sum(float((totals["gain_gradient"] ** 2).sum()) for totals in layers)
    return _TwoSizes(small, 1, large, examples)
