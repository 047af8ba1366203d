"""Runs the doctor's steps in order, and prints a line for each."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich.prompt import Confirm

from trackdiag.core.notices import printable


class Steps:
    """A step returns what it found, or raises."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def run(self, name: str, step: Callable[[], str]) -> bool:
        try:
            self._print("ok", name, step())
        except Exception as error:
            self.failed.append(name)
            self._print("FAILED", name, str(error).strip().partition("\n")[0] or type(error).__name__)
        return name not in self.failed

    def skip(self, name: str, why: str) -> None:
        self._print("skipped", name, why)

    def _print(self, verdict: str, name: str, text: str) -> None:
        print(printable(f"{verdict:<8} {name:<11} {text}"), flush=True)


def run_doctor(has_consent: bool, project: str, entity: str | None) -> int:
    from trackdiag.doctor import local

    steps = Steps()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        steps.run("versions", local.versions)
        steps.run("device", local.device)
        steps.run("reducer", local.reducer)
        steps.run("record", lambda: local.record(Path(folder, "local")))
        _check_wandb(steps, has_consent, project, entity, Path(folder, "online"))
    print(f"These steps failed: {', '.join(steps.failed)}." if steps.failed else "No step failed.")
    return int(bool(steps.failed))


def _check_wandb(steps: Steps, has_consent: bool, project: str, entity: str | None, folder: Path) -> None:
    from trackdiag.doctor.online import TinyRun, why_not_online

    if why := why_not_online():
        return steps.skip("W&B", why)
    question = (
        f"Send a tiny run of random data to the W&B project {printable(project)}, and register the chart presets?"
    )
    if not (has_consent or (sys.stdin.isatty() and Confirm.ask(question.replace("[", r"\["), default=False))):
        return steps.skip("W&B", "it makes a tiny run in your account, so it needs your consent: add --yes")
    tiny = TinyRun(project, entity, folder)
    if steps.run("server", tiny.server) and steps.run("upload", tiny.upload):
        for check in (tiny.histograms, tiny.tables, tiny.presets, tiny.checkpoint):
            steps.run(check.__name__, check)
        print(f"Open {printable(tiny.url)} to see whether W&B draws the charts under `views`. You may delete that run.")
