"""What is worked out once for a model saves calls, and changes no number."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trackdiag
from tests.support.one_step import one_step
from tests.support.padded import assert_as_if_alone, loss_at, padded, sentences, watched
from trackdiag.measurements import catalog
from trackdiag.measurements.norms import Norms
from trackdiag.sampling import measurer
from trackdiag.sampling.padding import masks

WIDTH = 8


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Block(nn.Module):
    """It has something for each measurement of a module's calls to find."""

    def __init__(self):
        super().__init__()
        self.norm, self.rms, self.batch = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.BatchNorm1d(5)
        self.up, self.down, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.experts = nn.ModuleList([nn.GELU(), Swish(), nn.ReLU(), nn.Tanh(), nn.ELU()])
        self.top_k, self.attention = 1, nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x):
        hidden = self.rms(functional.silu(self.down(self.up(self.norm(x)).tanh())))
        mixed = sum(expert(hidden) for expert in self.experts) * self.gate(x).sum(-1, keepdim=True)
        return x + self.batch(self.attention(mixed, x, x)[0])


def trained(measure):
    """The scalars of a second step, and then all that a measurement could have changed."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 3))
    optimizer = torch.optim.Adam(model.parameters())
    with trackdiag.watch(model, every=1, measure=measure, rules=False, run=False, strict=True) as monitor:
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                functional.cross_entropy(model(torch.randn(4, 5, WIDTH)).flatten(0, 1), torch.arange(20) % 3).backward()
            optimizer.step()
    moments = [own["exp_avg_sq"] for own in optimizer.state.values()]
    state = [*model.state_dict().values(), *(p.grad for p in model.parameters()), *moments, torch.get_rng_state()]
    return {key: x for key, x in monitor.latest.scalars.items() if key.partition("/")[0] != "trackdiag"}, state


@pytest.mark.parametrize("measure", [None, "all"])
def test_the_built_in_measurements_find_the_same_behind_guards_and_with_every_call(measure, monkeypatch):
    """The guards raise if a hook writes in place, or reads what it has not declared."""
    planned, _ = trained(measure)
    monkeypatch.setattr(measurer, "BUILT_IN", {})
    for kind in catalog.BUILT_IN.values():
        monkeypatch.setattr(kind, "pure", False)
    assert trained(measure)[0] == pytest.approx(planned, rel=1e-6, nan_ok=True)


def test_the_built_in_measurements_write_to_nothing_and_draw_nothing():
    assert all(map(torch.equal, trained("all")[1], trained(False)[1]))


def test_a_built_in_measurement_is_shown_only_the_modules_that_it_applies_to(monkeypatch):
    shown = []
    monkeypatch.setattr(Norms, "on_forward", lambda _, call: shown.append(call.name))
    one_step(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()), lambda m: m(torch.ones(2, 4)).sum())
    assert shown == ["1"]


def test_a_fault_in_a_measurements_filter_drops_only_that_measurement(monkeypatch):
    monkeypatch.setattr(catalog.BUILT_IN["dead_units"], "_finds_after", lambda *_: 1 / 0)
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    with pytest.warns(trackdiag.TrackdiagWarning, match="DeadUnits failed in between_modules for '0'"):
        report = one_step(model, lambda m: m[1](m[0](torch.ones(2, 4)).relu()).sum(), strict=False)
    assert list(report.withheld) == ["dead_units"]
    assert report.tensors["act"].names == ("0", "1")


def test_a_layer_that_is_swapped_for_another_kind_is_measured_as_that():
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trackdiag.watch(model, every=1, rules=False, run=False, strict=True) as monitor:
        for _ in range(2):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            model[1] = nn.LayerNorm(4, elementwise_affine=False)
    assert "norm_scale/1" in monitor.latest.scalars


class Masked(nn.Module):
    """It takes a mask, which it passes on only to another of its kind."""

    def __init__(self, inner, run=lambda f, x: f(x)):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, x, attention_mask=None):
        return self.inner(x, attention_mask) if isinstance(self.inner, Masked) else self.run(self.inner, x)


def test_no_padding_is_followed_in_a_model_that_takes_a_mask_and_is_given_none(monkeypatch):
    searched, real = [], masks.inputs_of
    monkeypatch.setattr(masks, "inputs_of", lambda module, *rest: searched.append(module) or real(module, *rest))
    model = Masked(Masked(Masked(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))))
    one_step(model, lambda m: m(torch.ones(2, 3, 4)).sum())
    assert searched == [model, model.inner]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_rerun_of_a_pass_with_no_mask_does_not_get_the_mask_of_another(reentrant, order):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3))
            self.embed = nn.Embedding(20, WIDTH)
            self.body = Masked(layers, lambda f, x: checkpoint(f, x, use_reentrant=reentrant))

        def forward(self, ids):
            return loss_at(self.body(self.embed(ids), None if ids.all() else ids > 0), ids)

    model, rows = Model(), sentences(7, 3, 5, 7, 7, 7)
    batches = [padded(rows[:3]), padded(rows[3:])][::order]
    report = watched(model, lambda m: sum(map(m, batches)))
    model.body.run = lambda f, x: f(x)
    assert_as_if_alone(report, model, [lambda m, row=row: m(row[None]) for row in rows])
