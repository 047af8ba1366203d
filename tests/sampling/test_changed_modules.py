"""A model may change between the step that installs the hooks and the step that is sampled."""

import pytest
import torch
from torch import nn

import trackdiag
from tests.conformance.models import Net
from tests.conformance.oracle import assert_stats, values
from trackdiag.sampling.layers import Layers


def swap(body):
    body[0], body[2] = body[2], body[0]


CHANGES = {
    "insert": lambda body: body.insert(1, nn.Sigmoid()),
    "insert first": lambda body: body.insert(0, nn.Linear(4, 4)),
    "replace": lambda body: body.__setitem__(1, nn.Sigmoid()),
    "replace a layer": lambda body: body.__setitem__(0, nn.Linear(4, 4)),
    "delete": lambda body: body.__delitem__(1),
    "append": lambda body: body.append(nn.Sigmoid()),
    "swap": swap,
}
CALLS = {
    "model": lambda model, x: model(x),
    "forward": lambda model, x: model.forward(x),
    "layers": lambda model, x: [x := layer(x) for layer in (*model[0], model[1])][-1],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_modules_are_reported_under_the_names_that_they_have_at_the_sample(change, call):
    model = nn.Sequential(body := nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), nn.Linear(4, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.randn(32, 4)
    with trackdiag.watch(model, every=2, strict=True, rules=False) as monitor:
        for step in range(1, 5):
            if step == 4:
                with torch.no_grad():
                    call(model, x)
                change(body)
            model.zero_grad()
            call(model, x).sum().backward()
            optimizer.step()
    report, names = monitor.latest, [f"0.{i}" for i in range(len(body))]
    assert report.step == 4 and not report.withheld
    assert [name for name in report.tensors["act"] if name != "0"] == [*names, "1"]
    for i, name in enumerate(names):
        assert_stats(report.tensors["act"][name], values(body[: i + 1](x)), name)
        assert (f"saturation/{name}" in report.scalars) == isinstance(body[i], nn.Sigmoid)
        assert (f"dead_units/{name}" in report.scalars) == isinstance(body[i], nn.ReLU)


def test_a_module_that_forward_adds_is_seen_and_one_moved_between_micro_batches_is_pooled():
    def forward(m, x):
        if len(m.layers) == 1:
            m.layers.append(nn.Tanh())
        return [x := layer(x) for layer in m.layers][-1]

    model, x = Net(forward, layers=nn.ModuleList([linear := nn.Linear(4, 3)])), torch.randn(5, 4)
    with trackdiag.watch(model, strict=True) as monitor:
        model(x).sum().backward()
        model.layers.insert(0, nn.Identity())
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
    act = monitor.latest.tensors["act"]
    assert {name: stats.count for name, stats in act.items()} == {"layers.0": 20, "layers.1": 30, "layers.2": 30}
    assert_stats(act["layers.2"], values(linear(x).tanh().repeat(2, 1)), "the added module")


@pytest.mark.filterwarnings("ignore:the watch saw no optimizer step")
def test_a_forward_pass_of_an_unchanged_model_walks_it_no_more(monkeypatch):
    model = Net(lambda m, x: [x := nn.Tanh()(layer(x)) for layer in m.layers][-1], layers=nn.ModuleList())
    model.layers.extend(nn.Linear(4, 4) for _ in range(20))
    with trackdiag.watch(model, strict=True), monkeypatch.context() as patch:
        patch.setattr(Layers, "refresh", lambda _: pytest.fail("the model was walked"))
        assert model.forward(model(torch.ones(4))).shape == (4,)


@pytest.mark.filterwarnings("ignore:the watch saw no optimizer step")
def test_a_parameter_that_a_module_returned_can_be_swapped(request):
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    model = nn.ModuleDict({"table": Net(lambda m, _: m.value, value=nn.Parameter(torch.ones(3)))})
    with trackdiag.watch(model, strict=True):
        model["table"](None)
        assert model.double()["table"].value.dtype is torch.float64


def test_a_lazy_layer_that_has_yet_to_be_called_is_passed_over():
    model = Net(lambda m, x: m.used(x), used=nn.Linear(4, 2), later=nn.LazyLinear(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trackdiag.watch(model, rules=False, run=False, strict=True) as monitor:
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert monitor.latest.tensors["act"].names == ("used",)
