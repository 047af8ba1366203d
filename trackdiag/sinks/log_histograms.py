"""Which tensors need a histogram of their magnitudes on a dashboard, and the form in which they get it."""

from __future__ import annotations

import math

import numpy as np

from trackdiag.core.records import StatsTable

CROWDED = 0.6  # of a tensor's non-zero values, in two neighbouring bins
FEWEST_VALUES = 64  # fewer may crowd by chance, and would show no shape on any axis


def hard_to_read(table: StatsTable) -> np.ndarray:
    """For each row, whether its ordinary histogram is crowded into two bins at zero, which a log axis spreads out."""
    if not table.tops.any():
        return np.zeros(len(table), dtype=bool)
    places = table.grids[:, :1] + np.arange(table.counts.shape[1])  # bin 0 starts at zero
    # On a log axis zeros have no place at all, so a ReLU's output is not crowded on their account.
    counts = table.counts - (places == 0) * table.column("zeros")[:, None]
    pairs = (counts[:, :-1] + counts[:, 1:]) * (np.abs(places[:, 1:]) <= 1)
    nonzero = table.octaves.sum(1)
    return (nonzero >= FEWEST_VALUES) & (pairs.max(1) >= CROWDED * nonzero)


def in_log10(top: float, octaves: np.ndarray) -> tuple[list[int], list[float]]:
    """The counts of the octaves in use, and their edges as log10. A bin that starts at zero gets one octave."""
    highest, step = math.log10(top), math.log10(2)
    return octaves[::-1].tolist(), [highest + step * octave for octave in range(1 - len(octaves), 2)]
