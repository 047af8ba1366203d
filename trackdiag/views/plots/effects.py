"""The effects of a sweep's factors."""

from __future__ import annotations

from trackdiag.views.plots import Plot
from trackdiag.views.sources import SweepSource

_MOST_EFFECTS = 40


def effects(sweep: SweepSource) -> Plot:
    """A dot for each pair of a factor's levels, with its interval. The clear effects come first."""
    found = [row for row in sweep.comparison.effect_rows() if row["verdict"] != "no effect"]
    found.sort(key=lambda row: (row["verdict"] != "clear", -abs(row["difference"])))
    rows = [
        {
            "feature": f"{row['factor']}: {row['better']} against {row['worse']}",
            "order": order,
            "kind": row["verdict"],
            "score": row["difference"],
            "low": row["difference"] if row["low"] is None else row["low"],
            "high": row["difference"] if row["high"] is None else row["high"],
        }
        for order, row in enumerate(found[:_MOST_EFFECTS])
    ]
    return Plot(rows, {"x": f" in {sweep.comparison.metric}, with its interval"}, (480, max(50, 24 * len(rows))))
