import contextlib
import dataclasses
import pickle
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.toy import mlp, python, train
from trackdiag import InputError, Report, TrackdiagWarning, load, watch
from trackdiag.cli import main
from trackdiag.sinks.record import RecordSink
from trackdiag.store import database


class Keep:
    def __init__(self):
        self.reports = []

    def log(self, report):
        self.reports.append(report)

    def close(self):
        pass


def record(folder, steps=4, **options):
    with watch(model := mlp(), dir=folder, strict=True, **options):
        train(model, steps)


def test_what_is_read_back_is_what_was_measured():
    record("odd name ü=?#%", sinks=[keep := Keep()], saliency=True)
    reports = load("odd name ü=?#%").reports
    assert reports == keep.reports == pickle.loads(pickle.dumps(list(reports)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        reports[0].step = 9
    with pytest.raises(TypeError):
        reports[0].scalars["x"] = 9


def test_another_process_reads_a_live_record_without_torch():
    with watch(model := mlp(), dir="live") as monitor:
        train(model, 2)
        monitor.flush()
        code = "import sys, trackdiag; print(trackdiag.load('live').steps, 'torch' in sys.modules)"
        assert python("-c", code).stdout == "(1, 2) False\n"
        train(model, 2)
    assert load("live").steps == (1, 2, 4)


@given(st.lists(st.dictionaries(st.sampled_from("abcdef"), st.floats()), max_size=12), st.integers(1, 7))
def test_logged_values_read_the_same_in_pages_of_any_size(rows, size):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "PAGE_ROWS", size)
        with contextlib.closing(RecordSink(Path(folder))) as sink:
            for step, row in enumerate(rows):
                sink.log(Report(step, row, sampled=False))
        logged, rows = load(folder).logged, [{key: value + 0.0 for key, value in row.items()} for row in rows]
        np.testing.assert_equal(dict(logged.by_step()), {step: row for step, row in enumerate(rows) if row})
        assert set(logged) == set().union(*rows)
        for key, series in logged.items():
            points = [(step, row[key]) for step, row in enumerate(rows) if key in row]
            np.testing.assert_array_equal(np.column_stack([series.steps, series.values]), points)
            np.testing.assert_equal(logged.last(key), points[-1])


def test_damage_deep_in_a_record_gets_a_message(capsys):
    record("run", steps=60, every=1)
    with open("run/record.sqlite", "r+b") as file:
        file.seek(20 * 4096)
        file.write(b"\xff" * 8 * 4096)
    assert main(["report", "run"]) == 2 and "record.sqlite is damaged" in capsys.readouterr().err


def test_plain_sql_reads_it():
    record("run")
    with contextlib.closing(sqlite3.connect("run/record.sqlite")) as connection:
        rows = connection.execute(
            "SELECT norm FROM tensor_stats WHERE signal = 'grad' AND name = '0.weight' ORDER BY step"
        )
        assert [norm for (norm,) in rows] == [r.tensors["grad"]["0.weight"].norm for r in load("run").reports]


def test_a_reused_folder_keeps_the_earlier_record_apart():
    record("run", steps=4)
    with pytest.warns(TrackdiagWarning, match=r"earlier run, which is now record\.1\.sqlite"):
        record("run", steps=1)
    assert (load("run").steps, load("run/record.1.sqlite").steps) == ((1,), (1, 2, 4))


def test_two_live_watches_cannot_share_a_folder():
    with watch(model := mlp(), dir="run"):
        train(model, 1)
        with pytest.raises(InputError, match="another live run"):
            watch(mlp(), dir="run")


def test_files_that_cannot_be_read_are_refused_by_name():
    record("newer")
    with contextlib.closing(sqlite3.connect("newer/record.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    Path("junk").mkdir()
    Path("junk/record.sqlite").write_text("not a database, though long enough to have a header" * 9)
    cases = {"newer": "format version 99", "junk": "damaged", "absent": "does not exist", ".": "runs below it"}
    for folder, words in cases.items():
        with pytest.raises(InputError, match=words):
            load(folder)
