"""How much each block changes its input, and whether a few channels dominate its output."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall, Place
from trackdiag.measurements.base import Estimated, Measurement, TotalPool, Values
from trackdiag.measurements.stacking import Deferred, Stacked
from trackdiag.measurements.subsampling import SOME_EXAMPLES, some_examples, sum_of_squares, widened
from trackdiag.observer.attributes import stored

_STACKS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Blocks(Measurement):
    """Compares each block's output with its input.

    A block is a module with layers of its own, which is an item of an `nn.Sequential` or `nn.ModuleList` or a child of
    the model, and whose first input has its output's shape. A block that writes over its input is left out.
    Unless you ask for `norms`, both ratios are estimated from a few examples of a large batch.
    """

    metrics = (
        Metric(
            "branch_ratio",
            "The size of what a block adds to its input, relative to that input. Near 0, the block does nothing.",
            scale="log",
            title="What each block adds",
            unit="|out - in| / |in|",
            section="Norms and blocks",
        ),
        Metric(
            "outlier_ratio",
            "The RMS of the largest channel in a block's output, over that of the median channel. Pretrained language "
            "models reach hundreds, which makes them hard to quantise.",
            scale="log",
            title="Outlier channels",
            unit="largest / median RMS",
            section="Norms and blocks",
        ),
    )
    totals: Mapping[str, TotalPool] = {"added": "sum", "given": "sum", "channels": "sum"}
    if_empty = ""
    pure = True

    def __init__(self, exact: bool = True) -> None:
        self._exact, self._sums = exact, Stacked(_sums, copies=True)

    def _applies_to(self, place: Place) -> bool:
        return _is_a_block(place)

    def on_forward(self, call: ModuleCall) -> Deferred | None:
        if not (_is_a_block(call) and call.is_dense and call.output.ndim > 1):
            return None
        given, whole = call.input, call.padded or call
        if given is None or whole.input is None or whole.input.shape != whole.output.shape:
            return None
        first = next(call.module.children())
        if stored(first, "inplace") or whole.input.data_ptr() == whole.output.data_ptr():
            return None
        given, output = (own if self._exact else some_examples(call, own) for own in (given, call.output))
        sums = self._sums((given, output), call.channel_dim % output.ndim)
        note = None if output.shape == call.output.shape else Estimated(SOME_EXAMPLES)
        return Deferred(_named, (sums,), note)

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        rms = np.sort(np.sqrt(totals["channels"]), axis=None)  # NaN comes last. `np.median` takes ten times as long
        median = (rms[(rms.size - 1) // 2] + rms[rms.size // 2]) / 2 if not math.isnan(rms[-1]) else math.nan
        return {
            "branch_ratio": None if totals["given"] == 0 else np.sqrt(totals["added"] / totals["given"]),
            "outlier_ratio": None if median == 0 or rms.size < 2 else rms[-1] / median,
        }


def _named(results: Sequence[Any], note: Estimated | None) -> Values:
    return dict(zip(("added", "given", "channels"), results[0], strict=True), branch_ratio=note, outlier_ratio=note)


def _sums(channel_dim: int, given: Tensor, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    output = widened(output)
    others = [dim for dim in range(1, output.ndim) if dim != channel_dim + 1]
    return _squares_of_each(output - given), _squares_of_each(given), (output * output).sum(others)


def _squares_of_each(stack: Tensor) -> Tensor:
    if len(stack) == 1:  # it may be too large to square whole
        return sum_of_squares(stack)[None]
    return widened(stack).square().flatten(1).sum(1)


def _is_a_block(call: ModuleCall | Place) -> bool:
    module, parents = call.module, call.parents
    if not (len(parents) == 1 or isinstance(parents[-1], _STACKS)) or next(module.children(), None) is None:
        return False
    if isinstance(module, nn.MultiheadAttention) or stored(module, "base_layer") is not None or "experts" in call.name:
        return False
    return not isinstance(module, _STACKS) or any(next(own.children(), None) is None for own in module.children())
