"""The rank of the features that each output layer reads."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall, Place, WholeStep
from trackdiag.measurements.base import Estimated, Measurement, TotalPool, Values
from trackdiag.measurements.norm_layers import is_a_norm
from trackdiag.observer import autograd, nested, torch_private
from trackdiag.reduce.spectrum import singular_values

_MOST_ROWS, _MOST_COLUMNS = 256, 4096
_FEW_COLUMNS = 16  # that show the type which the features were rounded to
_FEW_ROWS = 16  # of each further call, once a layer's calls in a step have given the most
_SOME_COLUMNS = Estimated(f"from at most {_MOST_COLUMNS:,} of a wider layer's features")

_ABOVE_ROUNDING = "without the directions that are too weak to tell from the rounding of 16-bit features"


class FeatureRank(Measurement):
    """Counts the directions that the input of each output layer uses.

    The rank is the fewest singular values that make 99% of their sum (Kumar et al. 2021, arXiv 2010.14498). It is of at
    most 256 evenly spaced inputs, from all micro-batches and ranks together. An output layer is an `nn.Linear` whose
    output reaches no other layer with parameters, such as a classifier, an actor's head or a critic's.
    In a pipeline, the last such layer of each stage counts too. Singular values that the rounding of bfloat16 or
    float16 could have made are left out.
    """

    metrics = (
        Metric(
            "feature_rank",
            "The number of directions that make up 99% of an output layer's input. When it falls, the network can "
            "tell fewer inputs apart.",
            scale="linear",
            title="Feature rank",
            unit="singular values",
            chart="lines",
            section="Plasticity",
        ),
        Metric(
            "feature_rank_limit",
            "The most that `feature_rank` could be: the layer's width or the number of inputs, whichever is smaller.",
            scale="linear",
            title="Highest possible feature rank",
            unit="singular values",
            chart="none",
            section="Plasticity",
        ),
    )
    totals: Mapping[str, TotalPool] = {"features": "rows", "rounding": "max"}
    if_empty = ""
    pure = True

    def __init__(self) -> None:
        self._hidden: set[str] = set()  # the layers whose output has been seen to reach another
        self._held: Counter[str] = Counter()
        self._dtypes: set[torch.dtype] = set()  # of this step's outputs, whose rounding a wider type inherits

    def _applies_to(self, place: Place) -> bool:
        is_a_layer = isinstance(place.module, nn.Linear) or _has_parameters(place.module)
        return is_a_layer or place.dtype is not torch.float32  # whose rounding is far too fine to change a rank

    def _is_idle(self, place: Place) -> bool:
        if self._held or place.dtype not in self._dtypes:
            return False
        return place.name in self._hidden or not isinstance(place.module, nn.Linear)

    def on_forward(self, call: ModuleCall) -> Callable[[], Values] | None:
        self._dtypes.add(call.dtype)
        if call.grad_fn is None or torch_private.in_backward():  # a recomputed block is cut off from those after it
            return None
        if self._held and _has_parameters(call.module):
            self._mark_sources(call)
        if not isinstance(call.module, nn.Linear) or call.name in self._hidden:
            return None
        if _is_followed(call) or _is_inside_a_block(call):
            self._hidden.add(call.name)
            return None
        if (features := call.input) is None:
            return None
        most = -(-_MOST_ROWS // (dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1))
        most = max(most, _FEW_ROWS) if self._held[call.name] < most else _FEW_ROWS
        stride = -(-features.shape[-1] // _MOST_COLUMNS)
        rows = _spaced_rows(features.reshape(-1, features.shape[-1])[:, ::stride], most)
        self._held[call.name] += len(rows)
        kept = call.grad_fn.metadata[id(self)] = _Candidate(call, rows, _rounding({*self._dtypes, rows.dtype}))
        return functools.partial(self._at_the_step, kept)

    def _step_ended(self) -> None:
        self._held.clear()
        self._dtypes.clear()

    def _at_the_step(self, kept: _Candidate) -> Values:
        rows, kept.rows = kept.rows, None
        if rows is None or kept.name in self._hidden:
            return None
        how = _SOME_COLUMNS if kept.width > _MOST_COLUMNS else None
        return {"features": rows, "rounding": kept.rounding, "feature_rank": how}

    def _mark_sources(self, call: ModuleCall) -> None:
        """Walk the graph back from this layer's inputs. The layers that it comes to are hidden ones."""
        whole = call.padded or call
        inputs = [tensor for _, tensor in nested.tensors((whole.args, whole.kwargs))]
        # Each node is passed once in a step, since it is marked. So the walk needs no bound.
        for node in list(autograd.walk(inputs, sys.maxsize, stop=lambda node: id(self) in node.metadata)):
            if (mark := node.metadata.get(id(self))) is None:
                node.metadata[id(self)] = True
            elif mark is not True and not mark.ends_a_network(call):
                self._hidden.add(mark.name)
                self._held.pop(mark.name, None)
                mark.rows = None

    def combine(self, step: WholeStep) -> Values:
        by_layer = defaultdict(list)
        for layer, totals in step.totals:
            by_layer[layer].append(totals)
        ranks, limits = dict[str, Any](), {}
        for layer, calls in by_layer.items():
            parts = [totals["features"] for totals in calls]
            features = np.concatenate([part for part in parts if part.shape[1] == parts[0].shape[1]])
            if len(features) > _MOST_ROWS:
                features = features[np.linspace(0, len(features) - 1, _MOST_ROWS).round().astype(int)]
            if min(features.shape) > 1:
                rank, with_noise = _ranks(features, np.max([totals["rounding"] for totals in calls], 0))
                limits[layer] = min(features.shape)
                ranks[layer] = Estimated(_ABOVE_ROUNDING, rank) if with_noise > rank else rank
        return {"feature_rank": ranks, "feature_rank_limit": limits}


