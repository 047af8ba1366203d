"""The catalog of panels. The page, W&B's custom charts, the PNGs, the workspace and the docs all draw from it.

To add a chart of one run, add a `Panel` to `PANELS`. A metric needs no entry, because it gets a panel from its
declaration. The panels that compare runs are in `sweeps.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trackdiag.core.drawing.charts import Chart
from trackdiag.core.metrics import Metric
from trackdiag.core.records import TRANSITIONS, loss_key
from trackdiag.rules.checkpoints import CHANGE, INSPECTED, SIZE
from trackdiag.store.history import History
from trackdiag.views.plots import (
    Plot,
    attributions,
    distributions,
    heatmaps,
    lines,
    metric_curves,
)
from trackdiag.views.plots.fitting import with_every_setting
from trackdiag.views.plots.scales import colour_scale
from trackdiag.views.sources import RunSource, SweepSource

# The order of the sections on the page and in the workspace. A section that is not listed here follows them.
SECTIONS = (
    *("Overview", "Gradients", "Parameters", "Activations", "Measurements", "Norms and blocks", "Plasticity"),
    *("Optimizer", "Logits", "Experts", "Attribution", "Policy"),
)
MOST_CURVES = 24  # of the policy's keys, and as many of the others
_BY_LAYER = "-by-layer"  # ends the key of a metric's chart if another chart has the metric's name
STEP_AXIS, DEPTH_AXIS, BLOCKS_AXIS = "optimizer step", "layer, in forward order", "block, in forward order"


@dataclass(frozen=True, kw_only=True)
class Panel:
    """Declares one chart: where it goes, what it says, and how its rows are made.

    Attributes:
        key: The chart's name on the page, and in W&B after `views/` or `pictures/`. Rules refer to it by this name.
        section: The heading under which the page and the workspace show it.
        doc: One sentence on what it shows. The page prints it under the chart.
        kind: Its Vega-Lite spec, one of `specs.KINDS`.
        texts: The title and the axis labels that its kind asks for.
        plot: Makes the rows from a `RunSource`, or for a sweep's panel from a `SweepSource`. A panel that gets no
            rows is left out.
        on_page: Whether the page shows it.
        in_wandb: Whether it is sent to W&B.
        at_a_step: Whether it shows one sample. On the page, it then follows the step that the reader chooses.
    """

    key: str
    section: str
    doc: str
    kind: str
    texts: Mapping[str, str]
    plot: Callable[[Any], Plot]
    on_page: bool = True
    in_wandb: bool = True
    at_a_step: bool = False

    def chart(self, plot: Plot) -> Chart:
        """This panel with the rows of `plot` in it."""
        texts = {name: text + plot.notes.get(name, "") for name, text in self.texts.items()}
        return Chart(
            self.key, plot.kind or self.kind, plot.rows, texts, plot.size, self.doc, plot.notes.get("title", "")
        )


# The titles and units of the layer table's columns that are drawn.
COLUMNS = {
    "grad_rms": ("Gradient RMS", "RMS"),
    "update_ratio": ("Update ratio", "|update| / |weights|"),
    "act_std": ("Activation standard deviation", "std"),
}


def _layer_panel(column: str, section: str, doc: str) -> Panel:
    title, unit = COLUMNS[column]
    texts = {"title": f"{title} (log scale)", "y": DEPTH_AXIS, "value": unit}
    plot = partial(heatmaps.layer_heatmap, column)
    return Panel(key=column, section=section, doc=doc, kind="heatmap", texts=texts, plot=plot)


def block_panel(column: str) -> Panel:
    """The map of the model with which the page opens."""
    title, unit = COLUMNS[column]
    return Panel(
        key=f"block_{column}",
        section="Overview",
        doc="A row for each block of the model. Click a cell to see that block's tensors at that step.",
        kind="heatmap",
        texts={"title": f"{title} by block (log scale)", "y": BLOCKS_AXIS, "value": unit},
        plot=partial(heatmaps.block_heatmap, column),
        in_wandb=False,
    )


# The page shows these in its picker, for whichever tensor the reader chooses.
TENSOR_PANELS = (
    Panel(
        key="distribution",
        section="Gradients",
        doc="The histogram of one tensor at each sample.",
        kind="distribution",
        texts={"title": "Distribution", "y": "value"},
        plot=distributions.distribution,
        on_page=False,
    ),
    Panel(
        key="magnitudes",
        section="Gradients",
        doc="The magnitudes of one tensor's non-zero values at each sample, without the smallest 0.1% of them. The "
        "percentiles count zeros too, and have a gap where they are zero.",
        kind="magnitudes",
        texts={"title": "Magnitudes", "y": "|value| (log scale)"},
        plot=distributions.magnitudes,
        on_page=False,
    ),
    Panel(
        key="band",
        section="Gradients",
        doc="The mean of one tensor at each sample, with a band of one standard deviation on each side.",
        kind="band",
        texts={"title": "Mean and std", "y": "mean ± standard deviation"},
        plot=distributions.band,
        on_page=False,
    ),
)

PANELS = [
    _layer_panel("grad_rms", "Gradients", "The root mean square of each layer's gradient, before clipping."),
    _layer_panel("update_ratio", "Parameters", "The norm of each layer's update, divided by the norm of its weights."),
    _layer_panel("act_std", "Activations", "The standard deviation of each layer's output."),
    Panel(
        key="gradient_flow",
        section="Gradients",
        doc="Each layer's gradient RMS at one sample, where a steady slope means that it vanishes or explodes.",
        kind="profile",
        texts={"title": "Gradient RMS by depth", "x": DEPTH_AXIS, "y": "RMS (log scale)"},
        plot=partial(lines.profile, "grad_rms"),
        at_a_step=True,
    ),
    *TENSOR_PANELS,
]
MAIN = ("grad_rms", "update_ratio", "act_std")  # the charts that show most quickly where a run is not healthy

# The whole-model scalars that get a curve, each with its doc and whether its axis is logarithmic.
MODEL_CURVES = {
    "global/grad_norm": ("The norm of the whole model's gradient, before clipping.", True),
    "global/lr": ("The learning rate at each sample.", False),
}


def main_keys(record: History) -> tuple[str, ...]:
    """`MAIN`, or what stands for it in a record of checkpoints, which has no gradients and no updates."""
    return (CHANGE, SIZE, "act_std") if record.meta.get(INSPECTED) else MAIN


def curve_panel(key: str, x: str = STEP_AXIS) -> Panel:
    """The curve of a logged key, or of one of `MODEL_CURVES`. W&B draws scalars itself, so it is not sent there."""
    doc, log = MODEL_CURVES.get(key, ("A value that you logged, with any checkpoints and skipped steps marked.", False))
    return Panel(
        key=key,
        section="Policy" if key.startswith("policy/") else "Overview",
        doc=doc,
        kind="profile" if log else "curves",
        texts={"title": key, "x": x, "y": f"{key} (log scale)" if log else key},
        plot=partial(lines.curve, key, log=log),
        in_wandb=False,
    )


def metric_panel(metric: Metric) -> Panel:
    """The chart of a metric. Its values may change the kind, which here follows from the declaration alone."""
    texts, is_curves = (
        {"title": metric.title or metric.name, "value": metric.unit or "value"},
        is_drawn_as_curves(metric),
    )
    return Panel(
        key=metric.name,
        section=metric.section,
        doc=metric.doc,
        kind="curves" if is_curves else colour_scale(metric).kind,
        texts=texts | ({"x": "", "y": ""} if is_curves else {"y": DEPTH_AXIS}),
        plot=partial(metric_curves.of_a_run if is_curves else heatmaps.metric_heatmap, metric),
        in_wandb=not is_curves,  # W&B draws scalars as curves itself
    )


def is_drawn_as_curves(metric: Metric) -> bool:
    return metric.is_global or metric.chart == "lines"


def attribution_panels(name: str) -> list[Panel]:
    """The three charts of an attribution, such as "saliency"."""
    panel = partial(Panel, section="Attribution")
    return [
        panel(
            key=f"{name}_bars",
            doc="The input features with the highest scores, beside the shuffled baseline if there is one.",
            kind="bars",
            texts={"title": name, "x": "score", "y": "feature"},
            plot=partial(attributions.bars, name),
            at_a_step=True,
        ),
        panel(
            key=f"{name}_image",
            doc="The score of each pixel of an image input, summed over its channels.",
            kind="image",
            texts={"title": name},
            plot=partial(attributions.image, name),
            at_a_step=True,
        ),
        panel(
            key=f"{name}_by_step",
            doc="The top features through training, and those that led earlier. A colour is a score over the highest "
            "score of its step, and negative scores are drawn as zero.",
            kind="linear_heatmap",
            texts={
                "title": f"{name} through training",
                "y": "feature, by final rank",
                "value": "score / the step's highest",
            },
            plot=partial(attributions.by_step, name),
        ),
    ]


def run_panels(metrics: Iterable[Metric], attributed: Iterable[str], curves: Iterable[Panel] = ()) -> list[Panel]:
    """The panels of a run with these metrics, attributions and curves. W&B's limit drops the last ones first."""
    before, after = [*PANELS, *curves], [panel for name in attributed for panel in attribution_panels(name)]
    taken = {panel.key for panel in (*before, *after)}
    # A metric may share its name with another chart, such as the curve of "loss". No metric's name has a hyphen.
    own = [metric_panel(metric) for metric in metrics if metric.chart != "none"]
    measured = [replace(panel, key=panel.key + _BY_LAYER) if panel.key in taken else panel for panel in own]
    return [*before, *measured, *after]


