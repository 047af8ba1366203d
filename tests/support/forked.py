"""Runs a script, `-m` or `-c` in a process of its own, forked from one that has done the slow imports."""

import atexit
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

from tests.support.processes import kill_all
from tests.support.toy import environment

_context = multiprocessing.get_context("forkserver")
# Not wandb, whose import makes a temporary folder that the first process to exit would remove.
_context.set_forkserver_preload(
    ["torch._dynamo", "altair", "hydra", "sklearn.datasets", "trackdiag.reduce.fused_kernel"]
)


def _main(arguments, folder, variables, streams, charts):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for number, file in enumerate(streams, 1):
        os.dup2(os.open(file, os.O_WRONLY), number)
    multiprocessing.set_start_method(None, force=True)
    warnings.simplefilter("ignore", ResourceWarning)
    sys.path.insert(0, folder)
    if not charts:  # drawing them takes seconds
        media = importlib.import_module("trackdiag.sinks.wandb.media")
        media.MOST_CHARTS, media._tell_left_out = 0, lambda *_: None
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        elif arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave without them


class Forked:
    """As much of `subprocess.Popen` as the tests need. Leaving a `with` kills what still runs."""

    def __init__(self, *arguments, charts=False, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._streams:
            file.touch()
        given = list(map(str, arguments)), os.getcwd(), environment(**variables), self._streams, charts
        self._process = _context.Process(target=_main, args=given)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate
        self.returncode, self.stdout, self.stderr = None, "", ""

    def poll(self):
        self.returncode = self._process.exitcode
        self.stdout, self.stderr = (file.read_text(errors="replace") for file in self._streams)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=150):
        self._process.join(timeout)
        assert self.poll() is not None, f"still running after {timeout} s\n{self.stderr}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join(0.1)
        if self.poll() is None:
            kill_all(self)
            self.wait()
        self._folder.cleanup()


def forked(*arguments, check=True, **variables):
    with Forked(*arguments, **variables) as done:
        done.wait()
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
