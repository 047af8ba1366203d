"""python -m benchmarks.scale [PART ...]: unsampled steps, many tensors, many samples, the page, an outage."""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trackdiag
from benchmarks.overhead import resident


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
        with trackdiag.watch(model, every=10**9, run=False, dir=tempfile.mkdtemp(dir=".")) as monitor:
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
        with trackdiag.watch(model, every=1, run=False, dir=f"tensors{layers}") as monitor:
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
                print(
                    f"{tenth * count // 10:7} samples: {1e4 * seconds / count:.2f} ms each, "
                    f"{resident('VmRSS') / 1e6:.0f} MB resident",
                    flush=True,
                )


def page():
    from trackdiag.cli import main

    model, step = stack(500)
    with trackdiag.watch(model, every=1, run=False, dir="page") as monitor:
        for _ in range(500):
            step(monitor)
    began = time.perf_counter()
    main(["report", "page"])
    print(
        f"page for 1,000 tensors x 500 samples: {time.perf_counter() - began:.1f} s, "
        f"{Path('page/report.html').stat().st_size / 1e6:.1f} MB"
    )


def outage():
    """Step times with the stand-in answering, then refusing for 30 s, then answering."""
    import wandb

    from tests.support.stand_in import StandIn

    server = StandIn()
    os.environ.update(server.variables)
    wandb.teardown()
    model, step = stack(4, width=1024)
    with wandb.init(project="outage") as run, trackdiag.watch(model, run=run, commit=True, dir="outage") as monitor:
        rates = []
        for server.refuse, seconds in ((None, 5), (None, 10), (503, 30), (None, 10)):
            began, first = time.perf_counter(), monitor.step
            while time.perf_counter() - began < seconds:
                step(monitor)
            rates.append((monitor.step - first) / (time.perf_counter() - began))
    print(f"steps a second before, in and after a 30 s outage: {rates[1]:.1f}, {rates[2]:.1f}, {rates[3]:.1f}")
    wandb.teardown()
    server.close()


def main():
    parts = {part.__name__: part for part in (unsampled, tensors, samples, page, outage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({f"WANDB_{kind}_DIR": scratch for kind in ("DATA", "CACHE", "CONFIG")})
        os.environ.update(WANDB_SILENT="true", WANDB_ERROR_REPORTING="false", TRACKDIAG_REDUCER="fused")
        os.chdir(scratch)
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
