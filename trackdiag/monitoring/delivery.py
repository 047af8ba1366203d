"""Off the training thread, a sample is pooled over ranks, summarised, diagnosed, and given to the sinks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackdiag.capture.ranks.pooling import Ranks
from trackdiag.capture.sample import Sample
from trackdiag.core.clock import When
from trackdiag.core.notices import InputError, Notices, Reason, say
from trackdiag.core.observations import Observation
from trackdiag.core.records import Report
from trackdiag.diagnosis.engine import Diagnosis
from trackdiag.sinks import Sink
from trackdiag.sinks.record import RecordSink
from trackdiag.store.folders import new_folder
from trackdiag.store.history import History, part_at
from trackdiag.store.metrics import to_meta


class Delivery:
    """Does a watch's work on the monitor's thread: it makes each report, runs the rules, and calls the sinks.

    `meta` describes the run in its record. With no `dir`, the record gets a new folder.
    """

    def __init__(
        self,
        sinks: Sequence[Sink],
        dir: Path | None,
        meta: dict[str, Any],
        assemble: Callable[[Sample], tuple[Report, Mapping[str, Reason]]],
        ranks: Ranks,
        diagnosis: Diagnosis,
        notices: Notices,
    ) -> None:
        self.dir, self.diagnosis = dir, diagnosis
        self.latest: Report | None = None
        self.begun = False
        self.findings_before_latest = 0
        self._sinks, self._meta, self._assemble = list(sinks), meta, assemble
        self._ranks, self._notices = ranks, notices
        self._record: RecordSink | None = None
        self._unrecorded: list[Observation] = []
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
            if self._record.resume(state["step"], state.get("record"), state.get("findings"), state.get("kept")):
                history = self._record.read()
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
            if (pooled := self._ranks.pool(sample)) is not None:
                self._deliver(pooled)

    def while_joined(self, is_over: bool) -> None:
        """This rank has run out of inputs inside DDP's `Join`. With `is_over`, so have all the others."""
        with self._guard("summarising a sample"):
            self._ranks.while_joined(is_over, self._deliver)

    def _deliver(self, sample: Sample) -> None:
        with self._guard("summarising a sample"):
            report, withheld = self._assemble(sample)
            for reason in dict.fromkeys(withheld.values()):  # a fault has already been told, under the same cause
                subjects = " and ".join(sorted(key for key, why in withheld.items() if why == reason))
                message = f"{subjects} withheld from step {report.step}: {reason.text}"
                self._notices.once(reason.cause or reason.text, message)
            if not sample.late:
                if self.latest is None or self.latest.step != report.step:
                    self.findings_before_latest = len(self.diagnosis.findings)
                self.latest = report
            self.report(report)

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        with self._guard("reading a logged value"):
            for key in sorted(values.keys() & (self.latest.scalars.keys() if self.latest else ()))[:1]:
                message = f"you logged {key}, which trackdiag also measures, so yours hides it. Use another key"
                self._notices.once("logged key", message)
            self.report(Report(step, values, sampled=False))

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

    def close(self, step: int) -> None:
        with contextlib.ExitStack() as stack:  # all of them, even if one raises
            stack.callback(setattr, self, "_sinks", [])
            for sink in reversed(self._sinks):
                stack.callback(self._close_sink, sink)
            if found := self.diagnosis.finish():
                self.report(Report(step, findings=found, sampled=False))
            if step and self._ranks.rank == 0 and (text := self.diagnosis.all_clear()):
                say(text)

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


def _label(sink: Sink) -> str:
    return "the local record" if isinstance(sink, RecordSink) else f"the sink {type(sink).__name__}"
