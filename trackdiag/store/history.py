"""Reads a local record back. Reports are read when asked for, so a record need not fit in memory."""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from trackdiag.notices import InputError, near
from trackdiag.records import BINS, SIGNALS, STATISTICS, FeatureScores, Finding, Report, Series, StatsTable
from trackdiag.store import record_format
from trackdiag.store.record_format import FILE_NAME, unpack_counts, unpack_floats


def load(dir: str | os.PathLike[str]) -> History:
    """Open the record in a watch dir or a run folder, as it stands now. The run may be live, or killed."""
    path = Path(dir).expanduser()
    if path.is_dir():
        if not (path / FILE_NAME).exists():
            below = sorted(str(found.parent) for found in itertools.islice(path.glob(f"*/{FILE_NAME}"), 3))
            hint = f". There are runs below it, such as {', '.join(below)}" if below else ""
            raise InputError(f"{path} holds no trackdiag record ({FILE_NAME}){hint}")
        path /= FILE_NAME
    elif not path.exists():
        raise InputError(f"{path} does not exist")
    try:
        return History(path)
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged, or is not a trackdiag record: {error}") from None


def _connect(path: Path) -> sqlite3.Connection:
    # Writable if possible, since the first reader after a kill must roll back the half-written sample.
    connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
    try:
        record_format.check(connection, path)
    except sqlite3.OperationalError:
        connection.close()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the folder is read-only
            for file in path.parent.glob(f"{path.name}*"):
                shutil.copyfile(file, Path(scratch, file.name))
            connection = sqlite3.connect(Path(scratch, path.name), check_same_thread=False)
            record_format.check(connection, path)
    connection.execute("PRAGMA query_only = ON")
    return connection


def _number(value: float | None) -> float:
    return math.nan if value is None else value  # SQLite stores NaN as NULL


