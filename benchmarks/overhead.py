"""python -m benchmarks.overhead [MODEL ...] [--device cuda]: what watching costs, beside the peers, in one run.

Contenders take turns step by step, and each figure is the median of a contender's step less the plain step of the
same round, with the quartiles. What a contender does on its other threads is waited for, and counted. Where the tools
do the same work, the optimizer does nothing, which steadies the timing. The counts of operations come last.

The model "narrow" is GPT-2 at width 32, on one thread. What a sample adds to it is nearly all Python, which a GPU does
not speed up. A GPU's path has more Python than the CPU's, so it is timed too, and gives the figure for a GPU user.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import trackdiag
from benchmarks import operations
from benchmarks.models import MODELS, narrow_gpt2
from benchmarks.scratch import scratch
from trackdiag.sampling.clock.cadence import is_due

REDUCERS = {"trackdiag, no numba": "plain", "trackdiag, no Triton": "batched"}
GPU_STEP, DEFAULT_EVERY = 0.1, 50  # seconds, and steps
SAMPLES_IN_1000 = sum(is_due(step, DEFAULT_EVERY) for step in range(1, 1001))
FIRST_TRACED = 8
CHECKED_IN_1000 = FIRST_TRACED + len((16, 32, 100, 200, 400, 800))


class Idle(torch.optim.SGD):
    def step(self, closure=None):
        pass


class Contender:
    """A copy of the model that trains under one watcher."""

    def __init__(self, name, build, options, batch, optimizer):
        import wandb

        torch.manual_seed(0)
        self.name, self.batch, self.steps = name, batch, 0
        self.model, self.loss = build()
        self.model.to(options.device)
        self.optimizer = optimizer(self.model.parameters(), lr=1e-4)
        self.clock = time.process_time if getattr(options, "cpu_time", False) else time.perf_counter
        self.folder = Path(tempfile.mkdtemp(dir=options.scratch))
        self.run = wandb.init(
            mode="offline", dir=self.folder, reinit="create_new", settings=wandb.Settings(console="off")
        )
        self.around, self.after, self.close = contextlib.nullcontext, lambda: None, lambda: None
        os.environ["TRACKDIAG_REDUCER"] = self.reducer = REDUCERS.get(name, "fused")
        if name == "wandb.watch":
            wandb.run = self.run  # its hooks log to the global run
            self.run.watch(self.model, log="all", log_freq=1)
            self.after = lambda: self.run.log({})
        elif name == "torchlens":
            from torchlens import trackers

            session = trackers.watch(
                self.model, to=trackers.WandbSink(self.run), signals=("parameters", "gradients"),
                optimizer=self.optimizer, every=1, hist_every=1,
            )  # fmt: skip
            self.around, self.close = lambda: session.step(self.steps), session.close
        elif name == "floor":
            self.after = lambda: [tensor.detach().sum() for p in self.model.parameters() for tensor in (p, p.grad)]
        elif name.startswith("trackdiag"):
            same_work = {"signals": ("param", "grad"), "measure": False, "rules": False}
            signals = {} if "all" in name else same_work
            monitor = trackdiag.watch(
                self.model, every=1, run=self.run, commit=True, dir=self.folder, strict=True, pictures=False, **signals
            )
            self.after, self.close = monitor.flush, monitor.close

    def step(self):
        os.environ["TRACKDIAG_REDUCER"] = self.reducer
        began = self.clock()
        with self.around():
            self.loss(self.batch).backward()
            self.optimizer.step()
        self.after()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.steps += 1
        seconds = self.clock() - began
        _ = self.run.step  # a round trip, so that W&B's own process is idle again before the next contender's turn
        self.optimizer.zero_grad()  # now, so that every contender's gradients reuse the same memory
        return seconds

    def peak(self):
        """Bytes held at the height of one step, above those at its start."""
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            return torch.cuda.max_memory_allocated() - before
        if not Path("/proc/self/clear_refs").exists():
            return np.nan
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        self.step()
        return resident("VmHWM") - before

    def finish(self):
        """Bytes (stored, sent) for each sample. Sent is W&B's own file, less its copies for the summary."""
        from tests.support.offline import records

        self.close()
        self.run.finish()
        (sent,) = self.folder.glob("wandb/offline*/*.wandb")
        stored = sum(file.stat().st_size for file in self.folder.glob("*.sqlite"))
        return stored / self.steps, sum(record.history.ByteSize() for record in records(sent)) / self.steps


