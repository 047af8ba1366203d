"""The hooks of a sample leave the user's own alone, and hold nothing once the sample is over."""

import gc
import weakref

import pytest
import torch
from torch import nn

import trackdiag
from tests.support.one_step import one_step
from trackdiag.sampling.hooks import calls as kept_calls
from trackdiag.sampling.hooks.calls import Call
from trackdiag.sampling.hooks.output_gradients import GradientHooks


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize("added", ["before the watch", "during it"])
def test_a_users_hook_on_a_parameter_runs_during_a_watch_and_after_it(added):
    model, calls, x = layers(), [], torch.randn(3, 4)
    if added == "before the watch":
        handle = model[0].weight.register_post_accumulate_grad_hook(calls.append)
    with trackdiag.watch(model, run=False, rules=False, strict=True) as monitor:
        if added == "during it":
            handle = model[0].weight.register_post_accumulate_grad_hook(calls.append)
        model(x).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    model(x).sum().backward()
    handle.remove()
    model(x).sum().backward()
    assert len(calls) == 2
    assert "0.weight" in monitor.latest.tensors["grad"]


@pytest.mark.parametrize("closed_first", [0, 1])
def test_of_two_watches_on_one_model_either_may_close_first(closed_first):
    model = layers()
    monitors = [trackdiag.watch(model, dir=name, run=False, rules=False, strict=True) for name in "ab"]
    monitors.pop(closed_first).close()
    model(torch.randn(3, 4)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    monitors[0].close()
    assert monitors[0].latest.tensors["grad"]["0.weight"].norm == pytest.approx(model[0].weight.grad.norm().item())
    assert all(p._post_accumulate_grad_hooks is None for p in model.parameters())


def test_a_graph_that_the_user_keeps_holds_nothing_of_a_sample():
    losses = []
    one_step(layers(), lambda m: losses.append(m(torch.randn(2, 3, 4)).sum()) or losses[0])
    gc.collect()
    assert losses[0].grad_fn is not None
    assert not [own for own in gc.get_objects() if type(own) is Call]


def test_a_pass_that_no_backward_reaches_goes_with_its_graph_and_needs_no_collection():
    model = layers()
    gc.disable()
    try:
        with trackdiag.watch(model, run=False, rules=False, strict=True):
            model(torch.randn(3, 4))
            assert not [own for own in gc.get_objects() if type(own) is Call]
    finally:
        gc.enable()


def test_a_node_that_outlives_the_samples_is_left_with_no_hook():
    model, x = nn.Sequential(nn.Identity(), nn.Linear(4, 1)), torch.randn(3, 4, requires_grad=True) + 1
    report = one_step(model, lambda m: m(x).sum())
    assert "0" in report.tensors["act_grad"]
    own = x.grad_fn.register_prehook(lambda _: None)
    assert list(own.hooks_dict_ref()) == [own.id]


def test_calls_that_no_backward_follows_are_bounded_while_the_latest_graph_lives(monkeypatch):
    monkeypatch.setattr(kept_calls, "_MOST_CALLS", 5)
    model = layers()

    def rollout(model):
        for _ in range(20):
            output = model[0](torch.randn(3, 4))
        assert sum(type(own) is Call for own in gc.get_objects()) == 5
        return output.sum()

    one_step(model, rollout)


@pytest.mark.parametrize("is_a_leaf", [False, True])
def test_removed_gradient_hooks_are_silent_and_let_go_of_their_keys(is_a_leaf):
    heard, key, leaf = [], nn.Identity(), torch.ones(2, requires_grad=True)
    output, hooks, kept = leaf if is_a_leaf else leaf * 2, GradientHooks(lambda _, g: heard.append(g)), weakref.ref(key)
    hooks.add(output, key)
    output.sum().backward(retain_graph=True)
    hooks.remove()
    del key
    output.sum().backward()
    assert [gradient.tolist() for gradient in heard] == [[1, 1]]
    assert kept() is None
