"""One self-contained HTML page, for a run or a comparison. It draws with no network.

Everything that comes from a run is embedded as JSON and set as text by `page.js`, so no name can become markup.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from trackdiag.analysis.comparison import Comparison
from trackdiag.core.names import label, storable
from trackdiag.core.notices import InputError
from trackdiag.core.records import Finding
from trackdiag.diagnosis.remedies import overrides_for
from trackdiag.store.atomic import write_atomically
from trackdiag.store.history import History, what_was_checked
from trackdiag.store.runs import Run
from trackdiag.views import panels, tables
from trackdiag.views.charts import Chart
from trackdiag.views.page.bundle import vega_bundle
from trackdiag.views.page.picker import picker
from trackdiag.views.sources import RunSource


def write_page(runs: Sequence[Run], file: Path) -> Path:
    """Write the page of one run, or the comparison of several, and return `file`."""
    html = run_page(runs[0]) if len(runs) == 1 else comparison_page(Comparison(runs))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, lambda stream: stream.write(html.encode()))
    except OSError as error:
        raise InputError(f"cannot write the page to {file}: {error.strerror}") from None
    return file


def run_page(run: Run) -> str:
    """The HTML of one run: its findings, its charts by section, the tensor picker and the layer table."""
    facts: list[tuple[str, Any]] = [
        ("Folder", str(run.folder)),
        ("Status", run.status),
        ("Error", run.info.get("error")),
    ]
    if run.record is None or not (run.record.steps or run.logged):
        return _page(run.name, "This run has no samples yet: it has recorded no optimizer step.", facts, [], [])
    record, view = run.record, RunSource(run.record, run.name)
    layers = tables.layer_rows(view.latest)
    last = view.reports[view.steps[-1]] if view.steps else view.latest
    facts += [
        ("Model", f"{record.meta.get('model', '')}, {sum(row['parameters'] for row in layers):,} parameters watched"),
        ("Samples", f"{len(record.sample_steps()):,}, the last at step {last.step:,}"),
        *((key, value) for key, (_, value) in run.last.items() if not key.startswith("policy/")),
    ][:12]
    for kind, notes in (("Withheld", last.withheld), ("Estimated", last.estimated)):
        for text in dict.fromkeys(notes.values()):
            facts.append((f"{kind}: {', '.join(subject for subject in notes if notes[subject] == text)}", text))
    shown = panels.by_section(panel for panel in panels.panels_of(view) if panel.on_page)
    charts = {title: panels.draw(own, view) for title, own in shown.items()}
    sections = [_section(title, own) for title, own in charts.items() if own]
    drawn = {chart.key for own in charts.values() for chart in own}
    if layers:
        drawn |= {panel.key for panel in panels.TENSOR_PANELS}
        sections.append({"title": "One tensor", "picker": picker(view)})
        labelled = [{**row, "layer": label(row["layer"])} for row in layers]
        sections.append({"title": f"Layer table at step {view.latest.step}", "table": labelled})
    config = run.info.get("config") or {}
    findings = [_finding(f, view, drawn) | {"overrides": overrides_for(f, config)} for f in record.findings]
    return _page(run.name, _headline(record), facts, findings, sections)


def comparison_page(comparison: Comparison) -> str:
    """The HTML of a sweep: the verdict, the effects, the ranked settings, the charts, the runs and their findings."""
    *paragraphs, verdict = comparison.summary()
    effects = {"title": "Effects by factor", "paragraphs": paragraphs, "table": comparison.effect_rows() or None}
    sections = [
        *[effects] * bool(paragraphs or effects["table"]),
        {"title": "Settings, best first", "table": comparison.rows()},
        _section("Curves and profiles", panels.sweep_charts(comparison)),
        {"title": "Runs", "table": comparison.run_rows()},
    ]
    findings = [
        {**dataclasses.asdict(finding), "run": run.name}
        for run in comparison.runs
        for finding in ([] if run.record is None else run.record.findings)
        if finding.severity != "info"
    ]
    if findings:
        columns = ("run", "rule", "where", "step", "message")
        sections.append({"title": "Findings", "table": [{c: finding[c] for c in columns} for finding in findings]})
    return _page(f"{len(comparison.runs)} runs compared", verdict, [], [], sections)


def _headline(record: History) -> str:
    if not record.meta.get("rules", True):
        return "The rules were off in this run. `trackdiag check` runs them on its record."
    count = sum(finding.severity != "info" for finding in record.findings)
    return f"{count} finding{'s' * (count > 1)} to look at." if count else what_was_checked(record)


def _section(title: str, charts: list[Chart]) -> dict[str, Any]:
    shown = [{"key": chart.key, "spec": chart.spec(), "doc": chart.doc} for chart in charts]
    for before, chart, entry in zip(charts, charts[1:], shown[1:], strict=False):
        if chart.kind == "curves" and chart.doc == before.doc:  # a row of curves is explained once
            entry["doc"] = ""
    return {"title": title, "charts": shown}


def _finding(finding: Finding, view: RunSource, drawn: Collection[str]) -> dict[str, Any]:
    """A finding with the charts to link to. If none that its rule declares was drawn, the page names them."""
    declared = view.rule_charts.get(finding.rule) or ("grad_rms",)
    declared = tuple(sorted(declared, key=lambda name: name not in finding.evidence))
    charts = [key for key in panels.keys_meant_by(declared, view) if key in drawn]
    missing = () if charts else view.rule_charts.get(finding.rule, ())
    return {**dataclasses.asdict(finding), "charts": charts, "missing": missing}


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "spec" else _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, str):
        return storable(value)
    return {"nonfinite": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _page(title: str, headline: str, facts: list[tuple[str, Any]], findings: list[Any], sections: list[Any]) -> str:
    facts = [(label(name), value) for name, value in facts if value is not None]
    content = {"title": label(title), "headline": headline, "facts": facts, "findings": findings, "sections": sections}
    data = json.dumps(_for_json(content), separators=(",", ":")).replace("<", "\\u003c")
    html, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    scripts = (
        f'<script type="application/json" id="content">{data}</script>\n'
        f"<script>{vega_bundle()}</script>\n<script>{script}</script>\n"
    )
    return html.replace("</body>", scripts + "</body>")
