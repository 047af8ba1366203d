"""A sweep that is stopped or killed, and then resumed, ends as an unbroken one does."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.jobs import wait_until
from tests.support.processes import descendants, kill_all
from tests.support.toy import CUSTOM, ROOT, environment, trackdiag_train
from trackdiag.analysis.comparison import Comparison
from trackdiag.store.runs import find_runs

pytestmark = pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")
SWEEP = "-m", *CUSTOM, "norm.placement=none,pre", "seed=0,1", "wandb.mode=disabled", "checkpoint.every=10"
PARALLEL = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"


def compared(folder):
    result = Comparison(find_runs([folder])).as_json()
    return json.dumps({**result, "runs": [{**run, "folder": Path(run["folder"]).name} for run in result["runs"]]})


def is_alive(pid):
    file = Path(f"/proc/{pid}/stat")
    return file.exists() and file.read_text().rpartition(")")[2].split()[0] != "Z"


def states():
    return [json.loads(file.read_text()).get("status") for file in sorted(Path("sweep").glob("*/run.json"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "stop"),
    [(PARALLEL, "terminate"), (PARALLEL, "kill the launcher"), ((), "kill all")],
    ids=["parallel-terminated", "parallel-orphaned", "serial-killed"],
)
def test_a_resumed_sweep_compares_as_an_unbroken_one(launcher, stop):
    job = *SWEEP, "steps=80", "diagnostics.rules=false"
    # Not forked, since a child of multiprocessing would wait at its exit for joblib's idle workers.
    command = [sys.executable, ROOT / "train_example.py", *job, *launcher, "hydra.sweep.dir=sweep"]
    with Path("said").open("w") as said, subprocess.Popen(command, stderr=said, env=environment()) as sweep:
        wait_until(lambda: any(Path("sweep").glob("1/checkpoints/*.pt")), sweep)
        time.sleep(random.Random(stop).uniform(0, 0.1))
        workers = descendants(sweep.pid)
        {"terminate": sweep.terminate, "kill the launcher": sweep.kill, "kill all": lambda: kill_all(sweep)}[stop]()
        sweep.wait(60)
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline, "a worker outlived its sweep"
        time.sleep(0.1)
    assert states().count("finished") < 4 and not Path("sweep/comparison.html").exists()
    if stop != "kill all":
        assert "running" not in states()
    if stop == "terminate":
        assert sweep.returncode == 128 + signal.SIGTERM and "Finish it with resume=" in Path("said").read_text()
    done = {file: file.read_bytes() for file in Path("sweep").glob("*/run.json") if b'"metric"' in file.read_bytes()}

    assert trackdiag_train("resume=sweep", "hydra/launcher=basic") == 0
    assert trackdiag_train(*job, "hydra.sweep.dir=unbroken") == 0
    assert compared("sweep") == compared("unbroken") and Path("sweep/comparison.html").exists()
    assert all(file.read_bytes() == content for file, content in done.items())


@pytest.mark.slow
def test_a_sweeps_folder_is_not_written_over_and_its_settings_stay(capsys):
    job = "-m", *CUSTOM, "seed=0,1", "steps=1", "wandb.mode=disabled", "hydra.sweep.dir=sweep"
    assert trackdiag_train(*job) == 0
    assert trackdiag_train(*job) == 2 and "already holds a sweep" in capsys.readouterr().err
    assert trackdiag_train("resume=sweep", "steps=2") == 2 and "may change only its launcher" in capsys.readouterr().err
    assert trackdiag_train(*job, "resume=sweep") == 0 and "differ by their seed alone" in capsys.readouterr().out
