"""python -m benchmarks.tasks [NAME ...]: each task at its defaults over three seeds, and `kills` for exact resume."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import trackdiag

EXAMPLE = [sys.executable, str(Path(__file__).parent.parent / "train_example.py")]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
KEYS = {
    "digits": ["val/accuracy"],
    "cartpole": ["episode/return"],
    "nearest_entity": ["val/loss"],
    "dodge": ["episode/length", "episode/random_length"],
    "world_model": [],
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


def kills(count=20):
    """SIGKILL the default task at random moments of its training, and compare the end with an unbroken run's."""
    job = ["checkpoint.every=10", "steps=1500"]
    subprocess.run([*EXAMPLE, *job, "hydra.run.dir=unbroken"], check=True, **QUIET)
    arguments, steps = [*job, "hydra.run.dir=killed"], []
    for _ in range(count):
        with subprocess.Popen([*EXAMPLE, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            # Most of a short life is spent on imports, so most kills wait for a new checkpoint first.
            seen = set(Path("killed").glob("checkpoints/*.pt"))
            process.stderr.readline()
            while (
                (not steps or len(steps) % 5)
                and process.poll() is None
                and set(Path("killed").glob("checkpoints/*.pt")) <= seen
            ):
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.3))
            process.kill()
        arguments = ["resume=killed"]
        steps.append(trackdiag.load("killed").series("train/loss").steps[-1].item())
    subprocess.run([*EXAMPLE, *arguments], check=True, **QUIET)
    ours, theirs = (trackdiag.load_checkpoint(folder)["model"] for folder in ("killed", "unbroken"))
    print(f"killed with the record at steps {steps}")
    print(f"same weights: {all(torch.equal(ours[name], theirs[name]) for name in theirs)}")
    print(f"same samples: {trackdiag.load('killed').reports == trackdiag.load('unbroken').reports}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*KEYS, "kills"], metavar="NAME", help=", ".join([*KEYS, "kills"]))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({f"WANDB_{kind}_DIR": scratch for kind in ("DATA", "CACHE", "CONFIG")})
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
        os.chdir(scratch)
        for name in options.names:
            kills() if name == "kills" else task(name, options.seeds)


if __name__ == "__main__":
    main()
