"""An attribution's scores: as bars, as a picture, and through training."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from trackdiag.core.names import told_apart
from trackdiag.core.scores import FeatureScores
from trackdiag.views import tables
from trackdiag.views.plots import Plot
from trackdiag.views.plots.heatmaps import against_transitions, heatmap
from trackdiag.views.scored_inputs import pixels_of
from trackdiag.views.sources import RunSource
from trackdiag.views.specs import BASELINE, OWN

MOST_FEATURES, MOST_PIXELS = 24, 100


def bars(name: str, run: RunSource) -> Plot:
    """The top features' last scores, beside those of the shuffled baseline."""
    step, scores = run.last_attribution(name)
    return bars_of(scores, f" at step {step}")


def bars_of(scores: FeatureScores, when: str = "") -> Plot:
    rows = []
    for row in tables.ranked_rows(scores, MOST_FEATURES):
        for kind, score, spread in ((OWN, row["score"], row.get("spread", 0)), (BASELINE, row.get("baseline"), 0)):
            if score is not None and math.isfinite(score):
                bounds = {"low": score - spread, "high": score + spread}
                rows.append({"feature": row["feature"], "order": row["rank"], "kind": kind, "score": score, **bounds})
    notes = {
        "title": when + (": no signal" if scores.no_signal else ""),
        "x": f" ({scores.measure})",
        "y": f" (top {MOST_FEATURES} of {len(scores.names)})" if len(scores.names) > MOST_FEATURES else "",
    }
    return Plot(rows, notes, (360, max(60, 13 * len(rows))))


def image(name: str, run: RunSource) -> Plot:
    """The last scores as a picture. There are no rows unless the input is an image."""
    step, scores = run.last_attribution(name)
    if (pixels := pixels_of(scores)) is None:
        return Plot([])
    starts = [np.arange(0, size, math.ceil(size / MOST_PIXELS)) for size in pixels.shape]
    pixels = np.add.reduceat(np.add.reduceat(pixels, starts[0], 0), starts[1], 1)
    rows = [
        {"row": int(starts[0][r]), "column": int(starts[1][c]), "score": float(f"{v:.6g}")}
        for (r, c), v in np.ndenumerate(pixels)
    ]
    height = int(np.clip(260 * pixels.shape[0] / pixels.shape[1], 60, 400))
    return Plot(rows, {"title": f" at step {step}: {scores.measure}"}, (260, height))


def by_step(name: str, run: RunSource) -> Plot:
    """The scores through training of the features that end on top."""
    _, last = run.last_attribution(name)
    names = told_apart(last.names)
    top = np.argsort(-last.values, kind="stable")[:MOST_FEATURES]
    columns = {
        step: {names[i]: float(scores.values[i]) for i in top}
        for step, scores in run.attribution(name).items()
        if scores.names == last.names
    }
    # Nothing marks negative cells in this kind of heatmap, so a score that shows no effect is drawn as zero.
    columns = {step: {n: 0.0 if v < 0 else v for n, v in column.items()} for step, column in columns.items()}
    return dataclasses.replace(against_transitions(heatmap(columns), run), notes={"title": f": {last.measure}"})
