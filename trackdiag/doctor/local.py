"""The doctor's steps that need no account."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import trackdiag
from trackdiag import reduce
from trackdiag.reduce import triton_reducer
from trackdiag.reduce.partials import summarise

STEPS = 4


class Fault(Exception):
    """What a step found to be wrong."""


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def versions() -> str:
    found = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "wandb", "hydra-core"))
    return f"trackdiag {trackdiag.__version__}, Python {platform.python_version()}, {', '.join(found)}"


def device() -> str:
    chosen = _device()
    torch.ones(1, device=chosen).sum().item()
    return (
        torch.cuda.get_device_name() if chosen.type == "cuda" else f"{chosen.type}, {torch.get_num_threads()} threads"
    )


def reducer() -> str:
    values = torch.randn(10_001, generator=torch.Generator().manual_seed(0)) + 100
    used = reduce.reducer_for(_device())
    partials = reduce.reduce([values.to(_device())], histograms=True)
    reduce.to_host(partials)
    stats, exact = summarise({"x": partials[0]}, True)["x"], values.double().numpy()
    if not np.allclose([stats.mean, stats.std], [exact.mean(), exact.std()], rtol=1e-5, atol=0):
        raise Fault(f"it gives a mean of {stats.mean} and a std of {stats.std}, for {exact.mean()} and {exact.std()}")
    if stats.histogram is None or (np.histogram(exact, stats.histogram.edges)[0] != stats.histogram.counts).any():
        raise Fault("its histogram differs from numpy's")
    if used is reduce.TRITON and not triton_reducer.works(values.to(_device()).device, values.dtype, True):
        raise Fault("the Triton kernel failed its check, so the slower batched reducer is used")
    name = used.name
    slow = name == "plain" and importlib.util.find_spec("numba") is None
    return f"the {name} reducer agrees with numpy in float64" + ". The `fast` extra adds a quicker one" * slow


def train(folder: Path, run: Any) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).to(_device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with trackdiag.watch(model, dir=folder, run=run, measure=False, rules=False, strict=True) as monitor:
        for _ in range(STEPS):
            x = torch.randn(32, 8, device=_device())
            loss = (model(x) - x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.log({"loss": loss})
    return model


def record(folder: Path) -> str:
    model = train(folder, False)
    gradients: list[Any] = [parameter.grad for parameter in model.parameters()]
    exact = torch.cat([gradient.cpu().double().flatten() for gradient in gradients]).norm().item()
    stored = trackdiag.load(folder).series("global/grad_norm").values[-1]
    if not np.isclose(stored, exact, rtol=1e-5):
        raise Fault(f"the record has a gradient norm of {stored}, and the true one is {exact}")
    return f"a watch of {STEPS} steps stored the true gradient norm"
