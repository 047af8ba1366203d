"""`Outputs`: the training thread's end of the queue that leads to the rules, the record and the other sinks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trackdiag.api.delivery import Delivery
from trackdiag.api.options import WatchOptions
from trackdiag.api.work_queue import WorkQueue
from trackdiag.core.endings import Ending
from trackdiag.core.listings import Listing
from trackdiag.core.notices import Notices
from trackdiag.core.observations import Observation
from trackdiag.core.records import Finding, Report, is_numbered
from trackdiag.rules.coverage import first_steps
from trackdiag.rules.engine import Diagnosis
from trackdiag.rules.rule import Rule
from trackdiag.rules.selection import declared_charts
from trackdiag.sampling.distributed.pooling import Ranks
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.sample import Sample
from trackdiag.sinks.console import ConsoleSink
from trackdiag.sinks.wandb.sink import WandbSink
from trackdiag.store.metrics import to_meta

_SAMPLES_BEFORE_MEDIA = 4


class Outputs:
    """Builds a watch's sinks and its `Delivery`, and queues the delivery's work for the monitor's thread.

    Args:
        step: Gives the watch's step.
        drain: Returns once all that the watch has taken so far is delivered.
    """

    def __init__(
        self,
        layers: Layers,
        options: WatchOptions,
        dir: Path | None,
        rules: Mapping[str, Rule],
        measurer: Measurer,
        ranks: Ranks,
        notices: Notices,
        *,
        step: Callable[[], int],
        drain: Callable[[], None],
    ) -> None:
        self.wandb: WandbSink | None = None
        if options.run is not False:
            self.wandb = WandbSink(
                options.run,
                commit=options.commit,
                name=options.name,
                detail=options.detail,
                public_presets=options.public_presets,
                pictures=options.pictures,
                first_media=_SAMPLES_BEFORE_MEDIA * max(options.every, 50),
                notices=notices,
                step=step,
                flush=drain,
                read_record=lambda: self.delivery.read_record(),  # the delivery is made below, with this sink
            )
        layer_types = {name: type(part).__name__ for name, part in layers.modules.items() if is_numbered(name)}
        meta = {
            "model": type(layers.root).__name__,
            "every": options.every,
            "rules": bool(rules),
            "rule_charts": declared_charts(rules),
            "rule_steps": first_steps(rules),
            "metrics": to_meta(measurer.metrics),
            "layer_types": layer_types,
        }
        self.delivery: Delivery = Delivery(
            [*([self.wandb] if self.wandb else []), ConsoleSink(), *options.sinks],
            dir,
            meta,
            measurer,
            options.histograms,
            ranks,
            Diagnosis(rules, notices.fault, [metric.name for metric in measurer.metrics], layer_types),
            notices,
        )
        self.queue = WorkQueue(notices.stopwatches.reporting.timed(self.delivery.flush), notices.stopwatches.other)
        self._reporting = notices.stopwatches.reporting

    @property
    def findings(self) -> list[Finding]:
        return list(self.delivery.diagnosis.findings)

    def state_dict(self) -> dict[str, Any]:
        return {"wandb": {} if self.wandb is None else self.wandb.state_dict(), **self.delivery.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.delivery.resume(state)
        if self.wandb is not None:
            self.wandb.resume(state.get("wandb", {}), self.findings)

    def sample(self, sample: Sample) -> None:
        if not sample.late:
            self.delivery.cost.sampled(sample.step)
        self.queue.put(functools.partial(self._reporting.run, self.delivery.sample, sample))
        self.queue.raise_error()

    def report(self, report: Report) -> None:
        self.queue.put(functools.partial(self.delivery.report, report))

    def observed(self, observations: list[Observation]) -> None:
        self.queue.put(functools.partial(self.delivery.observed, observations))

    def logged(self, step: int, values: dict[str, float], found: frozenset[str]) -> None:
        self.queue.put_light(functools.partial(self.delivery.logged, step, values, found))

    def skipped(self, step: int, values: Mapping[str, float]) -> None:
        self.report(Report(step, {key: float(value) for key, value in values.items()}, sampled=False))

    def listed(self, listing: Listing) -> None:
        self.queue.put_light(functools.partial(self.delivery.listed, listing))

    def describe(self, meta: Mapping[str, Any]) -> None:
        self.queue.put_light(functools.partial(self.delivery.describe, meta))

    def checkpoint(self, step: int, path: str | os.PathLike[str]) -> None:
        self.queue.put_light(functools.partial(self.delivery.checkpoint, step, path))

    def while_joined(self, is_over: bool) -> None:
        self.queue.put_light(functools.partial(self.delivery.while_joined, is_over))

    def leave_join(self) -> None:
        self.queue.put(self.delivery.leave_join)

    def conclude(self, step: int, ending: Ending) -> None:
        self.queue.put(functools.partial(self.delivery.conclude, step, ending))
        self.queue.wait()

    def go_on(self) -> None:
        self.queue.put(self.delivery.go_on)

    def close(self, step: int, ending: Ending, patience: float | None) -> None:
        self.queue.put(functools.partial(self.delivery.close, step, ending))
        self.queue.close(patience)
