"""python -m benchmarks.scale [PART ...]: unsampled steps, many tensors and many samples.

The first two leave out the checks, which `benchmarks.checks` times.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trackdiag
from benchmarks.overhead import resident
from benchmarks.scratch import scratch
from tests.support.processes import descendants


def stack(layers, width=8):
    model = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(monitor=None):
        began, x = time.perf_counter(), torch.randn(16, width)
        optimizer.zero_grad()
        loss = sum(layer(x).square().mean() for layer in model)
        loss.backward()
        optimizer.step()
        if monitor is not None:
            monitor.log({"loss": loss})
        return time.perf_counter() - began

    return model, step


def unsampled():
    """Only the optimizer's step has any of our code, so that alone is timed."""
    model = nn.Linear(1, 1)
    optimizer, loss, added = torch.optim.SGD(model.parameters()), torch.ones(()), []

    def cost(call):
        began = time.perf_counter()
        for _ in range(2000):
            call()
        return (time.perf_counter() - began) / 2000 * 1e6

    for _ in range(25):
        plain = cost(optimizer.step)
        with trackdiag.watch(model, every=10**9, run=False, checks=False, dir=tempfile.mkdtemp(dir=".")) as monitor:
            monitor.load_state_dict({**monitor.state_dict(), "step": 2**20, "counts": [2**20]})

            def step_and_log(monitor=monitor):
                optimizer.step()
                monitor.log({"loss": loss})

            added.append([cost(optimizer.step) - plain, cost(step_and_log) - plain])
    print("an unsampled step adds {:.1f} us, or {:.1f} us with a logged loss".format(*np.median(added, axis=0)))


def tensors():
    for layers in (50, 500, 5000):
        model, step = stack(layers)
        plain, before = np.median([step() for _ in range(5)]), resident("VmRSS")
        with trackdiag.watch(model, every=1, run=False, checks=False, dir=f"tensors{layers}") as monitor:
            times = []
            for _ in range(7):
                began = time.perf_counter()
                step()
                monitor.flush()
                times.append(time.perf_counter() - began)
            grown = resident("VmRSS") - before
        print(
            f"{2 * layers:6} parameters: {1e6 * (np.median(times) - plain) / (2 * layers):.0f} us each a "
            f"sample; {grown / 1e6:.0f} MB in all"
        )


def in_a_new_process(code):
    """Seconds and peak memory."""
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", f"{code}; {peak}"], capture_output=True, text=True, check=True)
    return f"{time.perf_counter() - began:.1f} s and {int(done.stdout.split()[-1]) * 1024 / 1e6:.0f} MB"


def in_wandbs_service():
    return sum(resident("VmRSS", pid) for pid in descendants(os.getpid()))


def samples(count=100_000):
    import wandb

    model, step = stack(1)
    with (
        wandb.init(mode="offline") as run,
        trackdiag.watch(model, every=1, run=run, commit=True, dir="samples") as monitor,
    ):
        for tenth in range(1, 11):
            seconds = sum(step(monitor) for _ in range(count // 10))
            if tenth in (1, 2, 5, 10):
                monitor.flush()
                loading = in_a_new_process("import trackdiag; trackdiag.load('samples').reports[-1]")
                reporting = in_a_new_process("from trackdiag.cli import main; main(['report', 'samples'])")
                size = Path("samples/record.sqlite").stat().st_size
                print(
                    f"{monitor.step:7} samples: {1e4 * seconds / count:.2f} ms each, {resident('VmRSS') / 1e6:.1f} MB "
                    f"resident and {in_wandbs_service() / 1e6:.1f} MB in W&B's service, a record of "
                    f"{size / 1e6:.0f} MB; load {loading}, report {reporting}",
                    flush=True,
                )


def main():
    parts = {part.__name__: part for part in (unsampled, tensors, samples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts
    warnings.simplefilter("ignore")
    with scratch(TRACKDIAG_REDUCER="fused"):
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
