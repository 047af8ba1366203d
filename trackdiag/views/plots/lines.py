"""Line charts: curves through training, and profiles through the depth of the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trackdiag.core.records import Series
from trackdiag.views import tables
from trackdiag.views.plots import Plot, cell
from trackdiag.views.sources import RunSource, SweepSource
from trackdiag.views.specs import CHECKPOINT

MOST_POINTS = 400
_MOST_CHECKPOINTS = 30
SWEEP_SIZE = 600, 260


def line_rows(
    series: str, xs: Any, values: Any, log: bool, labels: Sequence[str] | None = None, line: str = ""
) -> list[dict[str, Any]]:
    """The rows of one line. `series` picks its colour, and `line` tells apart the lines of one colour."""
    cells = (cell(float(value), log) for value in values)
    return [
        {"series": series, "line": line, "x": float(x), "label": labels[i] if labels else "", **columns}
        for i, (x, columns) in enumerate(zip(xs, cells, strict=True))
    ]


def outline(series: Series, most: int = MOST_POINTS) -> Series:
    """A thinned curve that keeps each stretch's lowest and highest point and first NaN, so no spike is lost."""
    if len(series.steps) <= most:
        return series
    kept = {0, len(series.steps) - 1}
    for stretch in np.array_split(np.arange(len(series.steps)), most // 2):
        kept |= {stretch[series.values[stretch].argmin()], stretch[series.values[stretch].argmax()]}  # both find NaN
    return Series(series.steps[sorted(kept)], series.values[sorted(kept)])


def profile(column: str, run: RunSource) -> Plot:
    """One column of the layer table at the last sample, against depth, for the layers that have parameters."""
    measured = [row for row in tables.layer_rows(run.latest) if row["parameters"] and row[column] is not None]
    layers = tables.thinned(measured, MOST_POINTS)
    depths, values, names = ([row[key] for row in layers] for key in ("depth", column, "layer"))
    return Plot(line_rows(run.name, depths, values, True, names), {"title": f", at step {run.latest.step}"})


def curve(key: str, run: RunSource, log: bool = False) -> Plot:
    """One scalar through training, with the checkpoints marked."""
    record = run.record
    series, marks = (
        outline(record.series(key, x="clock")),
        np.array(tables.thinned(list(record.checkpoints), _MOST_CHECKPOINTS)),
    )
    xs = series.steps
    if run.timeline.has_transitions:
        xs, marks = map(run.timeline.transitions, (xs, marks))
    rows = line_rows(key, xs, series.values, log)
    rows += [{"series": key, "line": "", "x": float(x), "label": "", "state": CHECKPOINT, "value": None} for x in marks]
    return Plot(rows, size=(310, 160))


def sweep_curves(key: str, sweep: SweepSource) -> Plot:
    """One logged key through training, for each run."""
    rows = []
    for setting, line, run in sweep.lines:
        if key in run.logged:
            series = outline(run.logged[key], sweep.points)
            rows += line_rows(setting, series.steps, series.values, False, line=line)
    return Plot(rows, {"title": sweep.note}, SWEEP_SIZE)
