"""The coordinator of one watch: what training hands over goes through the queue to the sinks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackdiag.capture.assemble import assemble
from trackdiag.capture.clock import is_due
from trackdiag.capture.layers import Layers
from trackdiag.capture.logged import Logged
from trackdiag.capture.piece import Sample
from trackdiag.capture.ranks import Ranks
from trackdiag.capture.sampler import Sampler
from trackdiag.capture.window import Wanted
from trackdiag.notices import InputError, Notices, say
from trackdiag.probes import Probe, run_probe
from trackdiag.records import Report
from trackdiag.sinks import Sink
from trackdiag.sinks.queue import WorkQueue
from trackdiag.sinks.record import RecordSink
from trackdiag.sinks.wandb import WandbSink

DEFAULT_FOLDER = Path("trackdiag-runs")
STATE_VERSION = 1
_SAMPLES_BEFORE_MEDIA = 4
_TOO_MANY_SKIPS = 20  # from its usual start of 2**16, the scale is then below 1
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
        self._logged_at: tuple[int, set[str]] = 0, set()
        self._latest: Report | None = None
        self._wandb = None if run is False else WandbSink(
            run, commit=commit, name=name, first_media=_SAMPLES_BEFORE_MEDIA * max(every, 50), notices=self._notices,
            flush=self._drain,
        )  # fmt: skip
        self._sinks: list[Sink] = [*([self._wandb] if self._wandb else []), *sinks]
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
        elif self._ranks.rank == 0 and not self._forked() and not self._from_a_skipped_step(logged):
            self._find_run()
            self._queue.put_light(functools.partial(self._deliver_logged, self._sampler.step, logged))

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
        return {"version": STATE_VERSION, **self._sampler.state_dict()}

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
            self._check_skips(sampler)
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

    def _from_a_skipped_step(self, logged: Logged) -> bool:
        """The loss of a step that a scaler skipped must not replace that of the last real one."""
        if self._sampler is None or self._sampler.scales is None:
            return False
        step, keys = self._logged_at
        again = step == self.step and not keys.isdisjoint(logged.keys)
        self._logged_at = self.step, logged.keys | (keys if step == self.step else set())
        return (again or not self.step) and self._check_skips(self._sampler) > 0

    def _check_skips(self, sampler: Sampler) -> int:
        skips = 0 if sampler.scales is None else sampler.scales.skipped_in_a_row()
        if skips >= _TOO_MANY_SKIPS:
            self._notices.once("skips", f"the GradScaler has skipped {skips} steps in a row since step {sampler.step}")
        return skips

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
                    self._record.describe(model=self._model_name, every=self._every)
        return self._record

    def _flush_sinks(self) -> None:
        for sink in self._sinks:
            if hasattr(sink, "flush"):
                with self._guard(_label(sink)):
                    sink.flush()

    def _close_sinks(self) -> None:
        sinks, self._sinks = self._sinks, []
        with contextlib.ExitStack() as stack:  # all of them, even if one raises
            for sink in reversed(sinks):
                stack.callback(self._close_sink, sink)

    def _close_sink(self, sink: Sink) -> None:
        with self._guard(_label(sink)):
            sink.close()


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
