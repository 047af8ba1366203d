"""Group the layers of a large model, so that a chart has a legible number of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence


def grouped(layers: Sequence[str], most: int) -> dict[str, list[int]]:
    """At most `most` labels, in order, with the positions of their layers: by block, or else in equal runs.

    >>> grouped(["embed", "h.0.attn", "h.0.mlp", "h.1.attn", "h.1.mlp"], 4)
    {'embed': [0], 'h.0': [1, 2], 'h.1': [3, 4]}
    >>> grouped(list("abcde"), 3)
    {'a … b': [0, 1], 'c … d': [2, 3], 'e': [4]}
    """
    finer: dict[str, list[int]] = {}
    for depth in range(max((layer.count(".") + 1 for layer in layers), default=0), 0, -1):
        groups: dict[str, list[int]] = {}
        for position, layer in enumerate(layers):
            groups.setdefault(".".join(layer.split(".")[:depth]), []).append(position)
        if len(groups) <= most:
            if not finer or len(groups) >= most / 8:
                return groups
            break
        finer = groups
    labels, size = list(finer), max(1, math.ceil(len(finer) / most))
    runs = [labels[start : start + size] for start in range(0, len(labels), size)]
    return {" … ".join(dict.fromkeys((run[0], run[-1]))): [p for label in run for p in finer[label]] for run in runs}
