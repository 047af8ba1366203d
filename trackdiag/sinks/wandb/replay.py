"""Sends a stored record's rows to a W&B run, as a live watch would have."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trackdiag.core.notices import Notices
from trackdiag.core.records import Report
from trackdiag.sinks.wandb.outbox import outbox_of
from trackdiag.sinks.wandb.sink import WandbSink
from trackdiag.store.history import History, stored_reports


@contextlib.contextmanager
def replaying(run: Any, history: History, options: Mapping[str, Any]) -> Iterator[WandbSink]:
    """A sink for stored reports, with the keys of a watch that had these `options`.

    It is not held to W&B's rate limit, and a live watch may use the same name and steps afterwards.
    """
    outbox = outbox_of(run)
    sink = WandbSink(
        run,
        commit=True,
        name=options.get("name") or "",
        detail=options.get("detail", "auto"),
        public_presets=options.get("public_presets", False),
        first_media=math.inf,
        notices=Notices(),
        flush=lambda: None,
        read_record=lambda: history,
    )
    with outbox.forgetting_names(), outbox.rate_limited(False):
        sink.attach(sys.maxsize)
        try:
            yield sink
            sink.release()
        finally:
            sink.detach()


def rows_from(history: History, first: int = 0) -> Iterator[Report]:
    """The reports from step `first` on. Their findings are left out, because each would raise an alert again."""
    for report in stored_reports(history, histograms=True, first=first):
        yield dataclasses.replace(report, findings=())
