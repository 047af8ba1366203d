"""What the normalisation layers divide by, and whether a BatchNorm's running statistics fit its batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall, Place
from trackdiag.measurements.base import Estimated, Measurement, Sharding, Values, Withheld
from trackdiag.measurements.norm_layers import Formula, channel_dim, dyt_alpha, formula_of, is_a_norm, is_named_as_dyt
from trackdiag.measurements.stacking import Deferred, Stacked
from trackdiag.measurements.subsampling import SOME_EXAMPLES, some_examples, widened
from trackdiag.observer.attributes import stored

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SATURATED = math.atanh(0.99)
_ROUGH_EPS = "to within the rounding of the output, for a hand-written layer that has no `eps` attribute"
_MOSTLY_THIS_BATCH = Withheld(
    "the momentum is over 0.5, so the running means are mostly those of the last batch. In torch, unlike Keras, the "
    "momentum is the weight of the new batch, and is usually 0.1"
)


class Norms(Measurement):
    """Measures LayerNorm, RMSNorm, GroupNorm, BatchNorm and DyT layers from their inputs.

    They divide by sqrt(v + eps), where v is the variance, or for RMSNorm the mean square. A hand-written
    layer counts if its class's name holds LayerNorm or RMSNorm and its output fits one of those formulas. A BatchNorm
    is measured in training mode, after it has updated its running statistics, and on all that it sees, padding too.
    Unless you ask for this measurement, the first three are estimated from a few examples of a large batch.
    DyT computes tanh(alpha * x), so what it divides by is 1 / alpha.
    """

    metrics = (
        Metric(
            "norm_scale",
            "What a norm layer divides by, averaged over positions, or over a BatchNorm's channels. Gradients that "
            "pass through it shrink by as much.",
            scale="log",
            title="What each norm divides by",
            unit="sqrt(v + eps)",
            section="Norms and blocks",
        ),
        Metric(
            "norm_eps_share",
            "The mean of eps / (v + eps) in a norm layer. Near 1, the layer no longer normalises.",
            bounds=(0, 1),
            title="Share of eps in each norm",
            unit="eps / (v + eps)",
            section="Norms and blocks",
        ),
        Metric(
            "dyt_saturation",
            "The share of a DyT layer's inputs whose tanh is beyond 0.99 in size. Almost no gradient passes those.",
            bounds=(0, 1),
            title="Saturated inputs of each DyT",
            unit="share",
            section="Norms and blocks",
        ),
        Metric(
            "batch_norm_gap",
            "How far a batch's means are from a BatchNorm's running means, as an RMS over channels. When it is large, "
            "evaluation differs from training.",
            scale="log",
            title="BatchNorm: batch against running mean",
            unit="running stds",
            section="Norms and blocks",
        ),
        Metric(
            "batch_norm_scale_gap",
            "The same for the standard deviations, as the RMS over channels of the log of the batch's over the running "
            "one. At 0.7, evaluation scales a channel by half or twice as much as training does.",
            scale="log",
            title="BatchNorm: batch against running std",
            unit="|log ratio|",
            section="Norms and blocks",
        ),
    )
    if_empty = ""
    pure = True
    _sharding = Sharding("values")

    def __init__(self, exact: bool = True) -> None:
        self._exact, self._means = exact, Stacked(_means)

    def _applies_to(self, place: Place) -> bool:
        return isinstance(place.module, _BATCH_NORMS) or is_a_norm(place.module) or is_named_as_dyt(place.module)

    def on_forward(self, call: ModuleCall) -> Values | Deferred:
        if isinstance(call.module, _BATCH_NORMS):
            return _of_a_batch_norm(call.padded or call)
        if (alpha := dyt_alpha(call.module)) is not None and call.is_dense and call.input is not None:
            return _of_dyt(widened(alpha.detach()).abs().reshape(()), call.input)
        if not is_a_norm(call.module) or not call.is_dense:
            return None
        formula = formula_of(call)
        if formula is None:
            why = Withheld(
                f"{type(call.module).__name__} is named as a norm, but its output fits neither LayerNorm nor RMSNorm"
            )
            return {"norm_scale": why, "norm_eps_share": why}
        # A norm over several dimensions mixes the positions, so the padding is a part of what it divides by.
        call = call.padded or call if formula.groups or formula.dim < -1 else call
        if (given := call.input) is None:
            return None
        some = given if self._exact or given.ndim == -formula.dim else some_examples(call, given)
        spreads = formula.spreads(grouped := formula.grouped(some))
        means, count = self._means([spreads], formula, size := grouped.shape[-1]), given.numel() / size
        how = None if some is given or some.shape == given.shape else SOME_EXAMPLES
        return Deferred(_weighted, (means,), count, how, _ROUGH_EPS if formula.is_rough else how)


def _weighted(results: Sequence[Any], count: float, *hows: str | None) -> Values:
    return {
        name: (mean, count) if how is None else Estimated(how, (mean, count))
        for name, mean, how in zip(("norm_scale", "norm_eps_share"), results[0], hows, strict=True)
    }


def _means(formula: Formula, size: int, spreads: Tensor) -> tuple[Tensor, Tensor]:
    squares = formula.squared_divisor(spreads.flatten(1), size)
    return squares.sqrt().mean(1), (formula.eps / squares).mean(1)


def _of_dyt(alpha: Tensor, given: Tensor) -> Values:
    is_saturated = widened(given).abs() * alpha > _SATURATED
    return {"norm_scale": 1 / alpha, "dyt_saturation": (is_saturated.sum() / given.numel(), given.numel())}


def _of_a_batch_norm(call: ModuleCall) -> Values:
    layer: Any = call.module
    if not layer.training or (given := call.input) is None:
        return None
    given, others = widened(given).movedim(channel_dim(layer), 1), [0, *range(2, given.ndim)]
    means = given.mean(others, keepdim=True)
    squares = (given - means).square_().mean(others) + layer.eps
    own = {"norm_scale": squares.sqrt().mean(), "norm_eps_share": (layer.eps / squares).mean()}
    mean, variance = stored(layer, "running_mean"), stored(layer, "running_var")
    if mean is None or variance is None:
        return own
    if (layer.momentum or 0) > 0.5:
        return {**own, **dict.fromkeys(("batch_norm_gap", "batch_norm_scale_gap"), _MOSTLY_THIS_BATCH)}
    running = variance + layer.eps
    return own | {
        "batch_norm_gap": ((means.flatten() - mean).square() / running).mean().sqrt(),
        "batch_norm_scale_gap": (squares / running).log().square().mean().sqrt() / 2,
    }
