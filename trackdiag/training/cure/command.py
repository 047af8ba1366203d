"""What `trackdiag cure` prints."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import tempfile
from pathlib import Path

from trackdiag.core.notices import InputError, say
from trackdiag.core.records import without_nan
from trackdiag.store.runs import Run, find_runs
from trackdiag.training.cure.curing import Trial, cure, faults_of
from trackdiag.views import terminal


def run_cure(folder: str, output: str | None, as_json: bool) -> None:
    runs = find_runs([folder])
    if len(runs) > 1:
        raise InputError(f"{folder} holds {len(runs)} runs, and cure takes one, such as {runs[0].folder}")
    with contextlib.ExitStack() as stack:
        place = Path(output or stack.enter_context(tempfile.TemporaryDirectory())).expanduser().resolve()
        if place.is_relative_to(runs[0].folder.resolve()) or place.is_file() or any(place.glob("*")):
            raise InputError(f"--output {output} must be a new or empty folder outside the run's own")
        trials = cure(runs[0], place)
    if as_json:
        print(json.dumps(without_nan([dataclasses.asdict(trial) for trial in trials]), indent=1))
        say(_conclusion(runs[0], trials))
        return
    console = terminal.console()
    if trials:
        rows = [
            {
                "overrides": " ".join(trial.overrides) or "(control)",
                "from step": trial.from_step,
                trials[0].metric_name: trial.metric,
                "result": trial.verdict,
            }
            for trial in trials
        ]
        console.print(terminal.table_of("Trials", rows, list(rows[0])))
    console.print(terminal.text(_conclusion(runs[0], trials), "bold"), soft_wrap=True)


def _conclusion(run: Run, trials: list[Trial]) -> str:
    faults = faults_of(run)
    rules = " and ".join(dict.fromkeys(finding.rule for finding in faults))
    if not faults:
        return "This run has no warning or error, so there is nothing to cure."
    if not trials:
        return f"No override can cure {rules}, so nothing was tried. {faults[0].advice}"
    control, cured = trials[0], [trial for trial in trials if trial.cured]
    if not control.findings:
        return f"Nothing is shown: {rules} did not come back in the unchanged control."
    if not cured:
        return f"Nothing helped: none of these overrides cured {rules}. The finding's advice was: {faults[0].advice}"
    pick = max if control.higher_is_better else min
    best = pick(cured, key=lambda trial: trial.metric or 0.0)
    against = "where the control diverged" if control.metric is None else f"against the control's {control.metric:.3g}"
    return (
        f"{len(cured)} of {len(trials) - 1} trials cured {rules}. The best was {' '.join(best.overrides)}, with a "
        f"{best.metric_name} of {best.metric:.3g} {against}. Each ran once, with the run's own seed."
    )
