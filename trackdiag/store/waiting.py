"""The file beside a record where new rows wait while a reader keeps the record locked.

It has a record's tables, and one more. As long as it exists, every new row goes through it. The record therefore holds
nothing newer, and merging twice, as after a kill, does no harm.
"""

from __future__ import annotations

import sqlite3
from pathlib import Path

from trackdiag.store import record_format

SCHEMA = record_format.SCHEMA + "CREATE TABLE cuts (step INTEGER);"


def waiting_file(record: Path) -> Path:
    return record.with_name(f"{record.name}-waiting")


def _tables(waiting: sqlite3.Connection) -> list[str]:
    """Those that it shares with a record. A file that an earlier release left has no magnitudes."""
    later = ["magnitudes"] if waiting.execute(record_format.HAS_MAGNITUDES).fetchall() else []
    return ["meta", "names", *record_format.TABLES_BY_STEP, *later]


def is_empty(waiting: sqlite3.Connection) -> bool:
    tables = (*_tables(waiting), "cuts")
    return not any(waiting.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall() for table in tables)


def copy_rows(waiting: sqlite3.Connection, record: sqlite3.Connection) -> None:
    """Apply what waits to `record`. Both must be in a transaction."""
    for (step,) in waiting.execute("SELECT step FROM cuts").fetchall():
        record_format.cut(record, step)
    for table in _tables(waiting):
        rows = waiting.execute(f"SELECT * FROM {table}")
        if table == "findings":  # the one table with no key
            known = set(record.execute("SELECT * FROM findings"))
            record_format.insert(record, table, [row for row in rows if row not in known])
        else:
            while some := rows.fetchmany(10_000):
                record_format.insert(record, table, some)


def merge(waiting: sqlite3.Connection, record: sqlite3.Connection) -> bool:
    """Move what waits into `record`. Returns False if a reader still keeps it locked."""
    if not record_format.lock(record):
        return False
    with waiting, record:  # the record commits first
        waiting.execute("BEGIN IMMEDIATE")
        copy_rows(waiting, record)
        for table in (*_tables(waiting), "cuts"):
            waiting.execute(f"DELETE FROM {table}")
    return True
