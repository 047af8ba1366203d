"""The panels that compare the runs of a sweep. To add one, add a `Panel` to `SWEEP_PANELS`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

from trackdiag.analysis.comparison import Comparison
from trackdiag.core.drawing.charts import Chart
from trackdiag.core.drawing.specs import BY_SIZE
from trackdiag.core.metrics import Metric
from trackdiag.core.records import loss_key
from trackdiag.views.panels import BLOCKS_AXIS, COLUMNS, STEP_AXIS, Panel, draw, is_drawn_as_curves
from trackdiag.views.plots import (
    effects,
    lines,
    metric_curves,
    sweep_profiles,
    tuning,
)
from trackdiag.views.sources import SweepSource

SWEEP_SECTION = "Sweep comparison"
MOST_SWEEP_CURVES, MOST_CHECKS = 4, 8


def sweep_curve_panel(key: str) -> Panel:
    """One logged key in every run of a sweep."""
    return Panel(
        key=f"sweep_{key}",
        section=SWEEP_SECTION,
        doc="A logged value through training, with a colour for each setting and a line for each run.",
        kind="curves",
        texts={"title": key, "x": STEP_AXIS, "y": key},
        plot=partial(lines.sweep_curves, key),
    )


def sweep_metric_panel(metric: Metric) -> Panel:
    """One metric in every run of a sweep. Its values choose the kind, and the rest of the title."""
    title, unit = metric.title or metric.name, metric.unit or metric.name
    if is_drawn_as_curves(metric):
        texts, plot = {"title": title, "x": STEP_AXIS, "y": unit}, partial(metric_curves.of_a_sweep, metric)
        return Panel(
            key=f"sweep_{metric.name}", section=SWEEP_SECTION, doc=metric.doc, kind="curves", texts=texts, plot=plot
        )
    return Panel(
        key=f"sweep_{metric.name}_last",
        section=SWEEP_SECTION,
        doc=metric.doc,
        kind="linear_named_profile",
        texts={"title": title, "x": BLOCKS_AXIS, "y": unit, "value": unit},
        plot=partial(sweep_profiles.of_a_metric, metric),
        at_a_step=True,
    )


def _sweep_profile_panel(column: str, when: str, doc: str, by: Literal["block", "role"] = "block") -> Panel:
    title, unit = COLUMNS[column]
    return Panel(
        key=f"sweep_{column}_{when}" + "_by_role" * (by == "role"),
        section=SWEEP_SECTION,
        doc=doc,
        kind="named_profile",
        texts={
            "title": f"{title} by {'depth' if by == 'block' else by}",
            "x": BLOCKS_AXIS if by == "block" else "role, over all blocks",
            "y": f"{unit} (log scale)",
        },
        plot=partial(sweep_profiles.of_a_column, column, 0 if when == "first" else -1, by),
        at_a_step=when == "last",
    )


_tuned_panel = partial(Panel, section=SWEEP_SECTION, kind="tuning", texts={})  # `leading_panels` adds the texts
TUNING_PANEL = _tuned_panel(
    key="sweep_tuning",
    doc="Each setting's mean score at each value of the tuned key, with a ring at its best. Points that diverged, or "
    "that are far worse than the rest, are marked beyond the lines.",
    plot=tuning.against_the_rate,
)
GROWTH_PANEL = _tuned_panel(
    key="sweep_growth", doc="Each setting's score at each size, at that size's best rate.", plot=tuning.against_the_size
)
COORDINATES_PANEL = _tuned_panel(
    key="sweep_coordinates_<n>",
    doc="For one setting, the RMS of each role's output after a few steps. A flat line does not depend on the size.",
    kind="scaling",
    plot=partial(tuning.coordinates, 0),
)
EFFECTS_PANEL = Panel(
    key="sweep_effects",
    section=SWEEP_SECTION,
    doc="How much better one level of a factor did than another. An effect is clear if its interval excludes zero.",
    kind="intervals",
    texts={"title": "Effects by factor", "x": "difference", "y": ""},
    plot=effects.effects,
)
SWEEP_PANELS = [
    _sweep_profile_panel("grad_rms", "first", "The typical gradient RMS of each block's layers, at the start."),
    _sweep_profile_panel("grad_rms", "first", "The gradient RMS of each role in the blocks, at the start.", "role"),
    _sweep_profile_panel("grad_rms", "last", "The typical gradient RMS of each block's layers."),
    _sweep_profile_panel("act_std", "last", "The standard deviation of each block's output."),
    _sweep_profile_panel("update_ratio", "last", "The typical update ratio of each block's layers."),
    _sweep_profile_panel("update_ratio", "last", "The update ratio of each role in the blocks.", "role"),
]


def leading_panels(comparison: Comparison) -> list[Panel]:
    """The panels with which a comparison opens: the score against the rate, its growth, and the effects."""
    metric, key, growth, found = str(comparison.metric), str(comparison.tuned_key), comparison.growth, []
    if comparison.tuned:
        texts = {"title": f"{metric} against {key}", "x": key, "y": metric}
        found.append(replace(TUNING_PANEL, texts=texts, kind=TUNING_PANEL.kind + BY_SIZE * (growth is not None)))
    if growth is not None:
        texts = {"title": f"{metric} against {growth.key}", "x": f"{growth.key} (log scale)", "y": metric}
        found.append(replace(GROWTH_PANEL, texts=texts))
        texts = texts | {"title": "Coordinate check", "y": "output RMS (log scale)"}
        for i in range(min(len(growth.checks), MOST_CHECKS)):
            name = COORDINATES_PANEL.key.replace("<n>", str(i + 1))
            found.append(replace(COORDINATES_PANEL, key=name, texts=texts, plot=partial(tuning.coordinates, i)))
    return [*found, EFFECTS_PANEL]


def curve_keys(comparison: Comparison) -> list[str]:
    keys = dict.fromkeys(filter(None, (comparison.metric, *(loss_key(run.logged) for run in comparison.runs))))
    return list(keys)[:MOST_SWEEP_CURVES]


def sweep_panels(sweep: SweepSource) -> list[Panel]:
    """The panels that compare runs: the leading ones, the score and the losses, the profiles, and every metric."""
    comparison = sweep.comparison
    curves = map(sweep_curve_panel, curve_keys(comparison))
    drawn = (metric for metric in sweep.metrics if metric.chart != "none")
    return [*leading_panels(comparison), *curves, *SWEEP_PANELS, *map(sweep_metric_panel, drawn)]


def sweep_charts(comparison: Comparison) -> list[Chart]:
    sweep = SweepSource(comparison)
    return draw(sweep_panels(sweep), sweep)
