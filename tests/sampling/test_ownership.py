"""An optimizer's part of the model is kept from one sample to the next, for as long as it holds."""

import pytest
import torch
from torch import nn

import trackdiag
from trackdiag.sampling import ownership

CHANGES = {
    "nothing": lambda model, optimizer: None,
    "a weight is frozen": lambda model, optimizer: model[0].weight.requires_grad_(False),
    "a layer is thawed": lambda model, optimizer: model[2].requires_grad_(True),
    "a group is added": lambda model, optimizer: optimizer.add_param_group({"params": model[1].parameters()}),
    "the type changes": lambda model, optimizer: model.double(),
    "a weight is replaced": lambda model, optimizer: setattr(model[1], "bias", nn.Parameter(torch.ones(4))),
    "a weight becomes integers": lambda model, optimizer: setattr(model[2].unused, "data", torch.ones(2).long()),
}


def last_report(change, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    model[2].unused = nn.Parameter(torch.ones(2), requires_grad=False)
    optimizer = torch.optim.SGD([*model[0].parameters(), model[2].weight], 0.1)
    with trackdiag.watch(model, every=1, rules=False, run=False, strict=True, dir=folder) as monitor:
        for step in range(4):
            if step == 2:
                change(model, optimizer)
            model.zero_grad()
            model(torch.randn(3, 4, dtype=model[0].weight.dtype)).square().sum().backward()
            optimizer.step()
    report = monitor.latest
    scalars = {key: value for key, value in report.scalars.items() if not key.startswith("trackdiag/")}
    return scalars, {signal: table.by_name("norm") for signal, table in report.tensors.items()}, report.withheld


@pytest.mark.parametrize("change", CHANGES)
def test_a_sample_is_as_if_it_were_worked_out_anew(change, monkeypatch):
    kept = last_report(CHANGES[change], "kept")
    monkeypatch.setattr(ownership, "_STATE", lambda _: object())
    assert kept == last_report(CHANGES[change], "anew")


def test_it_is_worked_out_once_while_nothing_changes(monkeypatch):
    made, real = [], ownership.Ownership
    monkeypatch.setattr(ownership, "Ownership", lambda *given: made.append(given) or real(*given))
    last_report(CHANGES["nothing"], "run")
    assert len(made) == 1
