"""`Monitor`: the running watch, which hands samples and logged values from the training thread to the queue."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trackdiag.capture.assemble import assemble
from trackdiag.capture.checks.inspector import Inspector
from trackdiag.capture.clock.graphs import is_captured
from trackdiag.capture.layers import Layers
from trackdiag.capture.logged import Logged
from trackdiag.capture.measurer import Measurer
from trackdiag.capture.ranks.joins import Joins
from trackdiag.capture.ranks.pooling import Ranks
from trackdiag.capture.sample import Sample
from trackdiag.capture.sampler import Sampler
from trackdiag.core.notices import InputError, Notices, refuse_newer
from trackdiag.core.observations import Observation
from trackdiag.core.records import Finding, Report, is_numbered
from trackdiag.diagnosis.engine import Diagnosis
from trackdiag.diagnosis.selection import chosen_rules, declared_charts
from trackdiag.measurements.catalog import chosen_measurements
from trackdiag.monitoring.delivery import Delivery
from trackdiag.monitoring.last_sample import LastSample
from trackdiag.monitoring.logged_values import LoggedValues
from trackdiag.monitoring.options import WatchOptions
from trackdiag.monitoring.probing import Probes
from trackdiag.monitoring.work_queue import WorkQueue
from trackdiag.sinks.console import ConsoleSink
from trackdiag.sinks.wandb.sink import WandbSink
from trackdiag.store.metrics import to_meta

STATE_VERSION = 1
_SAMPLES_BEFORE_MEDIA = 4
_NO_STEP = (
    "the watch saw no optimizer step, so it measured nothing. Perhaps training had not begun, the optimizer holds "
    "another model's parameters, or a GradScaler skipped every step. If you update the weights by hand, or the "
    "optimizer holds copies of them, put each update inside `with monitor.manual_step():`"
)


class Monitor:
    """A running watch, as `trackdiag.watch` returns it. Log your loss to it, and read its findings.

    Example:
        >>> import tempfile, torch, trackdiag
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tempfile.TemporaryDirectory() as folder, trackdiag.watch(model, dir=folder) as monitor:
        ...     loss = model(torch.ones(1, 4)).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     monitor.log({"loss": loss})
        >>> monitor.step, monitor.findings, monitor.closed
        (1, [], True)
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        optimizers: Sequence[Optimizer] | None,
        options: WatchOptions,
        dir: Path | None,
    ) -> None:
        self._model, self._notices = layers.root, (notices := Notices(options.strict))
        self._last = LastSample(options.total_steps, options.every)
        self._probes = Probes(options.probes, options.every, self._last, notices)
        self._pid = os.getpid()
        self._ranks = Ranks(layers.parameters, options.distributed)
        rules = chosen_rules(options.rules)
        measurer = Measurer(chosen_measurements(options.measure, options.attention, tuple(options.signals)), notices)
        self._measurer = measurer
        self._wandb: WandbSink | None = None
        if options.run is not False:
            self._wandb = WandbSink(
                options.run,
                commit=options.commit,
                name=options.name,
                detail=options.detail,
                public_presets=options.public_presets,
                first_media=_SAMPLES_BEFORE_MEDIA * max(options.every, 50),
                notices=notices,
                flush=self._drain,
                read_record=lambda: self._delivery.read_record(),  # the delivery is made below, with this sink
            )
        layer_types = {name: type(part).__name__ for name, part in layers.modules.items() if is_numbered(name)}
        meta = {
            "model": type(layers.root).__name__,
            "every": options.every,
            "rules": bool(rules),
            "rule_charts": declared_charts(options.rules),
            "metrics": to_meta(measurer.metrics),
            "layer_types": layer_types,
        }
        self._delivery = Delivery(
            [*([self._wandb] if self._wandb else []), ConsoleSink(), *options.sinks],
            dir,
            meta,
            functools.partial(assemble, measurer=measurer, histograms=options.histograms),
            self._ranks,
            Diagnosis(rules, notices.fault, [metric.name for metric in measurer.metrics], layer_types),
            notices,
        )
        self._queue = WorkQueue(self._delivery.flush)
        self._step = 0
        self._inspector: Inspector | None = None
        if rules and options.checks and self._ranks.will_write():  # before the sampler, so that causes come first
            self._inspector = Inspector(
                model,
                layers,
                options.every,
                self._observed,
                lambda: self.dir if options.keep_batches else None,
                notices,
            )
        self._sampler: Sampler | None = Sampler(
            layers, optimizers, options, measurer, notices, on_sample=self._sampled, on_step=self._stepped
        )
        self._logged = LoggedValues(self._sampler, self._inspector, self._values_read, watches_the_loss=bool(rules))
        self._joins = Joins(self._ranks, self._sampler, notices, self._joined)
        atexit.register(self.close)

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._step if self._sampler is None else self._sampler.step

    @property
    def dir(self) -> Path | None:
        """The folder of the local record."""
        return self._delivery.dir

    @property
    def latest(self) -> Report | None:
        """The newest sample that has reached the sinks. Call `flush` first to be sure of the newest taken."""
        return self._delivery.latest

    @property
    def findings(self) -> list[Finding]:
        """What the rules have found in the samples that have reached the sinks."""
        return list(self._delivery.diagnosis.findings)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._sampler is None

    @property
    def _abandoned(self) -> bool:
        return self._sampler is not None and self._sampler.abandoned

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers or one-element tensors at the latest optimizer step. Call it after `optimizer.step()`.

        Args:
            values: By key, such as `{"loss": loss}`. A nested dict's keys are joined with a slash. A tensor on a GPU
                is read later, so logging it does not wait for the device.
        """
        if is_captured(self._notices):
            return
        logged = Logged(values)
        if self._sampler is None:
            self._notices.once("closed", "log was called after close, and its values were not recorded")
        elif self._ranks.rank == 0 and not self._forked():
            self._find_run()
            self._logged.add(logged, may_sample=self._ranks.size == 1)  # ranks must sample together

    def manual_step(
        self, parameters: Iterable[nn.Parameter] | None = None, lr: float | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Measure what runs inside a `with` block as one optimizer step.

        Use it where no torch optimizer steps the model's own parameters: you update them by hand, or the optimizer
        holds copies of them. Enter the block when the gradients are in `.grad`, and leave it once the weights are new.

        Args:
            parameters: The parameters that this update trains. By default they are all of the model's. Each set
                counts its own steps, as an optimizer does.
            lr: The learning rate, to be recorded as `global/lr`.

        Example:
            >>> import tempfile, torch, trackdiag
            >>> model = torch.nn.Linear(4, 1, bias=False)
            >>> with tempfile.TemporaryDirectory() as folder, trackdiag.watch(model, dir=folder) as monitor:
            ...     model(torch.ones(1, 4)).sum().backward()
            ...     with monitor.manual_step(lr=0.5):
            ...         model.weight.data -= 0.5 * model.weight.grad
            >>> round(monitor.latest.tensors["update"]["weight"].norm, 3)
            1.0
        """
        if self._sampler is None:
            return contextlib.nullcontext()
        own = list(self._model.parameters())
        chosen = own if parameters is None else list(parameters)
        if not chosen or not set(map(id, own)).issuperset(map(id, chosen)):
            raise InputError("manual_step takes parameters of the watched model, not copies of them or an empty list")
        return self._sampler.manual_step(chosen, None if lr is None else float(lr))

    def flush(self) -> None:
        """Return once all samples so far are handed to the sinks."""
        self._drain()
        if self._wandb is not None:
            self._wandb.wait()
        self._queue.raise_error()

    def state_dict(self) -> dict[str, Any]:
        """Return what a later process needs to continue this watch. The record is first written up to this step."""
        if self._sampler is None:
            raise RuntimeError("this monitor is closed")
        self._drain()
        return {
            "version": STATE_VERSION,
            **self._logged.state_dict(),
            "wandb": {} if self._wandb is None else self._wandb.state_dict(),
            **self._delivery.state_dict(),
            **self._sampler.state_dict(),
            **self._last.state_dict(self.step, self._delivery.findings_before_latest),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue an earlier watch. Call it right after `watch`, before any step.

        Args:
            state: What `state_dict` returned. A record in the watch's `dir` is continued from that step.
        """
        if self._sampler is None or self._sampler.step or self._delivery.begun:
            raise RuntimeError("call load_state_dict right after watch, before any step or log")
        if not isinstance(state, Mapping) or "version" not in state:
            raise InputError("this is not the state_dict of a trackdiag Monitor")
        refuse_newer("this state_dict", "monitor", state["version"], STATE_VERSION)
        state = self._last.resumed(state)
        self._sampler.load_state_dict(state)
        if self._inspector is not None:
            self._inspector.resume(state["step"])
        self._delivery.resume(state)
        if self._wandb is not None:
            self._wandb.resume(state.get("wandb", {}), self.findings)
        self._logged.load_state_dict(state)
        self._prepare_for_the_last_sample(state["step"])

    def mark_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Note that a checkpoint was saved at this step, so that charts can show it.

        Args:
            path: The checkpoint's file or folder.
        """
        self._queue.put_light(functools.partial(self._delivery.checkpoint, self.step, path))

    def close(self) -> None:
        """Remove every hook and finish the record. It may be called twice, and runs at exit."""
        self._close(after_an_error=False)

    def _close(self, after_an_error: bool) -> None:
        if self._sampler is None or os.getpid() != self._pid:  # a forked worker has no part in the record
            return
        sampler = self._sampler
        sampler.close()
        self._joins.close()
        try:
            inspector, self._inspector = self._inspector, None
            if inspector is not None:
                inspector.close(is_complete=not after_an_error)
            sampler.send_waiting()
            self._logged.read_all()
            self._logged.note_skips()
            if self._joins.is_inside and not after_an_error:
                self._queue.put(self._delivery.leave_join)
        finally:
            self._step, self._sampler = sampler.step, None
            del self._model, self._joins, self._measurer, self._logged, self._probes
            atexit.unregister(self.close)
            self._queue.put(functools.partial(self._delivery.close, self._step))
            self._queue.close()
        if not (self._step or after_an_error or any(finding.rule == "optimizer" for finding in self.findings)):
            self._notices.once("no step", _NO_STEP)
        self._queue.raise_error()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close(after_an_error=error_type is not None)

    def __deepcopy__(self, _memo: Any) -> Monitor:
        return self  # one kept on a model must not stop the model from being copied

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # nor from being pickled

    def _find_run(self, for_a_sample: bool = False, step: int = 0) -> None:
        if self._wandb is not None and self._ranks.rank == 0:
            try:
                self._wandb.attach(max(step, self.step))
                if for_a_sample:
                    self._wandb.expect_sample()
            except Exception as error:
                self._notices.fault("joining the W&B run", error)

    def _forked(self) -> bool:
        """A forked process has our hooks, but not our thread or our record."""
        if os.getpid() != self._pid and self._sampler is not None:
            self._notices.once("fork", "this process was forked after watch, so it is not measured. Call watch in it")
        return os.getpid() != self._pid

    def _values_read(self, step: int, values: dict[str, float]) -> None:
        self._queue.put_light(functools.partial(self._delivery.logged, step, values))

    def _sampled(self, sample: Sample) -> None:
        if self._forked():
            return
        if self._sampler is not None and self.latest is not None and self.latest.scalars.get("global/grad_nonfinite"):
            self._sampler.trace_nonfinite()
        self._logged.read_all()  # the sample has waited for the device, and must come after them
        self._ranks.join()
        self._joins.listen()
        self._find_run(for_a_sample=True)
        self._queue.put(functools.partial(self._delivery.sample, sample))
        self._queue.raise_error()

    def _joined(self, is_over: bool) -> None:
        self._find_run()
        self._queue.put_light(functools.partial(self._delivery.while_joined, is_over))

    def _observed(self, observations: list[Observation]) -> None:
        if not self._forked():
            self._logged.read_all()
            self._find_run(step=observations[-1].step)
            self._queue.put(functools.partial(self._delivery.observed, observations))

    def _stepped(self, step: int) -> None:
        if self._inspector is not None:
            self._inspector.stepped(step)
        if self._ranks.rank and self._sampler is not None:  # rank 0 may be waiting for it
            self._sampler.send_early()
        if step == self._last.step and self._sampler is not None and not self._sampler.took_an_extra_sample:
            self._last.forget()
        if self._sampler is not None and self._probes and not self._forked():
            for report in self._probes.reports(self._model, step):
                self._logged.read_all()
                self._find_run(for_a_sample=True)
                self._queue.put(functools.partial(self._delivery.report, report))
        self._prepare_for_the_last_sample(step)

    def _prepare_for_the_last_sample(self, step: int) -> None:
        if self._last.comes_after(step) and self._sampler is not None and not self._forked():
            self._queue.wait()
            self._last.remember(self._measurer.state_dict())

    def _drain(self) -> None:
        if self._sampler is not None:
            self._sampler.send_waiting()
            self._logged.read_all()
            self._queue.wait()
