"""The W&B sink: scalars and histograms at each sample, tables and charts less often and at the end."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trackdiag.notices import Notices
from trackdiag.records import Report, StatsTable
from trackdiag.sinks.keys import Keys
from trackdiag.sinks.wandb_outbox import Outbox, is_open, outbox_of


class WandbSink:
    def __init__(
        self, run: Any, *, commit: bool, name: str, first_media: int, notices: Notices, flush: Callable[[], None]
    ) -> None:
        """`run=None` is whichever run is active. `flush` makes the monitor hand over all that it holds."""
        self._run, self._commit, self._name = run, commit, name
        self._notices, self._flush = notices, flush
        self.record: Path | None = None  # charts over time are drawn from it
        self._outbox: Outbox | None = None
        self._keys = Keys(notices)
        self._latest = Report(0)
        self._media_are_current = True
        self._next_media = first_media

    def attach(self, step: int) -> None:
        """Find the run. Call on the training thread, so that a `finish` that follows at once already waits for us."""
        run = self._run if self._run is not None else getattr(sys.modules.get("wandb"), "run", None)
        if run is None or (self._outbox is not None and self._outbox.run is run and not self._outbox.closed):
            return
        if not is_open(run):
            if self._run is not None and not getattr(run, "disabled", False):
                self._notices.once("finished", "the W&B run has finished, so samples go only to the local record")
            return
        self._detach()
        outbox = outbox_of(run)
        outbox.live |= self._commit
        names = itertools.chain([self._name], (f"{self._name or 'model'}{i}" for i in itertools.count(2)))
        name = next(name for name in names if outbox.models.get(name, -1) < max(step, 1))
        if name != self._name:
            self._notices.once(
                "name",
                f"another watch has these steps in this W&B run, so this one's keys have '{name}.'. name= sets that",
            )
        outbox.models[name] = math.inf
        outbox.before_finish.append(self._before_finish)
        self._keys, self._outbox = Keys(self._notices, name), outbox

    def _detach(self) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is not None and not outbox.closed:
            outbox.models[self._keys.model] = self._latest.step
            outbox.before_finish.remove(self._before_finish)

    def log(self, report: Report) -> None:
        outbox = self._outbox
        if outbox is None or outbox.closed:
            return
        if not report.sampled:
            outbox.put_logged(report.step, report.scalars)
            return
        tensors = sum(map(len, report.tensors.values()))
        outbox.put_sample(report.step, functools.partial(row_of, report, self._keys), tensors)
        self._latest = _brought_up_to_date(self._latest, report)
        self._media_are_current = False
        # Each table is a file and an artifact. Doubling the gap keeps a run of any length under W&B's file limit.
        if report.step >= self._next_media:
            self._next_media = 2 * report.step
            self._send_media()

    def _send_media(self) -> None:
        from trackdiag.sinks.wandb_media import media_of

        if self._outbox is not None and not self._outbox.closed and not self._media_are_current:
            self._media_are_current = True
            self._outbox.put_sample(self._latest.step, functools.partial(media_of, self._latest, self._keys))

    def _before_finish(self) -> None:
        self._flush()
        self._send_media()

    def wait(self) -> None:
        if self._outbox is not None:
            self._outbox.wait()
            if self._notices.strict and self._outbox.error is not None:
                error, self._outbox.error = self._outbox.error, None
                raise error

    def close(self) -> None:
        self._send_media()
        self.wait()
        self._detach()


def _brought_up_to_date(latest: Report, report: Report) -> Report:
    """The newest of everything: probes, and optimizers of different pace, each report only their own part."""
    tensors = dict(latest.tensors)
    for signal, table in report.tensors.items():
        earlier = tensors.get(signal, table)
        tensors[signal] = table if earlier.names == table.names else StatsTable.joined([earlier, table])
    return Report(max(report.step, latest.step), {}, tensors, {**latest.attributions, **report.attributions})


def row_of(report: Report, keys: Keys) -> dict[str, Any]:
    import wandb

    row: dict[str, Any] = keys.scalars(report)
    for key, counts, edges in keys.histograms(report):
        row[key] = wandb.Histogram(np_histogram=(counts, edges))
    return row
