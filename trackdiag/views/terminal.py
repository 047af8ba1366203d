"""Tables for a terminal. Names go in as text, never as markup."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trackdiag.core.names import escaped, label, shortened
from trackdiag.core.notices import printable
from trackdiag.core.records import FeatureScores, Finding, Report
from trackdiag.diagnosis.remedies import overrides_for
from trackdiag.store.runs import Run
from trackdiag.views import tables

if TYPE_CHECKING:
    from trackdiag.analysis.comparison import Comparison

MOST_LAYERS = 24
_LONGEST_TITLE = 120


def text(value: Any, style: str = "", digits: int = 3) -> Text:
    if value is None:
        return Text("")
    return Text(f"{value:.{digits}g}" if isinstance(value, float) else printable(value), style)


def table_of(title: str, rows: Sequence[dict[str, Any]], columns: Sequence[str], digits: int = 3) -> Table:
    def cell(value: Any) -> Text:
        return text(label(value) if isinstance(value, str) else value, digits=digits)

    table = Table(title=text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        words = any(isinstance(row[column], str) for row in rows)
        table.add_column(cell(column), justify="left" if words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(cell(row[column]) for column in columns))
    return table


def layer_table(report: Report) -> Table:
    rows = [row for row in tables.layer_rows(report) if row["parameters"]]
    title = f"Layers at step {report.step}" + (f" ({MOST_LAYERS} of {len(rows)})" if len(rows) > MOST_LAYERS else "")
    columns = ("layer", "parameters", "grad_norm", "update_ratio", "act_std")
    return table_of(title, tables.thinned(rows, MOST_LAYERS), columns)


def ranked_table(name: str, scores: FeatureScores, most: int = 5) -> Table:
    rows = tables.ranked_rows(scores, most)
    title = f"{name}: no signal" if scores.no_signal else f"Top inputs by {name} ({scores.measure})"
    title = shortened(escaped(title), _LONGEST_TITLE)
    table = table_of(title, rows, list(rows[0]))
    table.min_width = len(title)
    return table


def with_overrides(finding: Finding, run: Run) -> str:
    """A finding, and for a run of the example, the overrides that should cure it."""
    cures = overrides_for(finding, run.info.get("config") or {}) if finding.severity != "info" else []
    if not cures:
        return str(finding)
    command = f"trackdiag cure {shlex.quote(str(run.folder))}"
    return f"{finding}\n  Overrides: {', or '.join(map(' '.join, cures))}. To test them: {command}"


def print_comparison(comparison: Comparison) -> None:
    rows = comparison.rows()
    columns = [column for column in rows[0] if any(row[column] not in ("", None) for row in rows)]
    out = console()
    out.print(table_of(f"Runs: {len(comparison.runs)}, best first", rows, columns, digits=4))
    *paragraphs, verdict = comparison.summary()
    for paragraph in paragraphs:
        out.print(text(paragraph), soft_wrap=True, end="\n\n")
    out.print(text(verdict, "bold"), soft_wrap=True)


def console() -> Console:
    """A file or a pipe has no width, and rich's guess of 80 would fold the tables."""
    return Console(width=None if Console().is_terminal else 160)
