"""A small model and loop, and ways to run the command line."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import trackdiag

ROOT = Path(__file__).parents[2]
HYDRA_MAIN_WORKS = sys.version_info < (3, 14)  # there, Hydra 1.3 fails in argparse unless `launch` has patched it


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def train(model, steps, optimizer=None, after=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        x = torch.randn(32, 6)
        loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()
        if after:
            after(step, loss)
    return optimizer


def data():
    x = torch.randn(300, 6, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    return (x[:200], y[:200]), (x[200:], y[200:])


def dropout_mlp(width: int = 16):
    return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 3))


class CentredLoss(nn.Module):
    """A loss with state, and with an argument whose keys are not strings."""

    def __init__(self, weights):
        super().__init__()
        self.weight = torch.tensor([weights[label] for label in range(3)])
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, logits, labels):
        self.centre = self.centre.lerp(logits.detach().mean(0), 0.1)
        return nn.functional.cross_entropy(logits - self.centre, labels, self.weight)


def loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data()[0]), batch_size=4, num_workers=1)


CUSTOM = [
    "task=custom",
    "task.model._target_=tests.support.toy.dropout_mlp",
    "task.data._target_=tests.support.toy.data",
]


def trackdiag_train(*overrides):
    """`trackdiag train` in this process, which saves seconds of imports. Returns the exit code."""
    from trackdiag.cli import main

    try:
        return main(["train", *map(str, overrides)])
    except SystemExit as stop:
        return stop.code


def environment(**more):
    # Without this process's W&B service, which would keep the child's run open after it exits.
    own = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    return {**own, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support/site")]), **more}


def python(*arguments, check=True, timeout=150, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment(**variables))
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def record(folder, model=None, steps=20, every=5, **options):
    model = model or mlp()
    with trackdiag.watch(model, every=every, dir=folder, **options) as monitor:
        train(model, steps, after=lambda _, loss: monitor.log({"loss": loss}))
    return trackdiag.load(folder)
