"""Every tensor's distribution through training, packed small enough to embed in the page."""

from __future__ import annotations

import base64
import zlib
from typing import Any

import numpy as np

from trackdiag.core.magnitudes import OCTAVES
from trackdiag.core.names import label
from trackdiag.core.records import BINS
from trackdiag.views import tables
from trackdiag.views.panels import TENSOR_PANELS
from trackdiag.views.plots import Plot
from trackdiag.views.plots.distributions import without_the_smallest
from trackdiag.views.sources import RunSource
from trackdiag.views.specs import PERCENTILES

_MOST_CELLS = 70_000  # tensors times steps, at 70 bytes each
_MOST_TENSORS = 8000
_BINS = BINS // 2


def picker(view: RunSource) -> dict[str, Any]:
    """The data from which `page.js` draws whichever tensor the reader picks."""
    tensors = tables.thinned([(s, name) for s, table in view.latest.tensors.items() for name in table], _MOST_TENSORS)
    steps = tables.thinned(view.steps, _MOST_CELLS // len(tensors))
    places = {tensor: place for place, tensor in enumerate(tensors)}
    numbers = np.full((len(tensors), len(steps), 5), np.nan)  # first edge, bin width, mean, std, non-finite count
    density = np.zeros((len(tensors), len(steps), _BINS), np.uint8)
    # The top octave's lower edge and the percentiles, as log2 so that float32 holds any of them.
    levels = np.full((len(tensors), len(steps), 1 + len(PERCENTILES)), np.nan)
    octaves = np.zeros((len(tensors), len(steps), OCTAVES), np.uint8)
    for column, step in enumerate(steps):
        for signal, whole in view.report(step, histograms=True).tensors.items():
            table = whole.select([name for name in whole if (signal, name) in places])
            rows = [places[signal, name] for name in table]
            first, width, _ = table.grids.T
            moments = (table.column(statistic) for statistic in ("mean", "std", "nonfinite"))
            numbers[rows, column] = np.column_stack([first * width, 2 * width, *moments])
            density[rows, column] = _shades(table.counts.reshape(-1, _BINS, 2).sum(2))
            octaves[rows, column] = _shades(without_the_smallest(table.octaves))
            levels[rows, column] = np.column_stack([table.tops, *map(table.magnitude_quantile, PERCENTILES.values())])
    with np.errstate(over="ignore", divide="ignore"):
        numbers, levels = numbers.astype("<f4"), np.log2(levels).astype("<f4")
    return {
        "tensors": [f"{signal} {label(name)}" for signal, name in tensors],
        "first": places.get(view.largest_tensor or tensors[0], 0),
        "steps": steps,
        "bins": _BINS,
        "octaves": OCTAVES,
        "percentiles": list(PERCENTILES),
        "arrays": [_packed(array) for array in (numbers, density, levels, octaves)],
        "charts": [
            {"key": panel.key, "spec": panel.chart(Plot([])).spec(), "doc": panel.doc} for panel in TENSOR_PANELS
        ],
    }


def _shades(counts: np.ndarray) -> np.ndarray:
    return np.ceil(255 * (counts / counts.max(1, keepdims=True, initial=1)))


def _packed(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), 3)).decode()
