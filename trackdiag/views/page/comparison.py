"""The parts of a comparison's page."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trackdiag.analysis.comparison import Comparison, Setting
from trackdiag.analysis.differences import RUN, label_of, number
from trackdiag.analysis.effects import MOST_LEVELS
from trackdiag.core.names import label
from trackdiag.store.runs import Run
from trackdiag.views import panels, sweeps
from trackdiag.views.page.charts import chart_of, entry_of
from trackdiag.views.sources import MOST_SETTINGS, WHOLE_RUN, SweepSource, Window


def by_name(runs: Sequence[Run], roots: Sequence[Path] = ()) -> dict[str, Run]:
    """The runs by the names that links use: their folders, below the one that holds them and `roots`."""
    shared = os.path.commonpath([*roots, *(run.folder.parent for run in runs)]) if runs else ""
    return {label(os.path.relpath(run.folder, shared)): run for run in runs}


class ComparisonParts:
    def __init__(self, runs: Mapping[str, Run], comparison: Comparison | None = None) -> None:
        self._comparison = comparison or Comparison(list(runs.values()))
        self._source = SweepSource(self._comparison)
        self._names = {run: name for name, run in runs.items()}

    @functools.cached_property
    def panels(self) -> dict[str, panels.Panel]:
        return {label(panel.key): panel for panel in sweeps.sweep_panels(self._source)}

    @property
    def steps(self) -> list[int]:
        return self._source.steps

    def chart(self, key: str, window: Window = WHOLE_RUN, step: int | None = None) -> dict[str, Any] | None:
        return chart_of(self.panels[key], self._source.within(window).at(step))

    def overview(self) -> dict[str, Any]:
        """A column whose name starts with an underscore is not shown."""
        comparison = self._comparison
        *paragraphs, verdict = comparison.summary()
        settings = {run: self._described(own)["name"] for own in comparison.settings for run in own.runs}
        drawn = {run: place for place, (*_, run) in enumerate(self._source.lines)}
        rows = dict(zip(comparison.labelled_runs, comparison.run_rows(), strict=True))
        # A chart's tooltip finds a line's run by its place among the runs of its setting.
        links = {
            run: {"_setting": settings.get(run), "run": self._names[run]}
            for run in sorted(rows, key=lambda run: drawn.get(run, math.inf))
        }
        hidden = {"folder"} | {key for key in ("seed", "error") if all(row[key] in (None, "") for row in rows.values())}
        entries, steps = list(map(entry_of, self.panels.values())), self.steps
        on_top = len(sweeps.leading_panels(comparison)) + bool(sweeps.curve_keys(comparison))  # and the first curve
        ranked, unranked = (
            [{"_setting": self._described(setting), **row} for setting, row in table.items()]
            for table in comparison.tables()
        )
        return {
            "kind": "comparison",
            "title": f"{len(rows)} runs compared",
            "headline": verdict,
            "paragraphs": paragraphs,
            "last_step": max(row["steps"] for row in rows.values()),
            "chart_steps": {key: steps for key, panel in self.panels.items() if panel.at_a_step},
            "series": self._series(),
            "factors": self._factors(),
            "top": entries[:on_top],
            "charts": entries[on_top:],
            "effects": comparison.effect_rows(),
            "ranked": ranked,
            "unranked": unranked,
            "runs": [
                link | {key: rows[run][key] for key in rows[run] if key not in hidden} for run, link in links.items()
            ],
            "findings": [
                link | {column: getattr(finding, column) for column in ("rule", "where", "step", "message")}
                for run, link in links.items()
                for finding in ([] if run.record is None else run.record.findings)
                if finding.severity != "info"
            ],
        }

    def _described(self, setting: Setting) -> dict[str, Any]:
        """A setting as `settings.js` takes it."""
        values, growth = self._comparison.shown_as(setting.values), self._comparison.growth
        own = {"name": label(label_of(values)), "values": {label(key): label(value) for key, value in values.items()}}
        if growth is None:
            return own
        return own | {"group": label(label_of(growth.without_the_size(values))), "size": number(values[growth.key])}

    def _series(self) -> list[dict[str, Any]]:
        """The settings that are drawn, in the order in which W&B and the pictures give them their colours."""
        drawn = map(self._described, self._comparison.shown[:MOST_SETTINGS])
        return sorted(drawn, key=lambda own: own.get("group", own["name"]))

    def _factors(self) -> list[dict[str, Any]]:
        """Each factor that has few enough levels to choose among. Numbers are in order."""
        values = list(map(self._comparison.shown_as, self._comparison.levels))
        levels = {key: dict.fromkeys(own[key] for own in values) for key in values[0] if key != RUN}
        return [
            {"name": label(key), "levels": [label(level) for level in sorted(own, key=lambda one: number(one) or 0)]}
            for key, own in levels.items()
            if 1 < len(own) <= MOST_LEVELS
        ]
