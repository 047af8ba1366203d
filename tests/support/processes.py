"""Kills a job as a scheduler does: with every process that it started, W&B's service among them."""

import contextlib
import os
import signal
from pathlib import Path


def descendants(pid):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(")")[2].split()[1]) == pid:
                found += [child := int(file.parent.name), *descendants(child)]
    return found


def kill_all(process):
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(signal.SIGSTOP)  # so that it dies where it is now, and not after the search
    for pid in descendants(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.kill()
