import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import trackdiag
from tests.support.one_step import one_step
from tests.support.toy import mlp


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam])
def test_at_the_first_step_the_second_moment_is_the_squared_gradient(kind):
    model, grad = nn.Sequential(nn.Linear(4, 1, bias=False)), torch.tensor([1.0, -1e-3, 5e-9, 0.0])
    scalars = one_step(model, lambda m: m(grad).sum(), kind(model.parameters())).scalars
    assert scalars["adam_eps_share/0.weight"] == 0.5
    assert scalars["adam_rms/0.weight"] == pytest.approx(math.sqrt((1 + 1 + 0.5**2 + 0) / 4), rel=1e-5)


def test_a_gradient_that_jumps_shows_a_stale_second_moment_after_clipping():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))
    with trackdiag.watch(model, every=100, rules=False) as monitor:
        for step in range(1, 101):
            optimizer.zero_grad()
            model(torch.tensor([1e3 if step == 100 else 1.0])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
    moment = 1 + 24 * 0.01 / (1 - 0.99**100)
    assert monitor.latest.scalars["adam_rms/0.weight"] == pytest.approx(5 / math.sqrt(moment), rel=1e-4)
    assert monitor.latest.scalars["group_grad_norm/0"] == pytest.approx(1e3)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_groups_are_numbered_through_the_optimizers():
    model = mlp()
    groups = [[model[0].weight], [model[2].weight], [model[0].bias, model[2].bias]]
    muon = torch.optim.Muon(groups[0], lr=0.02)
    adamw = torch.optim.AdamW([{"params": groups[1], "lr": 3e-3}, {"params": groups[2], "lr": 1e-4}])
    with trackdiag.watch(model, every=1, strict=True) as monitor:
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(8, 6)).square().sum().backward()
            norms = [math.hypot(*(p.grad.norm() for p in group)) for group in groups]
            size = math.hypot(*(p.detach().norm() for p in model.parameters()))
            muon.step()
            adamw.step()
    scalars = monitor.latest.scalars
    assert [scalars[f"group_lr/{i}"] for i in range(3)] == [0.02, 3e-3, 1e-4]
    assert [scalars[f"group_grad_norm/{i}"] for i in range(3)] == pytest.approx(norms)
    assert scalars["global/param_norm"] == pytest.approx(size) and "angular_update/0.weight" in scalars
    assert "adam_rms/2.weight" in scalars and "adam_rms/0.weight" not in scalars and not monitor.latest.withheld


def test_an_optimizer_that_writes_over_the_gradient_costs_only_what_needs_it():
    class Careless(torch.optim.Adam):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].grad.zero_()

    model = mlp()
    report = one_step(model, lambda m: m(torch.randn(4, 6)).sum(), Careless(model.parameters()))
    assert set(report.withheld) == {"adam_rms"} and "adam_rms/0.weight" not in report.scalars
    assert {"adam_rms/2.weight", "adam_eps_share/0.weight", "angular_update/0.weight"} <= report.scalars.keys()


def noisy_means(mean, steps=30, parts=8):
    """Each example's gradient is normal around `mean`, in 64 directions, so the noise scale is 1 / mean^2."""
    model = nn.Sequential(nn.Linear(64, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with trackdiag.watch(model, every=1, measure="optimizer", signals="grad", rules=False, strict=True) as monitor:
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(parts):
                (model(torch.randn(16, 64) + mean).mean() / parts).backward()
            optimizer.step()
    return trackdiag.load(monitor.dir)


def test_the_noise_scale_of_a_known_distribution():
    assert noisy_means(0.2).series("global/noise_scale").values[-1] == pytest.approx(25, rel=0.15)


def test_pure_noise_has_no_noise_scale():
    assert all("lost in its noise" in report.withheld["global/noise_scale"] for report in noisy_means(0.0).reports)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_noise_scale_from_each_examples_gradient_for_the_gains(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first, norm_first=True)
    model, x = nn.Sequential(layer, nn.Linear(8, 2)).double(), torch.randn(12, 5, 8).double() + torch.randn(8)

    def loss(model, x=x):
        return functional.softplus(model(x if batch_first else x.transpose(0, 1))).mean()

    twin = copy.deepcopy(model)
    gains = [twin[0].norm1.weight, twin[0].norm2.weight]
    each = torch.stack([torch.cat(torch.autograd.grad(loss(twin, one[None]), gains)) for one in x])
    small, large = each.square().sum(1).mean(), each.mean(0).square().sum()
    wanted = (small - large) / (1 - 1 / 12) / ((12 * large - small) / 11)
    assert one_step(model, loss, measure="all").scalars["global/noise_scale"] == pytest.approx(float(wanted))


def test_two_losses_on_one_batch_are_not_micro_batches():
    model = mlp()
    with (
        pytest.warns(trackdiag.TrackdiagWarning, match="needs gradient accumulation"),
        trackdiag.watch(model, measure="noise_scale") as monitor,
    ):
        output = model(torch.randn(8, 6))
        output[:, 0].sum().backward(retain_graph=True)
        output[:, 1].sum().backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert "global/noise_scale" not in monitor.latest.scalars


def test_a_group_keeps_its_number_when_another_optimizer_steps_first_after_a_resume():
    model, state = mlp(), None
    optimizers = [torch.optim.SGD(model[i].parameters(), lr) for i, lr in ((0, 0.1), (2, 0.2))]
    for order in (optimizers, optimizers[::-1]):
        with trackdiag.watch(model, every=1, dir="record", strict=True) as monitor:
            if state:
                monitor.load_state_dict(state)
            model.zero_grad()
            model(torch.randn(8, 6)).sum().backward()
            for optimizer in order:
                optimizer.step()
            state = monitor.state_dict()
    assert trackdiag.load("record").series("group_lr/0").values.tolist() == [0.1, 0.1]


@pytest.mark.parametrize("reducer", ["fused", "batched"])
def test_a_sparse_gradient(reducer, monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", reducer)
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True))
    scalars = one_step(
        model, lambda m: m(torch.tensor([1, 1, 7])).sum(), torch.optim.SparseAdam(model.parameters())
    ).scalars
    assert (scalars["adam_eps_share/0.weight"], scalars["adam_rms/0.weight"]) == pytest.approx((0.8, math.sqrt(0.2)))
