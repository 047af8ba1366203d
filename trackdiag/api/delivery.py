"""Off the training thread, a sample is pooled over ranks, summarised, diagnosed, and given to the sinks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackdiag.api.cost import Cost
from trackdiag.core.clock import When
from trackdiag.core.endings import Ending
from trackdiag.core.listings import Listing
from trackdiag.core.notices import InputError, Notices, say
from trackdiag.core.observations import Observation
from trackdiag.core.records import Report
from trackdiag.rules.engine import Diagnosis
from trackdiag.sampling.assemble import assemble
from trackdiag.sampling.distributed.pooling import Ranks
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.sample import Sample
from trackdiag.sinks import Sink
from trackdiag.sinks.record import RecordSink
from trackdiag.store.folders import new_folder
from trackdiag.store.history import History, found_keys, part_at
from trackdiag.store.metrics import to_meta
from trackdiag.store.status import status_meta


class Delivery:
    """Does a watch's work on the monitor's thread: it makes each report, runs the rules, and calls the sinks.

    `meta` describes the run in its record. With no `dir`, the record gets a new folder.
    """

    def __init__(
        self,
        sinks: Sequence[Sink],
        dir: Path | None,
        meta: dict[str, Any],
        measurer: Measurer,
        histograms: bool,
        ranks: Ranks,
        diagnosis: Diagnosis,
        notices: Notices,
    ) -> None:
        self.dir, self.diagnosis = dir, diagnosis
        self.latest: Report | None = None
        self.begun = False
        self.cost = Cost(notices.stopwatches, meta["every"])
        self._sinks, self._meta, self._measurer, self._histograms = list(sinks), meta, measurer, histograms
        self._ranks, self._notices = ranks, notices
        self._record: RecordSink | None = None
        self._unrecorded: list[Observation] = []
        self._listings: list[Listing] = []  # not yet recorded either
        self._found_keys: set[str] = set()
        self._concluded_at: int | None = None
        self._meta |= status_meta(Ending("running"))
        if ranks.will_write():  # now, so that a folder which cannot be written fails at the call
            self._open_record()

    def state_dict(self) -> dict[str, Any]:
        if self._record is None:
            return {}
        return {"record": self._record.id, "findings": len(self.diagnosis.findings)}

    def resume(self, state: Mapping[str, Any]) -> None:
        if self._record is None:
            return
        try:
            if self._record.resume(state["step"], state.get("record"), state.get("findings")):
                self._record.describe(**status_meta(Ending("running")))
                history = self._record.read()
                self._found_keys |= found_keys(history)
                self.cost.resume(history.meta)
                # The steps before the resume may hold metrics that are no longer measured.
                now = {metric["name"] for metric in self._meta["metrics"]}
                self._meta["metrics"] += to_meta(
                    m for m in history.metrics.values() if history.steps and m.name not in now
                )
                self.diagnosis.resume(history)
                last = (part_at(history, When(step, step), histograms=True) for step in history.sample_steps()[-1:])
                self.latest = next(last, None)
                if self.latest is None and state["step"]:
                    say(f"{self.dir} holds no samples from before step {state['step']}, so its record begins there")
        except (InputError, OSError, sqlite3.Error) as error:
            self._notices.fault("going on with the local record", error)

    def read_record(self) -> History | None:
        return None if self._record is None else self._record.read()

    def sample(self, sample: Sample) -> None:
        with self._guard("summarising a sample"):
            for part in sample.parts:
                self._measurer.complete(part)
            if (pooled := self._ranks.pool(sample)) is not None:
                self._deliver(pooled)

    def while_joined(self, is_over: bool) -> None:
        """This rank has run out of inputs inside DDP's `Join`. With `is_over`, so have all the others."""
        with self._guard("summarising a sample"):
            self._ranks.while_joined(is_over, self._deliver)

    def _deliver(self, sample: Sample) -> None:
        with self._guard("summarising a sample"):
            report, withheld = assemble(sample, self._measurer, self._histograms)
            for reason in dict.fromkeys(withheld.values()):  # a fault has already been told, under the same cause
                subjects = " and ".join(sorted(key for key, why in withheld.items() if why == reason))
                message = f"{subjects} withheld from step {report.step}: {reason.text}"
                self._notices.once(reason.cause or reason.text, message)
            if not sample.late:
                self.latest = report
            self.report(report)
            if self.cost.is_due:
                self.describe(self.cost.meta())
            if advice := self.cost.advice():
                say(advice)

    def describe(self, meta: Mapping[str, Any]) -> None:
        """Change entries of the record's `meta`. That does not begin the record."""
        self._meta |= meta
        if self._record is not None and (self.begun or self._record.is_open):
            with self._guard("the local record"):
                # Entries with no status among them would be read as those of an old, finished run.
                self._record.describe(**{key: self._meta[key] for key in (*meta, "status", "host")})

    def logged(self, step: int, values: Mapping[str, float], found: frozenset[str]) -> None:
        """Values that the watch has `found` by itself go to the record and the rules, and to no other sink."""
        with self._guard("reading a logged value"):
            for key in sorted(values.keys() & (self.latest.scalars.keys() if self.latest else ()))[:1]:
                message = f"you logged {key}, which trackdiag also measures, so yours hides it. Use another key"
                self._notices.once("logged key", message)
            report = Report(step, values, sampled=False)
            if not found:
                if taken := {key for key in self._found_keys.intersection(values) if key.startswith("policy/")}:
                    self._found_keys -= taken  # it is the program's from now on, and so belongs in W&B
                    self.describe({"found_keys": sorted(self._found_keys)})
                self.report(report)
            elif self._ranks.rank == 0:
                self._keep_found(report, found)

    def _keep_found(self, report: Report, keys: frozenset[str]) -> None:
        self._begin()
        if not keys <= self._found_keys:
            self._found_keys |= keys
            self.describe({"found_keys": sorted(self._found_keys)})
        if report.scalars and self._record is not None:
            with self._guard("the local record"):
                self._record.log(report)
        if report.scalars and (findings := self.diagnosis.observe(report)):
            self._send(Report(report.step, findings=findings, sampled=False))

    def report(self, report: Report) -> None:
        if self._ranks.rank == 0:
            self._begin()
            if found := self.diagnosis.observe(report):
                report = dataclasses.replace(report, findings=found)
            self._send(report)

    def _send(self, report: Report) -> None:
        for sink in self._sinks:
            with self._guard(_label(sink)):
                sink.log(report)

    def observed(self, observations: Sequence[Observation]) -> None:
        """Mere notes do not begin the record, since that sets aside an earlier one which may yet be resumed."""
        if self._ranks.rank == 0:
            self._unrecorded += observations
            found = self.diagnosis.notice(observations)
            if found or self.begun:
                self._begin()
            if found:
                self._send(Report(found[-1].step, findings=found, sampled=False))

    def listed(self, *listings: Listing) -> None:
        """Source goes to the record alone, and does not begin it."""
        self._listings += listings
        if self._record is not None and (self.begun or self._record.is_open):
            with self._guard("the local record"):
                while self._listings:
                    self._record.listed(self._listings.pop(0))

    def checkpoint(self, step: int, path: str | os.PathLike[str]) -> None:
        self._begin()
        if self._record is not None:
            with self._guard("the local record"):
                self._record.mark_checkpoint(step, os.path.relpath(path, self._record.path.parent))

    def flush(self) -> None:
        for sink in self._sinks:
            if hasattr(sink, "flush"):
                with self._guard(_label(sink)):
                    sink.flush()

    def leave_join(self) -> None:
        """The watch is closing inside DDP's `Join`, so the other ranks may go on without it."""
        with self._guard("telling rank 0 that the watch is closed"):
            self._ranks.tell("closed")
        if self._ranks.rank == 0:
            self._notices.once(
                "closed inside Join",
                "the watch was closed inside Join, so the record lacks any steps that the other ranks take from here "
                "on. Begin the watch before the Join, and close it after",
            )

    def close(self, step: int, ending: Ending) -> None:
        with contextlib.ExitStack() as stack:  # all of them, even if one raises
            stack.callback(setattr, self, "_sinks", [])
            for sink in reversed(self._sinks):
                stack.callback(self._close_sink, sink)
            self.conclude(step, ending)

    def conclude(self, step: int, ending: Ending) -> None:
        """Run the rules as at the end, and say how the run ended. `go_on` takes that back."""
        if found := self.diagnosis.finish():
            self.report(Report(step, findings=found, sampled=False))
        self.describe(status_meta(ending) | self.cost.meta())
        is_news, self._concluded_at = step != self._concluded_at and ending.status == "finished", step
        if is_news and step and self._ranks.rank == 0 and (clear := self.diagnosis.all_clear()):
            say(f"{clear.brief} Details: trackdiag check {_as_typed(self.dir or Path())}")

    def go_on(self) -> None:
        self.describe(status_meta(Ending("running")))

    def _close_sink(self, sink: Sink) -> None:
        with self._guard(_label(sink)):
            sink.close()

    def _open_record(self) -> None:
        if self.dir is None:
            self.dir = new_folder()
            say(f"recording to {self.dir}; `trackdiag report` on that folder shows the charts")
        self._record = RecordSink(self.dir)
        self._sinks.insert(0, self._record)

    def _begin(self) -> None:
        if not self.begun and self._ranks.rank == 0:
            self.begun = True
            with self._guard("the local record"):
                if self._record is None:
                    self._open_record()
                if self._record is not None:
                    self._record.describe(id=self._record.id, **self._meta)
            self.listed()
        if self._unrecorded:
            observations, self._unrecorded = self._unrecorded, []
            if self._record is not None:
                with self._guard("the local record"):
                    self._record.observed(observations)

    @contextlib.contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notices.fault(what, error)


def _as_typed(folder: Path) -> str:
    with contextlib.suppress(ValueError, OSError):  # it is not below the working folder, or that is gone
        folder = folder.relative_to(Path.cwd())
    return shlex.quote(str(folder))


def _label(sink: Sink) -> str:
    return "the local record" if isinstance(sink, RecordSink) else f"the sink {type(sink).__name__}"
