"""The HTML that Jupyter shows. It has no script, so it also shows on GitHub, and every name in it is escaped."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

from trackdiag.core.names import label, storable
from trackdiag.core.records import FeatureScores, Finding
from trackdiag.store.history import History, what_was_checked
from trackdiag.views import scored_inputs, tables

_COLOURS = {"error": "#D55E00", "warning": "#E69F00"}
_MOST_ROWS = 20


def _text(text: object) -> str:
    return html.escape(storable(str(text))).replace("\n", "<br>")


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return f"<td>{value:.4g}</td>" if isinstance(value, float) else f"<td>{_text(label(str(value)))}</td>"

    head = "".join(f"<th>{_text(column)}</th>" for column in columns)
    return f"<table><tr>{head}</tr>{''.join('<tr>' + ''.join(map(cell, row)) + '</tr>' for row in rows)}</table>"


def of_a_finding(finding: Finding) -> str:
    title, _, rest = str(finding).partition("\n")
    style = f"border-left:4px solid {_COLOURS.get(finding.severity, '#999')};padding:2px 10px;margin:6px 0"
    return f'<div style="{style}"><strong>{_text(title)}</strong><br>{_text(rest)}</div>'


def of_scores(scores: FeatureScores) -> str:
    more = f", the top {_MOST_ROWS} of {len(scores.names):,}" * (len(scores.names) > _MOST_ROWS)
    title = f"<strong>{_text(scores.measure)}</strong>{': no signal' * scores.no_signal}"
    if scores.is_of_tokens:
        return f"<div>{title}{scored_inputs.coloured_text(scores)}</div>"
    rows = tables.ranked_rows(scores, _MOST_ROWS)
    return f"<div>{title}{more}{_table(list(rows[0]) if rows else (), [list(row.values()) for row in rows])}</div>"


def of_a_history(history: History) -> str:
    steps = history.sample_steps()
    samples = f"{len(steps):,} samples, the last at step {steps[-1]:,}" if steps else "no samples yet"
    verdict = what_was_checked(history) if history.meta.get("rules") else "The rules were off in this run."
    findings = "".join(map(of_a_finding, history.findings)) or f"<p>{_text(verdict)}</p>"
    last = [(key, *history.logged.last(key)) for key in list(history.logged)[:_MOST_ROWS]]
    logged = _table(("logged key", "last step", "value"), last) if last else ""
    return f"<div><strong>{_text(history.meta.get('model', 'A run'))}</strong>: {samples}{findings}{logged}</div>"


def of_a_diff(text: str, chart: Any) -> str:
    if chart is None:
        return f"<p>{_text(text)}</p>"
    stream = io.StringIO()
    chart.save(stream, "svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue().encode()).decode()}"
    return f'<div><p>{_text(text)}</p><img alt="The series that parts first, in both runs" src="{source}"></div>'
