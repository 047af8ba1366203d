import contextlib
import dataclasses
import pickle
import sqlite3
from pathlib import Path

import pytest

from tests.support.toy import mlp, python, train
from trackdiag import InputError, TrackdiagWarning, load, watch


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


def test_plain_sql_reads_it():
    record("run")
    with contextlib.closing(sqlite3.connect("run/record.sqlite")) as database:
        rows = database.execute(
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
    with contextlib.closing(sqlite3.connect("newer/record.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    Path("junk").mkdir()
    Path("junk/record.sqlite").write_text("not a database, though long enough to have a header" * 9)
    cases = {"newer": "format version 99", "junk": "damaged", "absent": "does not exist", ".": "runs below it"}
    for folder, words in cases.items():
        with pytest.raises(InputError, match=words):
            load(folder)