class History:
    """A run's record: `reports` at the sampled steps, `logged` values at every step, and `findings`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection = _connect(path)
        weakref.finalize(self, self._connection.close)
        self._lock = threading.Lock()
        self._names: dict[int, tuple[str, str]] = {}
        self._features: dict[int, tuple[str, ...]] = {}
        self.steps: tuple[int, ...] = tuple(step for (step,) in self._query("SELECT step FROM reports ORDER BY step"))
        self.meta: dict[str, Any] = {key: json.loads(value) for key, value in self._query("SELECT * FROM meta")}
        self.checkpoints: dict[int, str] = dict(self._query("SELECT * FROM checkpoints ORDER BY step"))
        self.findings: list[Finding] = [
            Finding(rule, severity, where, step, message, json.loads(evidence), advice)
            for step, rule, severity, where, message, evidence, advice in self._query(
                "SELECT * FROM findings ORDER BY step, rowid"
            )
        ]

    @property
    def reports(self) -> Sequence[Report]:
        return _Reports(self)

    @functools.cached_property
    def logged(self) -> Mapping[str, Series]:
        """What was given to `Monitor.log`, by key."""
        ids = [id_ for (id_,) in self._query("SELECT DISTINCT name FROM logged ORDER BY name")]
        return {self._name(id_)[1]: self._series("logged", id_) for id_ in ids}

    def series(self, key: str) -> Series:
        """One scalar through training, by its key in the glossary or as `<signal>_<statistic>/<name>`."""
        for (id_,) in self._query("SELECT id FROM names WHERE kind = 'scalar' AND name = ?", key):
            logged = self._series("logged", id_)
            return logged if len(logged.steps) else self._series("scalars", id_)
        section, _, name = key.partition("/")
        signal, _, statistic = section.rpartition("_")
        if section == "update_ratio":
            updates, sizes = self.series(f"update_rms/{name}"), self.series(f"param_rms/{name}")
            steps, i, j = np.intersect1d(updates.steps, sizes.steps[sizes.values != 0], return_indices=True)
            return Series(steps, updates.values[i] / sizes.values[sizes.values != 0][j])
        if signal in SIGNALS and statistic == "rms":
            mean, std = self.series(f"{signal}_mean/{name}"), self.series(f"{signal}_std/{name}")
            return Series(mean.steps, np.hypot(mean.values, std.values))
        if signal in SIGNALS and statistic in STATISTICS:
            for (id_,) in self._query("SELECT id FROM names WHERE kind = ? AND name = ?", signal, name):
                return self._series("stats", id_, statistic)
        known = [name for (name,) in self._query("SELECT name FROM names WHERE kind = 'scalar'")]
        raise KeyError(f"the record has no {key!r}. The nearest keys are: {near(key, known)}")

    def attribution_steps(self) -> dict[str, list[int]]:
        """The steps at which each attribution was measured."""
        steps: dict[str, list[int]] = {}
        for name, step in self._query("SELECT name, step FROM attributions ORDER BY step"):
            steps.setdefault(name, []).append(step)
        return steps

    def sample_steps(self) -> list[int]:
        """The steps whose reports hold tensors. The others hold only a probe's results."""
        sql = "SELECT step FROM reports AS r WHERE EXISTS (SELECT 1 FROM stats WHERE step = r.step) ORDER BY step"
        return [step for (step,) in self._query(sql)]

    def _series(self, table: str, id_: int, column: str = "value") -> Series:
        rows = self._query(f"SELECT step, {column} FROM {table} WHERE name = ? ORDER BY step", id_)
        columns = np.array(rows, dtype=np.float64).reshape(-1, 2)
        return Series(columns[:, 0].astype(np.int64), columns[:, 1])

    def _query(self, sql: str, *arguments: Any) -> list[Any]:
        with self._lock:  # fetched whole, since an open cursor would block a live run's next write
            return self._connection.execute(sql, arguments).fetchall()

    def _name(self, id_: int) -> tuple[str, str]:
        if id_ not in self._names:
            self._names = {i: (kind, name) for i, kind, name in self._query("SELECT * FROM names")}
        return self._names[id_]

    def report(self, step: int, histograms: bool = True) -> Report:
        """The report of one of `steps`. Without histograms it is read in half the time."""
        notes: dict[str, dict[str, str]] = {"withheld": {}, "estimated": {}}
        for kind, subject, text in self._query("SELECT kind, subject, text FROM notes WHERE step = ?", step):
            notes[kind][subject] = text
        scalars = {
            self._name(id_)[1]: _number(value)
            for table in ("logged", "scalars")
            for id_, value in self._query(f"SELECT name, value FROM {table} WHERE step = ?", step)
        }
        findings = tuple(finding for finding in self.findings if finding.step == step)
        tensors = self._tensors(step, histograms)
        return Report(step, scalars, tensors, self.attributions(step), findings, notes["withheld"], notes["estimated"])

    def _tensors(self, step: int, histograms: bool) -> dict[str, StatsTable]:
        by_signal: dict[str, list[Any]] = {signal: [] for signal in SIGNALS}
        for row in self._query("SELECT * FROM stats WHERE step = ? ORDER BY name", step):
            by_signal[self._name(row[1])[0]].append(row)
        tables = {}
        for signal, rows in by_signal.items():
            if rows:
                numbers = np.array([row[2:13] for row in rows], dtype=np.float64)
                counts = np.zeros((len(rows), BINS if histograms else 0), dtype=np.int64)
                for index, row in enumerate(rows if histograms else ()):
                    if row[12]:
                        counts[index, : row[12]] = unpack_counts(row[13], row[12])
                numbers[:, 10] *= histograms
                tables[signal] = StatsTable(
                    [self._names[r[1]][1] for r in rows], numbers[:, :8], numbers[:, 8:], counts
                )
        return tables

    def attributions(self, step: int) -> dict[str, FeatureScores]:
        found = {}
        rows = self._query("SELECT * FROM attributions WHERE step = ? ORDER BY rowid", step)
        for _, name, features, measure, shape, *blobs in rows:
            if features not in self._features:
                self._features[features] = tuple(json.loads(self._name(features)[1]))
            values, spread, baseline = map(unpack_floats, blobs)
            folded = None if shape == "null" else tuple(json.loads(shape))
            found[name] = FeatureScores(self._features[features], np.asarray(values), folded, spread, baseline, measure)
        return found

    def __repr__(self) -> str:
        return f"<History of {len(self.steps)} reports and {len(self.findings)} findings in {self.path}>"


class _Reports(Sequence[Report]):
    def __init__(self, history: History) -> None:
        self._history = history

    def __len__(self) -> int:
        return len(self._history.steps)

    @overload
    def __getitem__(self, index: int) -> Report: ...
    @overload
    def __getitem__(self, index: slice) -> list[Report]: ...
    def __getitem__(self, index: int | slice) -> Report | list[Report]:
        if isinstance(index, slice):
            return [self._history.report(step) for step in self._history.steps[index]]
        return self._history.report(self._history.steps[index])

    def __iter__(self) -> Iterator[Report]:
        return map(self._history.report, self._history.steps)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self)} reports>"
