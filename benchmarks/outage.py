"""python -m benchmarks.outage [FAULT ...]: how much a W&B outage slows the default task.

Two copies train at the same time, one thread each, online to a stand-in of their own. One stand-in fails for 30 s.
The other copy is the control, so the machine's noise falls on both. The fault "none" shows what noise is left.
It exits with 1 if training slows by 5% or more.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

import trackdiag
from benchmarks.scratch import scratch
from tests.support.stand_in import StandIn

SECONDS, LEAST_PACE = 30, 0.95
FAULTS = {"none": (None, 0), "503": (503, 0), "429": (429, 0), "gone": ("gone", 0), "slow": (None, SECONDS)}


def train(folder, overrides, variables, steps, start):
    os.environ.update(variables, OMP_NUM_THREADS="1")
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from trackdiag.cli import main

    def count(*_):
        steps.value += 1
        if steps.value == 20:
            start.wait()

    register_optimizer_step_post_hook(count)
    with (
        open(f"{folder}.log", "w", buffering=1) as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        main(["train", "steps=1000000", "device=cpu", *overrides, f"hydra.run.dir={folder}"])


def steps_in(seconds, counters):
    before = [counter.value for counter in counters]
    time.sleep(seconds)
    return [counter.value - earlier for counter, earlier in zip(counters, before, strict=True)]


def measure(fault, overrides):
    context = multiprocessing.get_context("spawn")
    servers, counters, start = [StandIn(), StandIn()], [context.RawValue("q") for _ in range(2)], context.Barrier(3)
    jobs = [
        context.Process(target=train, args=(folder, overrides, server.variables, counter, start))
        for folder, server, counter in zip(("run", "control"), servers, counters, strict=True)
    ]
    for job in jobs:
        job.start()
    try:
        start.wait(timeout=300)
        servers[0].refuse, servers[0].delay = FAULTS[fault]
        during = steps_in(SECONDS, counters)
        servers[0].refuse, servers[0].delay = FAULTS["none"]
        after = steps_in(SECONDS, counters)
    finally:
        for job in jobs:
            job.terminate()
        for job, server in zip(jobs, servers, strict=True):
            job.join()
            server.close()
    pace, with_catching_up = during[0] / during[1], (during[0] + after[0]) / (during[1] + after[1])
    history = trackdiag.load("run")
    warnings = re.findall(r"TrackdiagWarning: (.*)", Path("run.log").read_text())
    print(
        f"{fault:>4}: {pace:.3f} of the control's {during[1]} steps during it, and "
        f"{with_catching_up:.3f} with the next {SECONDS} s, in which it catches up. "
        f"W&B got {len(servers[0].series('global/grad_norm'))} of {len(history.steps)} samples and "
        f"{len(servers[0].series('train/loss'))} of {counters[0].value} losses. Warnings: {warnings}",
        flush=True,
    )
    return min(pace, with_catching_up)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=list(FAULTS), metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--overrides", nargs="*", default=[], help="for both copies")
    options, paces = parser.parse_args(), []
    for fault in options.faults:
        with scratch(TRACKDIAG_REDUCER="fused"):
            paces.append(measure(fault, options.overrides))
    sys.exit(min(paces) < LEAST_PACE)


if __name__ == "__main__":
    main()
