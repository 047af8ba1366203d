"""The coordinator of one watch: what training hands over goes through the queue to the sinks."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackdiag.capture.assemble import assemble
from trackdiag.capture.clock import is_due
from trackdiag.capture.layers import Layers
from trackdiag.capture.logged import Logged
from trackdiag.capture.piece import Sample, Wanted
from trackdiag.capture.ranks import Ranks
from trackdiag.capture.sampler import Sampler
from trackdiag.diagnosis.engine import Diagnosis, Rule
from trackdiag.diagnosis.gradients import SKIPS_IN_A_ROW
from trackdiag.diagnosis.logged import LossAlarm
from trackdiag.notices import InputError, Notices, say
from trackdiag.probes import Probe, run_probe
from trackdiag.records import Finding, Report, loss_key
from trackdiag.sinks import Sink
from trackdiag.sinks.console import ConsoleSink
from trackdiag.sinks.queue import WorkQueue
from trackdiag.sinks.record import RecordSink
from trackdiag.sinks.wandb import WandbSink

DEFAULT_FOLDER = Path("trackdiag-runs")
STATE_VERSION = 1
_SAMPLES_BEFORE_MEDIA = 4
_SKIPS_WORTH_NOTING = 10
_NO_STEP = (
    "the watch saw no optimizer step, so it measured nothing. Perhaps training had not begun, the optimizer holds "
    "another model's parameters or copies of them, the weights are updated without a torch.optim.Optimizer, "
    "or a GradScaler skipped every step"
)


class Monitor:
    """A running watch. `trackdiag.watch` makes it."""

    def __init__(
        self,
        layers: Layers,
        optimizers: Sequence[Any] | None,
        *,
        every: int,
        wanted: Wanted,
        scaler: Any,
        probes: Sequence[Probe],
        rules: Mapping[str, Rule],
        sinks: Sequence[Sink],
        run: Any,
        commit: bool,
        name: str,
        dir: Path | None,
        distributed: bool,
        strict: bool,
    ) -> None:
        self._every, self._histograms, self._probes = every, wanted.histograms, list(probes)
        self._model, self._model_name = layers.root, type(layers.root).__name__
        self._notices = Notices(strict)
        self._pid = os.getpid()
        self._ranks = Ranks(layers.parameters, distributed)
        self._dir, self._record = dir, None  # type: Path | None, RecordSink | None
        self._described = False
        self._diagnosis, self._has_rules = Diagnosis(rules, self._notices.fault), bool(rules)
        self._alarm, self._losses = LossAlarm(), deque[Logged](maxlen=8)
        self._logs_mid_step = False
        self._logged_at: tuple[int, frozenset[str]] = 0, frozenset()
        self._latest: Report | None = None
        self._wandb = None if run is False else WandbSink(
            run, commit=commit, name=name, first_media=_SAMPLES_BEFORE_MEDIA * max(every, 50), notices=self._notices,
            flush=self._drain,
        )  # fmt: skip
        self._sinks: list[Sink] = [*([self._wandb] if self._wandb else []), ConsoleSink(), *sinks]
        self._record_tried = self._ranks.will_write()
        if self._record_tried:
            self._open_record()
        self._queue = WorkQueue(self._flush_sinks)
        self._step = 0
        self._sampler: Sampler | None = Sampler(
            layers, optimizers, every=every, wanted=wanted, scaler=scaler, notices=self._notices,
            on_sample=self._sampled, on_step=self._stepped,
        )  # fmt: skip
        atexit.register(self.close)

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._step if self._sampler is None else self._sampler.step

    @property
    def dir(self) -> Path | None:
        """The folder of the local record."""
        return self._dir

    @property
    def latest(self) -> Report | None:
        """The newest sample that has reached the sinks. Call `flush` first to be sure of the newest taken."""
        return self._latest

    @property
    def findings(self) -> list[Finding]:
        """What the rules have found in the samples that have reached the sinks."""
        return list(self._diagnosis.findings)

    @property
    def closed(self) -> bool:
        return self._sampler is None

    @property
    def _abandoned(self) -> bool:
        return self._sampler is not None and self._sampler.abandoned

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers or one-element tensors at the latest optimizer step. Call it after `optimizer.step()`."""
        logged = Logged(values)
        if self._sampler is None:
            self._notices.once("closed", "log was called after close, and its values were not recorded")
        elif self._ranks.rank == 0 and not self._forked():
            sampler, (step, keys) = self._sampler, self._logged_at
            again = step == sampler.step and not keys.isdisjoint(logged.keys)
            self._logged_at = sampler.step, logged.keys | keys if step == sampler.step else logged.keys
            self._logs_mid_step |= again
            # The loss of a step that a scaler skipped must not replace that of the last real one.
            if (again or not sampler.step) and self._note_skips(sampler):
                return
            self._find_run()
            self._queue.put_light(functools.partial(self._deliver_logged, sampler.step, logged))
            if self._has_rules and self._ranks.size == 1:  # ranks must sample together
                self._watch_the_loss(sampler, logged)

    def flush(self) -> None:
        """Return once all samples so far are handed to the sinks."""
        self._drain()
        if self._wandb is not None:
            self._wandb.wait()
        self._queue.raise_error()

    def state_dict(self) -> dict[str, Any]:
        """What a later process needs to go on with this watch. It flushes, so the record is whole up to here."""
        if self._sampler is None:
            raise RuntimeError("this monitor is closed")
        self._drain()
        return {"version": STATE_VERSION, "alarm": dict(vars(self._alarm)), **self._sampler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, before the first step. A record in `dir` is continued from that step."""
        if self._sampler is None or self._sampler.step or self._described:
            raise RuntimeError("call load_state_dict right after watch, before any step or log")
        if not isinstance(state, Mapping) or "version" not in state:
            raise InputError("this is not the state_dict of a trackdiag Monitor")
        if state["version"] > STATE_VERSION:
            raise InputError(f"this monitor state has format version {state['version']}; upgrade trackdiag to load it")
        self._sampler.load_state_dict(dict(state))
        if self._record is not None:
            self._record.resume(state["step"])
            self._diagnosis.resume(self._record.read())
        vars(self._alarm).update(state["alarm"])

    def mark_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Note that a checkpoint was saved at this step, so that charts can show it."""
        step = self.step

        def mark() -> None:
            if (record := self._writable_record()) is not None:
                with self._guard("the local record"):
                    record.mark_checkpoint(step, os.path.relpath(path, record.path.parent))

        self._queue.put_light(mark)

    def close(self) -> None:
        """Remove every hook and finish the record. It may be called twice, and runs at exit."""
        if self._sampler is None or os.getpid() != self._pid:  # a forked worker has no part in the record
            return
        sampler = self._sampler
        sampler.close()
        try:
            sampler.send()
            self._note_skips(sampler)
        finally:
            self._step, self._sampler, self._probes = sampler.step, None, []
            del self._model
            atexit.unregister(self.close)
            self._queue.put(self._close_sinks)
            self._queue.close()
        if not self._step:
            self._notices.once("no step", _NO_STEP)
        self._queue.raise_error()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _memo: Any) -> Monitor:
        return self  # one kept on a model must not stop the model from being copied

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # nor from being pickled

    # On the training thread.

    def _find_run(self) -> None:
        if self._wandb is not None and self._ranks.rank == 0:
            try:
                self._wandb.attach(self.step)
            except Exception as error:
                self._notices.fault("joining the W&B run", error)

    def _forked(self) -> bool:
        """A forked process has our hooks, but not our thread or our record."""
        if os.getpid() != self._pid and self._sampler is not None:
            self._notices.once("fork", "this process was forked after watch, so it is not measured. Call watch in it")
        return os.getpid() != self._pid

    def _note_skips(self, sampler: Sampler) -> int:
        skips = 0 if sampler.scales is None else sampler.scales.skipped_in_a_row()
        if skips >= _SKIPS_WORTH_NOTING:
            self._queue.put_light(
                functools.partial(self._deliver_logged, sampler.step, Logged({SKIPS_IN_A_ROW: skips}))
            )
        return skips

    def _watch_the_loss(self, sampler: Sampler, logged: Logged) -> None:
        """A loss that jumps or is not finite brings the next sample forward. One still on the device is read later."""
        if (key := _loss_key(logged.keys)) is not None:
            self._losses.append(logged)
        while self._losses and self._losses[0].ready():
            oldest = self._losses.popleft()
            loss = oldest.read()[str(key if oldest is logged else _loss_key(oldest.keys))]
            if self._alarm(loss):
                sampler.trace_nonfinite |= not math.isfinite(loss)
                sampler.hurry(at_once=not self._logs_mid_step)

    def _sampled(self, sample: Sample) -> None:
        if self._forked():
            return
        self._ranks.join()
        self._find_run()
        self._queue.put(functools.partial(self._deliver_sample, sample))
        self._queue.raise_error()

    def _stepped(self, step: int) -> None:
        if self._ranks.rank and self._sampler is not None:  # rank 0 may be waiting for it
            self._sampler.send()
        for probe in self._probes:
            due = is_due(step, self._every) if probe.every is None else step % probe.every == 0
            if due and not self._forked():
                try:
                    scalars, attributions = run_probe(probe, self._model)
                    report = Report(step, scalars, attributions=attributions)
                except Exception as error:
                    report = Report(step, withheld={probe.name: self._notices.fault(f"the probe {probe.name}", error)})
                self._find_run()
                self._queue.put(functools.partial(self._deliver, report))

    def _drain(self) -> None:
        if self._sampler is not None:
            self._sampler.send()
            self._queue.wait()

    # On the queue's thread.

    @contextlib.contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notices.fault(what, error)

    def _deliver_sample(self, sample: Sample) -> None:
        with self._guard("summarising a sample"):
            for piece in sample.pieces:
                self._ranks.pool(piece)
            if self._ranks.rank:
                return
            report = assemble(sample, self._histograms)
            for reason in set(report.withheld.values()):
                if " failed (" not in reason or reason.startswith("on rank"):  # our own faults have been told
                    subjects = " and ".join(sorted(key for key, why in report.withheld.items() if why == reason))
                    self._notices.once(reason[:40], f"{subjects} withheld from step {report.step}: {reason}")
            if not sample.late:
                self._latest = report
            self._deliver(report)

    def _deliver_logged(self, step: int, logged: Logged) -> None:
        with self._guard("reading a logged value"):
            self._deliver(Report(step, logged.read(), sampled=False))

    def _deliver(self, report: Report) -> None:
        if self._ranks.rank == 0:
            self._writable_record()
            if found := self._diagnosis.observe(report):
                report = dataclasses.replace(report, findings=found)
            if report.scalars.get("global/grad_nonfinite") and (sampler := self._sampler) is not None:
                sampler.trace_nonfinite = True
            for sink in self._sinks:
                with self._guard(_label(sink)):
                    sink.log(report)

    def _open_record(self) -> None:
        if self._dir is None:
            self._dir = new_folder()
            say(f"recording to {self._dir}; `trackdiag report` on that folder shows the charts")
        self._record = RecordSink(self._dir)
        self._sinks.insert(0, self._record)
        if self._wandb is not None:
            self._wandb.read_record = self._record.read

    def _writable_record(self) -> RecordSink | None:
        if not self._described and self._ranks.rank == 0:
            self._described = True
            with self._guard("the local record"):
                if not self._record_tried:
                    self._open_record()
                if self._record is not None:
                    self._record.describe(model=self._model_name, every=self._every, rules=self._has_rules)
        return self._record

    def _flush_sinks(self) -> None:
        for sink in self._sinks:
            if hasattr(sink, "flush"):
                with self._guard(_label(sink)):
                    sink.flush()

    def _close_sinks(self) -> None:
        with contextlib.ExitStack() as stack:  # all of them, even if one raises
            stack.callback(setattr, self, "_sinks", [])
            for sink in reversed(self._sinks):
                stack.callback(self._close_sink, sink)
            if found := self._diagnosis.finish():
                self._deliver(Report(self._step, findings=found, sampled=False))

    def _close_sink(self, sink: Sink) -> None:
        with self._guard(_label(sink)):
            sink.close()


@functools.lru_cache(maxsize=64)
def _loss_key(keys: frozenset[str]) -> str | None:
    return (
        None if any(key.startswith("policy/") for key in keys) else loss_key(sorted(keys))
    )  # a policy's loss jumps about


def _label(sink: Sink) -> str:
    return "the local record" if isinstance(sink, RecordSink) else f"the sink {type(sink).__name__}"


def new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = DEFAULT_FOLDER.absolute() / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if isinstance(error, FileExistsError) and folder.exists():
                continue
            raise InputError(f"cannot write to {folder.parent}: {error.strerror}. Pass another dir=") from None
        break
    return folder
