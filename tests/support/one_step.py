"""Watches one step of any model, and picks out a metric."""

import torch

import trackdiag
from trackdiag.core.metrics import values_of


def one_step(model, loss, optimizer=None, **options):
    """The report of one step on `loss`, which is a function of the model, or a list of them to accumulate."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
    optimizer.zero_grad()
    with trackdiag.watch(model, **{"strict": True, "rules": False, "run": False, **options}) as monitor:
        for own in loss if isinstance(loss, list) else [loss]:
            own(model).backward()
        optimizer.step()
    return monitor.latest


def metric(name, model, x, **options):
    """One metric's values by place, after a step on the input `x`."""
    return values_of(name, one_step(model, lambda model: model(x).float().sin().sum(), **options).scalars)
