"""`act` and `act_grad` are of the tensor that a module's caller gets, whatever hooks have replaced on the way."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import trackdiag
from tests.support.one_step import one_step

MASK = torch.arange(8) < 2
HOOKS = {
    "replaces": lambda layer: layer.register_forward_hook(lambda _, __, out: out * MASK),
    "in place": lambda layer: layer.register_forward_hook(lambda _, __, out: (out.mul_(MASK), None)[1]),
    "new shape": lambda layer: layer.register_forward_hook(lambda _, __, out: out.repeat(2, 1, 1)),
    "keywords": lambda layer: layer.register_forward_hook(lambda _, __, ___, out: 3 * out, with_kwargs=True),
    "before": lambda layer: layer.register_forward_pre_hook(lambda _, args: (5 * args[0],)),
    "global": lambda layer: register_module_forward_hook(lambda own, _, out: out * MASK if own is layer else None),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        self.hidden = self.first(x)
        self.hidden.retain_grad()
        return self.head(self.hidden)


@pytest.mark.parametrize("signal", ["act", "act_grad"])
@pytest.mark.parametrize("added", ["before the watch", "after it"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hooks_output_is_what_is_measured(hook, added, signal):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with contextlib.ExitStack() as undo:
        if added == "before the watch":
            undo.enter_context(HOOKS[hook](model.first))
        undo.enter_context(trackdiag.watch(model, dir="record", checks=False, strict=True))
        if added == "after it":
            undo.enter_context(HOOKS[hook](model.first))
        model(torch.randn(4, 4, 4)).square().mean().backward()
        optimizer.step()
    expected = model.hidden.detach() if signal == "act" else model.hidden.grad
    assert trackdiag.load("record").reports[0].tensors[signal]["first"].norm == pytest.approx(float(expected.norm()))


@pytest.mark.parametrize("written_over", [False, True])
@pytest.mark.parametrize("way", ["hook", "forward", "neither"])
def test_a_linear_layers_gradient_leaves_out_other_uses_of_its_product(way, written_over):
    linear, products = nn.Linear(4, 8), []

    def viewed(product):
        products.append(product)
        return product.view(2, 3, 8)

    if way == "hook":
        linear.register_forward_hook(lambda _, __, output: viewed(output))
    elif way == "forward":
        linear.forward = functools.wraps(own := linear.forward)(lambda x: viewed(own(x)))
    model, weights = nn.Sequential(nn.Sequential(linear)), torch.randn(2, 3, 8)

    def loss(model):
        output = model(torch.randn(2, 3, 4) if way == "neither" else torch.randn(6, 4))
        elsewhere = 0 if written_over else sum(product.sum() for product in products)
        return (output.mul_(weights) if written_over else output * weights).sum() + elsewhere

    found = one_step(model, loss).tensors["act_grad"]
    assert [found[name].mean for name in ("0", "0.0")] == pytest.approx([float(weights.mean())] * 2, abs=1e-6)


def test_a_hook_that_writes_through_data_and_removes_itself_is_seen():
    def triple_once(_module, _args, output):
        output.data.mul_(3)
        handle.remove()

    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1))
    handle = model[0].register_forward_hook(triple_once)
    norms = one_step(model, lambda m: m(torch.ones(2, 4)).sum()).tensors["act"].by_name("norm")
    assert norms["0"] == pytest.approx(3 * norms["0.0"])


def test_a_hooks_own_attributes_are_not_asked_for():
    class Hook(dict):
        __getattr__ = dict.__getitem__

        def __call__(self, *_):
            pass

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].register_forward_hook(Hook())
    assert one_step(model, lambda m: m(torch.ones(2, 4)).sum()).tensors["act"].names == ("0", "1")