def panels_of(run: RunSource) -> list[Panel]:
    """The panels of what this run recorded."""
    logged = run.record.logged
    loss = loss_key(logged)
    keys = sorted((key for key in logged if key != TRANSITIONS), key=lambda key: key != loss)
    policy = [key for key in keys if key.startswith("policy/")]
    general = [key for key in keys if not key.startswith("policy/")][:MOST_CURVES]
    general += [key for key in MODEL_CURVES if run.has_scalar(key)]
    x = TRANSITIONS if TRANSITIONS in logged else STEP_AXIS
    # A rule may name any scalar as its chart, including one that would otherwise get no curve.
    named = [name for finding in run.record.findings for name in run.rule_charts.get(finding.rule, ())]
    evidence = (name for name in dict.fromkeys(named) if run.has_scalar(name) and name not in run.record.metrics)
    curves = [curve_panel(key, x) for key in dict.fromkeys([*general, *policy[:MOST_CURVES], *evidence])]
    if general:  # the first curve, usually the loss, goes to W&B too, because ours marks checkpoints and skips
        curves[0] = replace(curves[0], in_wandb=True)
    found = run_panels(run.record.metrics.values(), run.attribution_steps, curves)
    superseded = _superseded(run.record.metrics) - set(named)
    return [replace(panel, on_page=False) if panel.key in superseded else panel for panel in found]


