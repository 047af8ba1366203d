"""What several rules read from a report, and how they name a set of layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from trackdiag.core.records import Report, spoken
from trackdiag.rules.per_report import once_per_report
from trackdiag.rules.recent_history import RecentHistory, values_by_layer

LEARNT = 0.5  # a model counts as learning once its loss has fallen by this share of its first value


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def inside(*modules: str) -> Callable[[str], bool]:
    """A test of whether a layer is one of these modules or lies within one. The model's own name is empty."""
    prefixes = tuple(f"{module}." if module else "" for module in modules)
    return lambda layer: f"{layer}.".startswith(prefixes)


def in_every_sample(reports: Sequence[Report], count: int, layers: Callable[[Report], Sequence[str]]) -> list[str]:
    """The layers that the function `layers` returns for every one of the last `count` reports."""
    if len(reports) < count or not (found := list(layers(reports[-1]))):
        return []
    for report in reports[-count:-1]:
        listed = set(layers(report))
        found = [layer for layer in found if layer in listed]
    return found


def layers_over(history: RecentHistory, metric: str, level: float, samples: int = 3) -> list[str]:
    """The layers in which a metric is at least `level` in each of the last few samples."""

    def over(report: Report) -> list[str]:
        return [name for name, value in values_by_layer(report, metric).items() if value >= level]

    return in_every_sample(history.reports, samples, over)


def the_same_in(layers: Sequence[str]) -> str:
    """A sentence on all but the first of the layers at fault, with a space before it. It is empty for one layer."""
    return f" The same holds in {listed(layers[1:])}." if layers[1:] else ""


def listed(layers: Sequence[str], kind: str = "layers") -> str:
    """Names the layers in a sentence.

    >>> listed(["a"]), listed(list("abc")), listed(list("abcde"))
    ('a', 'a, b and c', 'a, b and 3 more layers')
    """
    names = list(map(spoken, layers))
    shown = names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} more {kind}"]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"


def is_learning(history: RecentHistory, share: float = LEARNT) -> bool:
    return (history.progress() or 0) >= share


@once_per_report
def gradient_profile(report: Report) -> dict[str, float]:
    """The size of the gradient that reaches each layer with weights, in forward order.

    It uses the gradient of the layer's output where that is known, because the weights' gradients can stay level
    while the output's shrinks (Glorot and Bengio 2010).
    """
    grads = report.tensors.get("grad")
    if grads is None:
        return {}
    weights: dict[str, float] = {}
    for name, norm in grads.by_name("norm").items():
        layer = module_of(name)
        weights[layer] = math.hypot(weights.get(layer, 0), norm)
    flows = report.tensors["act_grad"].by_name("norm") if "act_grad" in report.tensors else {}
    reached = {layer: flows[layer] for layer in weights if layer in flows}
    return reached if len(reached) >= len(weights) / 2 else weights


def first_to_last(profile: Sequence[float]) -> float:
    """The first layers' gradient over the last layers'. Each end counts its largest, since side branches get less."""
    ends = max(1, len(profile) // 6)
    first, last = max(profile[:ends]), max(profile[-ends:])
    return first / last if last > 0 else np.nan


@once_per_report
def with_nonfinite(report: Report, signal: str) -> list[str]:
    table = report.tensors.get(signal)
    return [] if table is None else [table.names[i] for i in np.flatnonzero(table.column("nonfinite"))]
