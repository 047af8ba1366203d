"""python -m benchmarks.tasks [NAME ...]: each task at its defaults over three seeds."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import trackdiag
from benchmarks.scratch import scratch

EXAMPLE = [sys.executable, str(Path(__file__).parent.parent / "train_example.py")]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
KEYS = {
    "digits": ["val/accuracy"],
    "cartpole": ["episode/return"],
    "nearest_entity": ["val/loss"],
    "dodge": ["episode/length", "episode/random_length"],
    "world_model": [],
    "plasticity": ["task/accuracy"],
    "pong": ["transitions", "policy/entropy"],
}


def task(name, seeds):
    for seed in seeds:
        began, folder = time.perf_counter(), f"{name}{seed}"
        subprocess.run([*EXAMPLE, f"task={name}", f"seed={seed}", f"hydra.run.dir={folder}"], check=True, **QUIET)
        seconds, history = time.perf_counter() - began, trackdiag.load(folder)
        results = [f"{key} {history.series(key).values[-1]:.5g}" for key in KEYS[name]]
        results = results or [f"sensitivity {history.reports[-1].attributions['sensitivity'].values.round(3)}"]
        print(
            f"{name}, seed {seed}: {seconds:.0f} s, {', '.join(results)}, findings "
            f"{[f.rule for f in history.findings]}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(KEYS), metavar="NAME", help=", ".join(KEYS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with scratch():
        for name in options.names:
            task(name, options.seeds)


if __name__ == "__main__":
    main()
