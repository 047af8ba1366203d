"""Records, waiting files and monitor states of version 1, as the last release that wrote that version left them."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

import trackdiag
from tests.store.test_hazards import WAITING, an_open_select
from tests.support.toy import ROOT, mlp, train
from trackdiag import Finding, Report, load
from trackdiag.core.observations import Observation
from trackdiag.sinks.record import RecordSink
from trackdiag.store import database, record_format
from trackdiag.store.history import observations_of

FIXTURES = ROOT / "tests/fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:noise_scale withheld")


@pytest.fixture(params=["v1_checks", "v1_waiting"])
def then(request):
    """Copies an old record to `run`, and returns what the release that wrote it read from it."""
    shutil.copytree(FIXTURES / request.param, "run")
    return json.loads((FIXTURES / f"{request.param}.json").read_text())


@pytest.fixture(params=["writable", "read-only", "without locks"])
def access(request, monkeypatch):
    if request.param == "read-only":  # a file's mode would not stop root
        connect = record_format.connect
        monkeypatch.setattr(record_format, "connect", lambda path, mode, locks: connect(path, "ro", locks))
    elif request.param == "without locks":
        monkeypatch.setattr(database, "can_lock", lambda *_: False)


def as_stored(things):
    return [{key: value for key, value in dataclasses.asdict(one).items() if key != "mistake"} for one in things]


READERS = {
    "steps": lambda history: list(history.steps),
    "findings": lambda history: as_stored(history.findings),
    "diagnosed": lambda history: as_stored(trackdiag.diagnose(history)),
    "observations": lambda history: as_stored(observations_of(history)),
    "meta": lambda history: sorted(history.meta),
    "median": lambda history: history.series("grad_abs_p50/0.weight").values.tolist(),
}


def expected(then, part):
    """A median is interpolated with a power, whose last bit depends on the processor's vector instructions."""
    return pytest.approx(then[part], rel=1e-14, abs=0) if part == "median" else then[part]


def schema(file):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        names = connection.execute("SELECT type, name FROM sqlite_master WHERE type != 'index'").fetchall()
        columns = {name: connection.execute(f"PRAGMA table_info({name[1]})").fetchall() for name in names}
        return connection.execute("PRAGMA user_version").fetchall(), columns


def resume(state, steps=4):
    with trackdiag.watch(model := mlp(), dir="run", every=5, measure="noise_scale", strict=True) as monitor:
        monitor.load_state_dict(state)
        train(model, steps)


@pytest.mark.parametrize("part", READERS)
def test_an_old_record_reads_as_it_did(then, access, part):
    assert READERS[part](load("run")) == expected(then, part)


def test_reading_an_old_record_changes_no_byte(then):
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    trackdiag.diagnose(load("run"))
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("part", ["steps", "findings", "observations", "median"])
def test_a_resume_keeps_all_that_an_old_record_held(then, part, locked):
    with an_open_select() if locked else contextlib.nullcontext():
        resume(then["state"])
        meanwhile = READERS[part](load("run"))
    assert meanwhile[: len(then[part])] == expected(then, part)
    assert READERS[part](load("run")) == meanwhile


def test_a_resumed_record_has_the_schema_of_a_new_one(then):
    resume(then["state"])
    RecordSink(Path("new")).close()
    assert schema("run/record.sqlite") == schema("new/record.sqlite")
    assert not WAITING.exists()


def test_a_resume_goes_on_from_the_old_step(then):
    resume(then["state"])
    assert list(load("run").steps) == [*then["steps"], 15]


def test_a_failed_migration_leaves_the_old_record_whole(monkeypatch):
    shutil.copytree(FIXTURES / "v1_checks", "run")
    before = schema("run/record.sqlite")
    sink = RecordSink(Path("run"))
    monkeypatch.setattr(record_format, "cut", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), contextlib.closing(sink):
        sink.resume(11, None, None)
    assert schema("run/record.sqlite") == before


def test_two_mistakes_in_one_place_keep_their_own_ids_and_lines():
    findings = [Finding("mode", "warning", "", 1, "Wrong.", {}, "", f"a.py:{n}", f"mistake_{n}") for n in (1, 2)]
    with contextlib.closing(RecordSink(Path("run"))) as sink:
        sink.log(Report(1, findings=tuple(findings)))
    assert load("run").findings == findings


def test_a_resume_drops_the_observations_after_its_step():
    seen = [Observation("mode", "Wrong.", "Fix.", "fc", {"p": 0.9}, "a.py:1", "info", step, "own") for step in (1, 2)]
    with contextlib.closing(RecordSink(Path("run"))) as sink:
        sink.observed(seen)
    with contextlib.closing(RecordSink(Path("run"))) as sink:
        sink.resume(1, None, None)
    assert observations_of(load("run")) == seen[:1]