class _Candidate:
    """The input of a layer that may turn out to be an output layer."""

    def __init__(self, call: Any, rows: Tensor, rounding: np.ndarray) -> None:
        self.name, self.is_narrow, self.width = call.name, _is_narrow(call), call.module.in_features
        self.rows: Tensor | None = rows
        self.rounding = rounding

    def ends_a_network(self, reader: ModuleCall) -> bool:
        """An actor's head is an output layer, although a critic reads its actions."""
        (own, *inner), (other, *others_inner) = self.name.split("."), reader.name.split(".")
        return self.is_narrow and bool(inner and others_inner) and own != other


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _is_narrow(call: ModuleCall) -> bool:
    layer: Any = call.module
    return 8 * layer.out_features <= layer.in_features


def _is_followed(call: ModuleCall) -> bool:
    """Whether a later item of its `nn.Sequential` has parameters. `exclude` may keep that one from being seen."""
    if not isinstance(parent := call.parents[-1], nn.Sequential):
        return False
    later = itertools.takewhile(lambda item: item is not call.module, reversed(list(parent)))
    return any(next(item.parameters(), None) is not None for item in later)


def _is_inside_a_block(call: ModuleCall) -> bool:
    """The last block of a model without a head reaches no other layer, but it only adds to the residual stream."""
    pairs = zip(call.parents, call.parents[1:], strict=False)
    blocks = (inner for outer, inner in pairs if isinstance(outer, nn.Sequential | nn.ModuleList))
    return not _is_narrow(call) and any(
        any(map(is_a_norm, block.children())) and not isinstance(block, nn.Sequential) for block in blocks
    )


def _spaced_rows(rows: Tensor, most: int) -> Tensor:
    if len(rows) <= most:
        return rows.clone()
    return rows[torch.arange(most, device=rows.device) * (len(rows) - 1) // (most - 1)]


def _rounding(dtypes: Iterable[torch.dtype]) -> np.ndarray:
    """The largest relative error of rounding to those types, and the largest absolute one among subnormal numbers."""
    types = [torch.finfo(dtype) for dtype in dtypes]
    return np.max([(own.eps / 2, own.tiny * own.eps / 2) for own in types], 0)


def _ranks(features: np.ndarray, rounding: np.ndarray) -> tuple[float, float]:
    """The rank without the singular values that rounding could have made, and the rank with them.

    Rounding adds a matrix E, which moves no singular value by more than E's largest (Weyl's inequality). For
    independent errors, that is about the largest norm of a row of their standard deviations plus that of a column. Each
    error's bound stands in for its standard deviation, which leaves room for the roundings of the layers before.
    """
    peaks = np.maximum(features.max(0), -features.min(0))
    largest = peaks.max()
    if not np.isfinite(largest) or largest == 0:
        return (0.0, 0.0) if largest == 0 else (np.nan, np.nan)
    features = features.compress(peaks > 0, 1)  # dead units add nothing but time
    exact = torch.from_numpy(features[:, :: -(-features.shape[1] // _FEW_COLUMNS)].copy())
    # `.float()` leaves the values of a narrower type as they were.
    narrow = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(exact.to(dtype).to(exact), exact)]
    relative, absolute = np.maximum(rounding, _rounding(narrow[:1] or [torch.float64]))
    features /= largest
    bounds = np.abs(features)  # in place from here, since each new array would cost as much as its arithmetic
    np.square(np.maximum(np.multiply(bounds, relative, bounds), absolute / largest, out=bounds), bounds)
    noise = np.sqrt(bounds.sum(0).max()) + np.sqrt(bounds.sum(1).max())
    values = singular_values(features)[::-1]
    return _fewest(values[: max(1, (values > noise).sum())]), _fewest(values)


def _fewest(singular: np.ndarray) -> float:
    sums = singular.cumsum()
    return float(np.searchsorted(sums, 0.99 * sums[-1]) + 1)
