"""Tables, and custom charts on W&B's built-in presets, which draw with no set-up."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import wandb

from trackdiag.records import Report
from trackdiag.sinks.keys import Keys
from trackdiag.views import tables

MOST_ROWS = 10_000  # W&B cuts a table there without a word
MOST_BARS = 30


def media_key(keys: Keys, section: str, name: str) -> str:
    """A table's key becomes part of a file name and of an artifact's name, which is limited to 128 characters."""
    key = keys.key(section, name).partition("/")[2]
    safe = re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)", "_", key)[:40]
    return f"{section}/{safe}" if safe == key else f"{section}/{safe}-{hashlib.sha256(key.encode()).hexdigest()[:6]}"


def table_of(rows: list[dict[str, Any]]) -> wandb.Table:
    return wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])


def media_of(report: Report, keys: Keys) -> dict[str, Any]:
    media: dict[str, Any] = {}
    layers = tables.thinned(tables.layer_rows(report), MOST_ROWS)
    if layers:
        media[media_key(keys, "tables", "layers")] = table_of(layers)
    by_depth = [{c: row[c] for c in ("depth", "layer", "grad_norm")} for row in layers if row["grad_norm"] is not None]
    if by_depth:
        media[media_key(keys, "charts", "grad_norm_by_depth")] = wandb.plot.line(
            table_of(by_depth), "depth", "grad_norm", title="Gradient norm by depth", split_table=True
        )
    for name, scores in report.attributions.items():
        ranked = tables.ranked_rows(scores, MOST_ROWS)
        media[media_key(keys, "tables", name)] = table_of(ranked)
        bars = [{"feature": row["feature"], "score": row["score"]} for row in ranked[:MOST_BARS]]
        media[media_key(keys, "charts", name)] = wandb.plot.bar(
            table_of(bars), "feature", "score", title=tables.plain(f"{name}: {scores.measure}"), split_table=True
        )
    return media
