import pytest

from tests.support.forked import forked
from trackdiag import reduce
from trackdiag.cli import main

LOCAL = dict.fromkeys(["versions", "device", "reducer", "record"], "ok")
READ_BACK = dict.fromkeys(["server", "upload", "histograms", "tables", "presets", "checkpoint"], "ok")


def verdicts(out):
    lines = (line.split() for line in out.splitlines())
    return {words[1]: words[0] for words in lines if words[0] in ("ok", "FAILED", "skipped")}


def test_with_no_login_it_checks_what_it_can(capsys):
    assert main(["doctor"]) == 0
    assert verdicts(capsys.readouterr().out) == {**LOCAL, "W&B": "skipped"}


def test_it_notices_a_reducer_that_is_wrong(capsys, monkeypatch):
    wrong = reduce.Reducer("wrong", lambda tensors, bins: reduce.PLAIN.reduce([1.01 * t for t in tensors], bins), False)
    monkeypatch.setattr(reduce, "reducer_for", lambda _: wrong)
    assert main(["doctor"]) == 1 and "These steps failed: reducer, record." in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ({}, READ_BACK),
        ({"refuse_presets": True}, {**READ_BACK, "presets": "FAILED"}),
        ({"refuse": 503}, {"server": "FAILED"}),
    ],
    ids=["healthy", "presets refused", "server down"],
)
def test_it_reads_a_run_back_or_names_the_step_that_failed(stand_in, trouble, expected):
    vars(stand_in).update(trouble)
    done = forked("-m", "trackdiag", "doctor", "--yes", charts=True, check=False, **stand_in.variables)
    assert (verdicts(done.stdout), done.returncode) == (LOCAL | expected, bool(trouble)), done.stdout + done.stderr


@pytest.mark.slow
def test_without_consent_it_sends_nothing(stand_in):
    done = forked("-m", "trackdiag", "doctor", **stand_in.variables)
    assert "add --yes" in done.stdout and not stand_in.calls
