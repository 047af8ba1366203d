"""Arithmetic that is put off, to be done for many layers at once."""

import gc
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trackdiag
from tests.support.one_step import one_step
from trackdiag.measurements import norms, stacking, subsampling
from trackdiag.measurements.catalog import BUILT_IN


@given(st.lists(st.tuples(st.integers(1, 40), st.sampled_from([1, 2])), max_size=30), st.randoms())
def test_each_call_gets_its_own_result_whatever_it_is_stacked_with(calls, random):
    held = []

    def powers(power, values):
        held.append(values.numel())
        return [values.pow(power).sum(1)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacking, "_MOST_WAITING", 50)
        patch.setattr(stacking, "_LARGE", 30)
        stacked = stacking.Stacked(powers)
        waiting = [(stacked([torch.full((size,), i)], power), size * i**power) for i, (size, power) in enumerate(calls)]
    random.shuffle(waiting)
    assert all(later()[0] == expected for later, expected in waiting)
    assert sum(held) == sum(size for size, _ in calls) and max(held, default=0) <= 50 + 30


@given(st.lists(st.sampled_from(["matrix", "transposed", "spaced", "vector"]), min_size=1, max_size=6))
def test_a_flat_stack_has_each_calls_values_in_their_own_order(layouts):
    ways = {
        "matrix": lambda x: x[:12].view(3, 4),
        "transposed": lambda x: x[:12].view(3, 4).T,
        "spaced": lambda x: x[::2],
        "vector": lambda x: x[:12],
    }
    tensors = [ways[layout](torch.arange(24.0) + 100 * i) for i, layout in enumerate(layouts)]
    stacked = stacking.Stacked(lambda values: [values], flat=True)
    waiting = [stacked([tensor]) for tensor in tensors]
    assert len({later.stack for later in waiting}) == 1
    assert [later()[0].tolist() for later in waiting] == [tensor.flatten().tolist() for tensor in tensors]


def test_a_fault_in_finishing_stacked_values_withholds_only_that_measurement(monkeypatch):
    monkeypatch.setattr(norms, "_weighted", lambda *_: 1 / 0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8))
    with pytest.warns(trackdiag.TrackdiagWarning, match="Norms failed in on_forward for '1'") as told:
        report = one_step(model, lambda m: m(torch.randn(3, 4)).sum(), strict=False)
    assert len(told) == 1
    assert "ZeroDivisionError" in report.withheld["norms"]
    assert "sample_similarity/1" in report.scalars


def test_a_fault_in_finishing_one_micro_batch_leaves_no_number_from_the_others(monkeypatch):
    ways = [norms._weighted, lambda *_: 1 / 0]
    monkeypatch.setattr(norms, "_weighted", lambda *given: ways.pop(0)(*given))
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8))
    with pytest.warns(trackdiag.TrackdiagWarning, match="Norms failed"):
        report = one_step(model, lambda m: (m(torch.randn(3, 4)) + m(torch.randn(3, 4))).sum(), strict=False)
    assert "norm_scale/1" not in report.scalars


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_new_measurement_can_be_pickled(name):
    assert type(pickle.loads(pickle.dumps(BUILT_IN[name]()))) is BUILT_IN[name]


def test_calls_of_one_shape_share_a_run_and_unwanted_ones_get_none():
    shapes = []
    stacked = stacking.Stacked(lambda values: shapes.append(values.shape) or [values.sum(1)])
    stacked([torch.ones(3)])
    gc.collect()
    assert [later()[0] for later in [stacked([torch.ones(3)]), stacked([torch.zeros(3)])]] == [3, 0]
    assert shapes == [(2, 3)]


@pytest.mark.parametrize("reducer", ["plain", "batched"])
def test_a_users_function_sees_the_weights_of_its_hook_and_a_buffer_is_copied(reducer, monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", reducer)

    class Later(trackdiag.Measurement):
        metrics = tuple(trackdiag.Metric(name, "A number.") for name in ("before", "moved", "itself"))
        needs_previous = True

        def on_forward(self, call):
            return {"itself": call.module.weight.detach()}

        def before_step(self, param):
            return lambda: {"before": param.value.sum()}

        def on_step(self, param):
            return lambda: {"moved": (param.value - param.previous).sum()}

    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(3)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    found = one_step(model, lambda m: m(torch.full((1,), 2.0)).sum(), optimizer, measure=[Later()]).scalars
    assert (found["itself/0"], found["before/0.weight"], found["moved/0.weight"]) == (3, 3, -2)


@pytest.mark.parametrize("key", ["sample_similarity/0", "branch_ratio/0"])
def test_what_waits_is_of_the_output_before_a_later_layer_writes_over_it(key):
    inputs, reports = torch.randn(6, 16), []
    for inplace in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Sequential(nn.Linear(16, 16)), nn.ReLU(inplace), nn.Linear(16, 16))
        reports.append(one_step(model, lambda m: m(inputs).sum(), torch.optim.SGD(model.parameters(), 0.1)))
    assert reports[0].scalars[key] == reports[1].scalars[key]


@pytest.mark.parametrize("hook", ["on_forward", "before_step", "on_step"])
def test_the_random_draws_of_a_users_function_are_undone(hook):
    class Draws(trackdiag.Measurement):
        metrics = (trackdiag.Metric("drawn", "A number."),)

    setattr(Draws, hook, lambda *_: lambda: {"drawn": torch.rand(())})
    model = nn.Sequential(nn.Linear(1, 1))
    before = torch.get_rng_state()
    found = one_step(model, lambda m: m(torch.ones(1)).sum(), torch.optim.SGD(model.parameters()), measure=[Draws()])
    assert any(key.startswith("drawn/") for key in found.scalars) and torch.equal(torch.get_rng_state(), before)


def test_a_users_function_that_writes_to_a_weight_is_named():
    class Writes(trackdiag.Measurement):
        metrics = (trackdiag.Metric("written", "A number."),)

        def on_step(self, param):
            return lambda: {"written": param.value.abs_().sum()}

    model = nn.Sequential(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match=r"wrote in place to param\.value"):
        one_step(model, lambda m: m(torch.ones(1)).sum(), torch.optim.SGD(model.parameters()), measure=[Writes()])


@pytest.mark.parametrize("exact", [False, True])
def test_what_waits_of_a_channels_last_weight_does_not_keep_a_whole_copy_of_it(exact):
    weight = torch.randn(130, 250, 3, 3).to(memory_format=torch.channels_last)
    waiting = [own for (own,) in subsampling.pieces((weight,), exact)[0] if own.numel() <= stacking._LARGE]
    assert len(waiting) == (not exact) and all(own.untyped_storage().nbytes() == own.nbytes for own in waiting)