def _superseded(metrics: Collection[str]) -> set[str]:
    """The plain similarities make a healthy language model look collapsed, so the scaled ones take their place."""
    return {name for name in ("token_similarity", "sample_similarity") if f"scaled_{name}" in metrics}


def keys_meant_by(names: Iterable[str], run: RunSource) -> list[str]:
    """The panel keys that a rule's `charts` may refer to. "loss" is the training loss, under whatever key it has."""
    loss = loss_key(run.record.logged) or "loss"
    return list(dict.fromkeys(key for name in names for key in (name + _BY_LAYER, loss if name == "loss" else name)))


def by_section(panels: Iterable[Panel]) -> dict[str, list[Panel]]:
    """The panels under their headings, in the order of `SECTIONS`. A section may be empty."""
    sections: dict[str, list[Panel]] = {section: [] for section in SECTIONS}
    for panel in panels:
        sections.setdefault(panel.section, []).append(panel)
    return sections


def draw(panels: Iterable[Panel], source: RunSource | SweepSource) -> list[Chart]:
    """The chart of each panel that has something to show."""
    plots = [(panel, panel.plot(source)) for panel in panels]
    if isinstance(source, SweepSource):
        plots = [(panel, with_every_setting(plot, source)) for panel, plot in plots]
    return [panel.chart(plot) for panel, plot in plots if plot.rows]
