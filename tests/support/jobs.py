"""A small job to interrupt, and the check that it ended as an unbroken one."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.support.processes import kill_all
from tests.support.toy import CUSTOM, ROOT, environment
from trackdiag import load, load_checkpoint

JOB = *CUSTOM, "checkpoint.every=10", "diagnostics.every=7", "schedule.decay_steps=500"


def assert_same_run(folder, unbroken):
    ours, theirs = load_checkpoint(folder), load_checkpoint(unbroken)
    assert ours["step"] == theirs["step"] and ours["scaler"] == theirs["scaler"]
    assert all(torch.equal(tensor, theirs["model"][name]) for name, tensor in ours["model"].items())
    assert load(folder).reports == load(unbroken).reports and load(folder).findings == load(unbroken).findings
    assert load(folder).series("train/loss").values.tolist() == load(unbroken).series("train/loss").values.tolist()


@contextlib.contextmanager
def started(*overrides, past=0, **variables):
    """The example in a process of its own, once it has a checkpoint beyond step `past`."""
    command = [sys.executable, ROOT / "train_example.py", *overrides]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment(**variables), start_new_session=True, **streams) as job:
        try:
            deadline = time.monotonic() + 90
            while not any(int(file.stem[5:]) > past for file in Path("run/checkpoints").glob("step-*.pt")):
                assert job.poll() is None, job.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.005)
            yield job
        finally:
            if job.poll() is None:
                kill_all(job)