def resident(field, pid="self"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def race(contenders, seconds, least=9):
    """Each contender's step times, after two rounds of warm-up."""
    rounds, began = [], time.perf_counter()
    while len(rounds) < 2 + least or (time.perf_counter() - began < seconds and len(rounds) < 150):
        order = np.random.default_rng(len(rounds)).permutation(len(contenders))
        times = {int(i): contenders[i].step() for i in order}
        rounds.append([times[i] for i in range(len(contenders))])
    return np.array(rounds[2:]).T


def compare(title, names, build, options, batch, optimizer):
    contenders = [Contender(name, build, options, batch, optimizer) for name in ("none", *names)]
    for contender in contenders[1:]:  # one set of weights, since copies at other addresses differ in speed
        for own, first in zip(contender.model.parameters(), contenders[0].model.parameters(), strict=True):
            own.data = first.data
    size = sum(p.numel() * p.element_size() for p in contenders[0].model.parameters())
    # The checks run on all of the first steps, and then rarely. They are timed apart, or they would count 26 times.
    opening = FIRST_TRACED - 2 if "wandb.watch" not in names else 0
    checked, times = np.split(race(contenders, options.seconds, 9 + opening), [opening], axis=1)
    peaks = [min(contender.peak() for _ in range(2)) for contender in contenders]
    print(
        f"\n{title}: {size / 4e6:.2f}M parameters, batch {batch}, step {1e3 * np.median(times[0]):.1f} ms, "
        f"{times.shape[1]} rounds"
    )
    added = dict(zip(names, np.percentile(times[1:] - times[0], [50, 25, 75], axis=1).T, strict=True))
    for contender, peak, (median, low, high) in zip(contenders[1:], peaks[1:], added.values(), strict=True):
        stored, sent = contender.finish()
        if "wandb.watch" in added:
            ratio = f"wandb.watch / this {added['wandb.watch'][0] / median:6.1f}x" if low > 0 else "within the noise"
        else:
            checks = max(0, np.median(checked[1] - checked[0]) - median)
            share = (SAMPLES_IN_1000 * median + CHECKED_IN_1000 * checks) / (1000 * np.median(times[0]))
            ratio = f"{1e3 * checks:.0f} ms more with the checks; {share:.2%} of 1,000 steps"
        print(
            f"  {contender.name:26} +{1e3 * median:7.1f} ms ({1e3 * low:.1f} to {1e3 * high:.1f})  {ratio}  "
            f"peak {(peak - peaks[0]) / 1e6:+.0f} MB  stored {stored / 1e3:.0f} kB  sent {sent / 1e3:.0f} kB",
            flush=True,
        )
    contenders[0].finish()


class Narrow:
    """The narrow GPT-2. Every second step is sampled, so that a sample installs and removes its hooks, as usual."""

    def __init__(self, **options):
        torch.manual_seed(0)
        self.model, self.loss = narrow_gpt2()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.monitor = trackdiag.watch(self.model, every=2, strict=True, **options) if options else None

    def step(self):
        """The processor's seconds in two steps: the training thread's, all threads', and those the watch counted."""
        began = time.thread_time(), time.process_time(), self.counted()
        for _ in range(2):
            self.loss(4).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        training = time.thread_time() - began[0]
        if self.monitor is not None:
            self.monitor.flush()
        return training, time.process_time() - began[1], self.counted() - began[2]

    def counted(self):
        return 0.0 if self.monitor is None else sum(one.seconds for one in self.monitor._notices.stopwatches)


def python_cost(options, reducer, path):
    import wandb

    os.environ["TRACKDIAG_REDUCER"] = reducer
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    folder = tempfile.mkdtemp(dir=options.scratch)
    with wandb.init(mode="offline", dir=folder, reinit="create_new", settings=wandb.Settings(console="off")) as run:
        contenders = [Narrow(), Narrow(run=run, commit=True, dir=folder, pictures=False)]
        for contender in contenders * (FIRST_TRACED // 2 - 2):
            contender.step()
        training, everything, counted = race(contenders, options.seconds)
        contenders[1].monitor.close()
    torch.set_num_threads(threads)
    step = np.median(training[0]) / 2
    print(f"\nnarrow GPT-2, a default sample on {path}: step {1e3 * step:.1f} ms, {training.shape[1]} rounds")
    rows = {"the training thread": training, "all threads, with W&B": everything, "by the watch's own count": counted}
    for title, (plain, watched) in rows.items():
        median, low, high = np.percentile(watched - plain, [50, 25, 75])
        print(
            f"  {title:26} +{1e3 * median:7.1f} ms ({1e3 * low:.1f} to {1e3 * high:.1f})  {median / step:.2f} plain "
            f"steps; {median / (DEFAULT_EVERY * GPU_STEP):.2%} of a run with steps of {GPU_STEP} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["narrow", *MODELS]
    parser.add_argument("models", nargs="*", default=names, metavar="MODEL", help=", ".join(names))
    parser.add_argument("--device", default="cpu", type=operations.device_argument)
    parser.add_argument(
        "--seconds", type=float, default=15, help="to spend on each comparison, if it has nine rounds by then"
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the processor's time, for a busy machine and OMP_NUM_THREADS=1"
    )
    parser.add_argument("--skip", nargs="*", default=[], choices=["torchlens", "peers", "all-signals", "counts"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    peers = ["floor", "wandb.watch", "trackdiag", f"trackdiag, no {'numba' if options.device == 'cpu' else 'Triton'}"]
    if importlib.util.find_spec("torchlens") and "torchlens" not in options.skip and options.device == "cpu":
        peers.append("torchlens")
    with scratch() as options.scratch:
        if "narrow" in options.models:
            python_cost(options, "fused", "the CPU's path")
            with operations.triton_on_the_host():
                python_cost(options, "triton", "a GPU's path")
        for name in [name for name in options.models if name != "narrow"]:
            build, batch = MODELS[name]
            if "peers" not in options.skip:  # this work does not grow with the batch, so a short step lessens the noise
                compare(f"{name}, parameters and gradients", peers, build, options, 1 + (name == "cnn"), Idle)
            if "all-signals" not in options.skip:
                compare(f"{name}, every signal and rule", ["trackdiag, all"], build, options, batch, torch.optim.AdamW)
        if "counts" not in options.skip:
            operations.report(options.device)


if __name__ == "__main__":
    main()
