"""What rules need to know of an activation beyond its moments: stuck units, and how alike its vectors are.

Everything here stays on the tensor's device.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DORMANT_BELOW = 0.025  # of the layer's mean activity: the tau of Sokar et al. 2023
SATURATED_WITHIN = 0.01  # of the half-range from a bound, where tanh's slope is under 2% of its peak
_LEAST_ROWS = 16  # with fewer inputs, a live unit is too often zero for all of them
_SILENT = 1e-4  # mean magnitude; GELU and SiLU never reach zero
_MOST_EXAMPLES, _MOST_TOKENS, _MOST_WIDTH = 8, 16, 4096
RECTIFIERS = (nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
_LIBRARY_RECTIFIERS = ("GELUActivation", "NewGELUActivation", "SiLUActivation", "QuickGELUActivation")
CHANNELS_FIRST = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_KEEP_UNITS = ("MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool", "Unsqueeze", "Mul", "NativeDropout")
_FUNCTIONS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_MEASURED = "trackdiag measured"


@dataclass
class Units:
    """Whether each unit fired in some rows, and its summed magnitude."""

    rows: int
    alive: Tensor
    activity: Tensor


def kind_of(module: nn.Module) -> str | None:
    """Which non-linearity `module` is, if one that can get stuck."""
    if isinstance(module, nn.ReLU | nn.ReLU6):
        return "relu"
    if isinstance(module, RECTIFIERS) or type(module).__name__ in _LIBRARY_RECTIFIERS:
        return "rectifier"
    if isinstance(module, nn.Tanh) or (isinstance(module, nn.Hardtanh) and (module.min_val, module.max_val) == (-1, 1)):
        return "tanh"
    return "sigmoid" if isinstance(module, nn.Sigmoid | nn.Hardsigmoid) else None


def claim(tensor: Tensor) -> None:
    """Note that a non-linearity's output has been measured, so that the next module does not do it again."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_MEASURED] = True  # type: ignore[index]


def functional_kind(tensor: Any) -> str | None:
    """The non-linearity that made a module's input, where that was a function such as `F.relu` and not a module.

    A dead unit is still zero after pooling or dropout, so a ReLU is looked for behind those too.
    """
    node: Any = tensor.grad_fn if isinstance(tensor, Tensor) else None
    direct = node
    for _ in range(3):
        sources = [] if node is None else [source for source, _ in node.next_functions if source is not None]
        if len(sources) == 1 and node.name().startswith(_KEEP_UNITS):
            node = sources[0]
    kind = None if node is None else _FUNCTIONS.get(node.name().partition("Backward")[0])
    if kind is None or _MEASURED in node.metadata or (node is not direct and kind != "relu"):
        return None
    node.metadata[_MEASURED] = True
    return kind


def stuckness(kind: str, values: Tensor, channels_first: bool) -> dict[str, Any]:
    if values.ndim < 2 or values.numel() == 0:
        return {}
    if kind in ("tanh", "sigmoid"):
        centred = values if kind == "tanh" else 2 * values - 1
        return {"saturation": (centred.abs() > 1 - SATURATED_WITHIN).sum() / values.numel()}
    unit = 1 if channels_first else values.ndim - 1
    others = [dim for dim in range(values.ndim) if dim != unit]
    # A sum, since the extremes along a dimension take several times as long.
    activity = (values if kind == "relu" else values.abs()).sum(others, dtype=torch.float32)
    rows = values.numel() // values.shape[unit]
    # A quiet unit is dead only on the negative side: small inputs make small outputs of both signs.
    dead = (
        activity == 0
        if kind == "relu"
        else (activity <= _SILENT * rows) & (values.sum(others, dtype=torch.float32) <= -0.999 * activity)
    )
    return {"units": Units(rows, ~dead, activity)}


def similarities(values: Tensor, channels_first: bool) -> dict[str, Tensor]:
    """Mean cosine between a few examples' vectors, and between the tokens within each of them."""
    if values.ndim < 2 or values[:1].numel() < 8:
        return {}
    some = _spaced(values, 0, _MOST_EXAMPLES)
    found = {}
    if values.ndim == 3 and not channels_first:
        some = _spaced(some, 1, _MOST_TOKENS).float()
        if some.shape[1] > 1:
            found["token_similarity"] = _mean_cosine(some)
    if len(some) > 1:
        found["sample_similarity"] = _mean_cosine(_spaced(some.flatten(1), 1, _MOST_WIDTH).float())
    return found


def _spaced(values: Tensor, dim: int, most: int) -> Tensor:
    stride = -(-values.shape[dim] // most) | 1  # odd, so as not to fall in step with a width that is a power of two
    return values if values.shape[dim] <= most else values[(slice(None),) * dim + (slice(None, None, stride),)]


def _mean_cosine(vectors: Tensor) -> Tensor:
    """Over the pairs along the last dimension but one. A zero vector is like no other."""
    count = vectors.shape[-2]
    directions = nn.functional.normalize(vectors, dim=-1, eps=1e-30)
    pairs = directions.sum(-2).square().sum(-1) - directions.square().sum((-2, -1))
    return pairs.mean() / (count * (count - 1))


def pooled(measured: Iterable[tuple[str, int, dict[str, Any]]]) -> dict[str, Tensor]:
    """Scalars by key, from (module, which of its calls in a forward pass, measures).

    A module that is used in two places has other units in each, so only like calls are pooled unit by unit,
    and the worst place is reported.
    """
    values: dict[str, list[Tensor]] = defaultdict(list)
    sites: dict[str, dict[tuple[int, int], list[Units]]] = defaultdict(lambda: defaultdict(list))
    for name, site, measures in measured:
        for measure, value in measures.items():
            if isinstance(value, Units):
                sites[name][site, len(value.alive)].append(value)
            else:
                values[f"{measure}/{name}"].append(value)
    scalars = {
        key: own[0]
        if len(own) == 1
        else torch.stack(own).max()
        if key.startswith("attention_logit")
        else torch.stack(own).mean()
        for key, own in values.items()
    }
    for name, by_site in sites.items():
        shares = [
            _dead_and_dormant(calls) for calls in by_site.values() if sum(call.rows for call in calls) >= _LEAST_ROWS
        ]
        if shares:
            scalars[f"dead_units/{name}"], scalars[f"dormant_units/{name}"] = torch.stack(
                [s.float().mean(1) for s in shares]
            ).amax(0)
    return scalars


def _dead_and_dormant(calls: list[Units]) -> Tensor:
    alive, activity = torch.stack([call.alive for call in calls]), torch.stack([call.activity for call in calls]).sum(0)
    return torch.stack([~alive.any(0), activity <= DORMANT_BELOW * activity.mean()])
