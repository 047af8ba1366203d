"""The panels of the saved view. It serves every run of a project, so it does not depend on any one model."""

from __future__ import annotations

import re
from typing import Any

import wandb_workspaces.reports.v2 as reports
from wandb_workspaces.workspaces import Section

from trackdiag.analysis.comparison import Comparison
from trackdiag.core.names import escaped
from trackdiag.core.notices import Notices
from trackdiag.sinks.axes import CLOCK
from trackdiag.sinks.keys import STEP, Keys
from trackdiag.sinks.wandb.media import chart_key
from trackdiag.sinks.wandb.rows import CHART_TABLES
from trackdiag.views import by_run, panels, sweeps

_EFFECTS = "Effects by factor"
_OPEN = ("Overview", "Gradients", "Parameters", "Activations")  # the others are empty for some models
_SWEPT = ("norm.placement", "norm.kind", "norm.affine", "norm.encoder", "optimizer.lr")
_ATTRIBUTIONS = ("saliency", "importance")
_POLICY = ("entropy", "kl", "batch_scales_std", "loss_total", "clip_fraction", "explained_variance", "q_mean")


def _catalog() -> list[panels.Panel]:
    from trackdiag.measurements.catalog import BUILT_IN  # it imports torch

    built_in = [declared for kind in BUILT_IN.values() for declared in kind.metrics]
    return [panel for panel in panels.run_panels(built_in, _ATTRIBUTIONS) if panel.in_wandb]


def kinds() -> list[str]:
    """The presets that the view uses."""
    used = (*_catalog(), sweeps.TUNING_PANEL, sweeps.COORDINATES_PANEL, sweeps.EFFECTS_PANEL, *sweeps.SWEEP_PANELS)
    return list(dict.fromkeys(by_run.kind_of(panel.key, panel.kind) for panel in used))


def in_place_of(
    earlier: list[Any], presets: dict[str, str], metric: str, sweep: Comparison | None, has_a_summary_run: bool
) -> list[Any]:
    """All the sections. A new sweep's effects come first, and those of an earlier one are kept at the end."""
    sections = [Section(name=name, panels=own, is_open=name in _OPEN) for name, own in of_runs(presets).items()]
    effects = Section(name=_EFFECTS, panels=_of_a_sweep(presets, metric, sweep, has_a_summary_run), is_open=bool(sweep))
    if sweep is not None:
        return [effects, *sections]
    written = (own for own in earlier if own.name == _EFFECTS and any(map(_is_text, own.panels)))
    return [*sections, next(written, effects)]


def _is_text(panel: Any) -> bool:
    return isinstance(panel, reports.MarkdownPanel)


def of_runs(presets: dict[str, str]) -> dict[str, list[Any]]:
    """Each section has W&B's own plots of logged keys, and then the catalog's charts."""
    own, catalog = _plots_of_logged_keys(), panels.by_section(_catalog())
    sections = {name: [*own.get(name, ()), *_charts(catalog.get(name, []), presets)] for name in {**catalog, **own}}
    return {name: shown for name, shown in sections.items() if shown}


def _of_a_sweep(presets: dict[str, str], metric: str, sweep: Comparison | None, has_a_summary_run: bool) -> list[Any]:
    factors = _SWEPT if sweep is None else [*sweep.design.factors, *filter(None, [sweep.tuned_key])]
    axes: list[Any] = [*map(reports.Config, factors), reports.SummaryMetric(metric)]
    said = [] if sweep is None else [reports.MarkdownPanel(markdown="\n\n".join(map(_as_text, sweep.summary())))]
    leading = [sweeps.EFFECTS_PANEL] if sweep is None else sweeps.leading_panels(sweep)
    tables = (*["tuned"] * bool(sweep and sweep.tuned), "effects", "settings")
    logged = [*_charts([*leading, *sweeps.SWEEP_PANELS], presets), *map(_table, tables)]
    return [
        *said,
        *(logged if has_a_summary_run else ()),
        reports.ParallelCoordinatesPlot(columns=[reports.ParallelCoordinatesPlotColumn(metric=a) for a in axes]),
        reports.ParameterImportancePlot(with_respect_to=metric),
    ]


def _as_text(text: str) -> str:
    """In Markdown, a backslash makes any punctuation plain."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", escaped(text))


def _charts(wanted: list[panels.Panel], presets: dict[str, str]) -> list[Any]:
    """Online runs have these as custom charts, and runs that were offline have them as pictures."""
    keys = Keys(Notices())
    custom = [
        reports.CustomChart(
            query={"summaryTable": {"tableKey": f"{CHART_TABLES}/{chart_key(keys, 'views', panel.key)}_table"}},
            chart_name=presets[kind],
            chart_fields={column: column for column in by_run.columns(kind)},
            chart_strings=dict(panel.texts),
        )
        for panel in wanted
        if (kind := by_run.kind_of(panel.key, panel.kind)) in presets
    ]
    pictures = [chart_key(keys, "pictures", panel.key) for panel in wanted]
    return [*custom, reports.MediaBrowser(title="Pictures from offline runs", media_keys=pictures)] if wanted else []


def _lines(key: str, log: bool = False, x: str = STEP) -> Any:
    """One key, or all the keys of a section if it ends in a slash."""
    keys: Any = {"metric_regex": f"^{key}"} if key.endswith("/") else {"y": [key]}
    return reports.LinePlot(title=key.rstrip("/") + ("" if x == STEP else f", against {x}"), x=x, log_y=log, **keys)


def _table(name: str) -> Any:
    return reports.WeavePanelSummaryTable(table_name=f"tables/{name}")


def _plots_of_logged_keys() -> dict[str, list[Any]]:
    as_the_input = [f"charts/saliency_{form}" for form in ("picture", "text")]
    return {
        "Overview": [_table("findings"), *map(_lines, ("train/", "val/", "episode/", "global/lr")), _table("layers")],
        "Gradients": [
            *(_lines(key, True) for key in ("global/grad_norm", "block_grad_rms/", "role_grad_rms/")),
            _lines("global/clip_factor"),
            _lines("guard/skips"),
            _lines("part_grad_norm/", True),
            _lines("part_grad_norm/", True, CLOCK),
        ],
        "Parameters": [_lines("block_update_ratio/", True), _lines("role_update_ratio/", True)],
        "Activations": [_lines("block_act_std/", True)],
        "Plasticity": [_lines("global/param_norm"), _lines("feature_rank/")],
        "Optimizer": [_lines("group_lr/", True), _lines("group_grad_norm/", True)],
        "Attribution": [_table("saliency"), reports.MediaBrowser(title="Saliency", media_keys=as_the_input)],
        "Policy": [_lines(f"policy/{name}") for name in _POLICY],
    }
