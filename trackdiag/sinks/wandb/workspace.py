"""A W&B workspace with the few panels that say the most about a run, in place of W&B's one panel for each key."""

from __future__ import annotations

import re
from typing import Any

from trackdiag.core.notices import InputError, Notices, require, say
from trackdiag.sinks.axes import CLOCK
from trackdiag.sinks.keys import STEP, Keys
from trackdiag.views import panels, specs

SWEPT = ("norm.placement", "norm.kind", "norm.affine", "norm.encoder", "optimizer.lr")
_ATTRIBUTIONS = ("saliency", "importance")
_POLICY = ("entropy", "kl", "batch_scales_std", "loss_total", "clip_fraction", "explained_variance", "q_mean")


def build_workspace(path: str, metric: str) -> str:
    """Register the presets and save a new view in `ENTITY/PROJECT`. Returns its URL."""
    if not re.fullmatch(r"[^/\s]+/[^/\\#?%:]+", path):
        raise InputError(f"name the W&B project as ENTITY/PROJECT, not {path!r}")
    workspaces = require("wandb_workspaces.workspaces", "dashboard")
    import wandb

    from trackdiag.sinks.wandb.media import register

    if not wandb.login(prompt=False, verify=False):
        raise InputError("a workspace needs a W&B login: run `wandb login`. `trackdiag report` needs none")
    entity, project = path.split("/")
    presets = {}
    try:
        for kind in specs.KINDS:
            presets[kind] = register(entity, kind)
    except Exception as error:
        say(f"the chart presets could not be registered ({error}), so the workspace shows pictures in their place")
    try:
        sections = [
            workspaces.Section(name=name, panels=own, is_open=True) for name, own in _sections(presets, metric).items()
        ]
        settings = workspaces.WorkspaceSettings(x_axis=STEP)
        return workspaces.Workspace(entity, project, "trackdiag", sections, settings).save().url
    except Exception as error:
        raise InputError(f"W&B did not save the workspace in {path}: {error}") from error


def _sections(presets: dict[str, str], metric: str) -> dict[str, list[Any]]:
    """Each section has W&B's own plots of logged keys, and then the catalog's charts."""
    from trackdiag.measurements.catalog import BUILT_IN  # it imports torch, so wrong input is refused first

    own = _plots_of_logged_keys(metric)
    built_in = [declared for kind in BUILT_IN.values() for declared in kind.metrics]
    catalog = panels.by_section(p for p in panels.run_panels(built_in, _ATTRIBUTIONS) if p.in_wandb)
    sections = {name: [*own.get(name, ()), *_charts(catalog.get(name, []), presets)] for name in {**catalog, **own}}
    return {name: shown for name, shown in sections.items() if shown}


def _charts(wanted: list[panels.Panel], presets: dict[str, str]) -> list[Any]:
    """Online runs have these as custom charts, and runs that were offline have them as pictures."""
    import wandb_workspaces.reports.v2 as reports

    from trackdiag.sinks.wandb.media import chart_key

    keys = Keys(Notices())
    custom = [
        reports.CustomChart(
            query={"summaryTable": {"tableKey": f"Custom Chart Tables/{chart_key(keys, 'views', panel.key)}_table"}},
            chart_name=presets[panel.kind],
            chart_fields={column: column for column in specs.columns(panel.kind)},
            chart_strings=dict(panel.texts),
        )
        for panel in wanted
        if panel.kind in presets
    ]
    pictures = [chart_key(keys, "pictures", panel.key) for panel in wanted]
    return [*custom, reports.MediaBrowser(title="Pictures from offline runs", media_keys=pictures)] if wanted else []


def _plots_of_logged_keys(metric: str) -> dict[str, list[Any]]:
    import wandb_workspaces.reports.v2 as reports

    def lines(key: str, log: bool = False, x: str = STEP) -> Any:
        """One key, or all the keys of a section if it ends in a slash."""
        keys = {"metric_regex": f"^{key}"} if key.endswith("/") else {"y": [key]}
        return reports.LinePlot(title=key.rstrip("/") + ("" if x == STEP else f", against {x}"), x=x, log_y=log, **keys)

    def table(name: str) -> Any:
        return reports.WeavePanelSummaryTable(table_name=f"tables/{name}")

    axes: list[Any] = [*(reports.Config(name) for name in SWEPT), reports.SummaryMetric(metric)]
    return {
        "Overview": [*map(lines, ("train/", "val/", "episode/", "global/lr")), table("findings"), table("layers")],
        "Gradients": [
            lines("global/grad_norm", True),
            lines("global/clip_factor"),
            lines("part_grad_norm/", True),
            lines("part_grad_norm/", True, CLOCK),
        ],
        "Parameters": [lines("param_std/", True), lines("update_ratio/", True)],
        "Activations": [lines("act_std/", True)],
        "Plasticity": [lines("global/param_norm"), lines("feature_rank/")],
        "Optimizer": [lines("group_lr/", True), lines("group_grad_norm/", True)],
        "Attribution": [table("saliency")],
        "Policy": [lines(f"policy/{name}") for name in _POLICY],
        panels.SWEEP_SECTION: [
            reports.ParallelCoordinatesPlot(columns=[reports.ParallelCoordinatesPlotColumn(metric=a) for a in axes]),
            reports.ParameterImportancePlot(with_respect_to=metric),
            table("settings"),
        ],
    }
