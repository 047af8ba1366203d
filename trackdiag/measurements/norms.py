"""What the normalisation layers divide by, and whether a BatchNorm's running statistics fit its batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall
from trackdiag.measurements.base import Estimated, Measurement, Sharding, Values, Withheld
from trackdiag.measurements.norm_layers import Formula, channel_dim, formula_of, is_a_norm
from trackdiag.measurements.stacking import Stacked
from trackdiag.measurements.subsampling import SOME_EXAMPLES, some_examples, widened

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MOSTLY_THIS_BATCH = Withheld(
    "the momentum is over 0.5, so the running means are mostly those of the last batch. In torch, unlike Keras, the "
    "momentum is the weight of the new batch, and is usually 0.1"
)


class Norms(Measurement):
    """Measures LayerNorm, RMSNorm, GroupNorm and BatchNorm layers from their inputs.

    The first three divide by sqrt(v + eps), where v is the variance, or for RMSNorm the mean square. A hand-written
    layer counts if its class's name holds LayerNorm or RMSNorm and its output fits one of those formulas. A BatchNorm
    is measured in training mode, after it has updated its running statistics, and on all that it sees, padding too.
    Unless you ask for this measurement, the first three are estimated from a few examples of a large batch.
    """

    metrics = (
        Metric(
            "norm_scale",
            "What a norm layer divides by, averaged over positions. Gradients that pass through it shrink by as much.",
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

    def on_forward(self, call: ModuleCall) -> Values | Callable[[], Values]:
        if isinstance(call.module, _BATCH_NORMS):
            return _gap(call.padded or call)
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
        norms = formula.norms(grouped := formula.grouped(some))
        means, count = self._means(norms, formula, grouped.shape[-1]), norms.numel() * given.numel() / some.numel()
        is_whole = some.shape == given.shape
        return lambda: {
            name: (mean, count) if is_whole else Estimated(SOME_EXAMPLES, (mean, count))
            for name, mean in zip(("norm_scale", "norm_eps_share"), means(), strict=True)
        }


def _means(norms: Tensor, formula: Formula, size: int) -> tuple[Tensor, Tensor]:
    squares = formula.squared_divisor(norms.flatten(1), size)
    return squares.sqrt().mean(1), (formula.eps / squares).mean(1)


def _gap(call: ModuleCall) -> Values:
    layer: Any = call.module
    if not layer.training or layer.running_mean is None or (given := call.input) is None:
        return None
    if (layer.momentum or 0) > 0.5:
        return dict.fromkeys(("batch_norm_gap", "batch_norm_scale_gap"), _MOSTLY_THIS_BATCH)
    given, others = widened(given).movedim(channel_dim(layer), 1), [0, *range(2, given.ndim)]
    means, running = given.mean(others, keepdim=True), layer.running_var + layer.eps
    ratios = ((given - means).square_().mean(others) + layer.eps) / running
    return {
        "batch_norm_gap": ((means.flatten() - layer.running_mean).square() / running).mean().sqrt(),
        "batch_norm_scale_gap": ratios.log().square().mean().sqrt() / 2,
    }
