"""Headless Chromium, and `trackdiag view` in a process of its own."""

import contextlib
import shutil
import signal
import subprocess
import sys

from tests.support.toy import environment

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@contextlib.contextmanager
def viewed(*dirs):
    """The address of the live page."""
    command = [sys.executable, "-m", "trackdiag", "view", *map(str, dirs), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
