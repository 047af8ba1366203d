"""What differs on a device, with the batched reducer standing in for one. Also the work that a sample leaves out."""

import math
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import trackdiag
from benchmarks.zoo.runs import Apply
from tests.support.toy import mlp, record, train
from trackdiag import reduce
from trackdiag.capture import weights
from trackdiag.capture.hooks import reading
from trackdiag.torch_access import isolation

quiet = pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")


class OnMps(torch.Tensor):
    """It has no float64, and notes the threads that read it."""

    is_mps, is_cpu, readers = property(lambda _: True), property(lambda _: False), set()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.__float__:
            cls.readers.add(threading.current_thread())
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        with torch._C.DisableTorchFunctionSubclass():
            assert not any(isinstance(own, cls) and own.dtype is torch.float64 for own in tree_leaves(result))
        return result


@quiet
@pytest.mark.parametrize("reducer", ["fused", "batched"])
@pytest.mark.parametrize(
    ("case", "origin"),
    [("log", "2"), ("input", "input"), ("weight", None), ("mask, then log", "4"), ("huge", None)],
)
def test_the_origin_of_a_nan_is_found_in_the_first_sample_that_has_it(reducer, case, origin, monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", reducer)
    middle = {
        "log": [Apply(torch.log)],
        "mask, then log": [
            Apply(lambda x: x.masked_fill(x < -0.9, -math.inf)),
            Apply(lambda x: x.clamp(-1)),
            Apply(torch.log),
        ],
        "huge": [Apply(lambda x: 0 * x + 3e38), Apply(lambda x: x * 1e-38)],  # only its sum is not finite
    }.get(case, [])
    model, x = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), *middle, nn.Linear(16, 3)), 9 * torch.randn(8, 6)
    x[0, 0] = math.nan if case == "input" else 0
    model[0].weight.data[0, 0] = math.nan if case == "weight" else 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trackdiag.watch(model, dir="run", strict=True, rules=False):
        model(x).sum().backward()
        optimizer.step()
    found = [key for key in trackdiag.load("run").report(1).scalars if key.startswith("nonfinite_forward/")]
    assert found == ([f"nonfinite_forward/{origin}"] if origin else [])


def test_nothing_of_ours_runs_while_a_cuda_graph_is_captured(monkeypatch):
    reduced, real = [], reduce.reducer_for
    monkeypatch.setattr(reduce, "reducer_for", lambda device: reduced.append(device) or real(device))
    with trackdiag.watch(model := mlp(), dir="run", strict=True) as monitor:
        optimizer = train(model, 3)
        monitor.flush()
        reduced.clear()
        with monkeypatch.context() as capture, pytest.warns(trackdiag.TrackdiagWarning, match="replays") as told:
            capture.setattr(isolation, "is_capturing", lambda: True)
            train(model, 1, optimizer, after=lambda _, loss: monitor.log({"loss": loss}))
        assert (monitor.step, reduced, len(told)) == (3, [], 1)
        train(model, 1, optimizer)
    history = trackdiag.load("run")
    assert history.steps == (1, 2, 4) and not history.logged and history.report(4).tensors["act"]["2"].count == 32 * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@quiet
def test_torchs_recipe_for_a_cuda_graph_works_under_a_watch():
    model, x, graph, side = mlp().cuda(), torch.randn(8, 6, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(x).square().mean().backward()
        optimizer.step()

    with trackdiag.watch(model, dir="run", strict=True) as monitor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                optimizer.zero_grad()
                step()
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            step()
        before = model[2].bias.clone()
        graph.replay()
    assert monitor.step == 3 and not torch.equal(before, model[2].bias)


def test_saliency_and_the_reducer_need_no_float64(monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", "batched")
    model, x = nn.Linear(4, 2), torch.randn(8, 4)
    assert trackdiag.saliency(model, x.as_subclass(OnMps)).values == pytest.approx(trackdiag.saliency(model, x).values)
    (rows,) = reduce.reduce([x.as_subclass(OnMps)], True)
    assert rows[0].block.result().dtype is torch.float32


@quiet
def test_a_loss_on_mps_is_read_on_the_training_thread_and_its_alarm_rings():
    def log(step, _):
        monitor.log({"loss": torch.tensor(1e4 if step >= 60 else 1.0).as_subclass(OnMps)})

    with trackdiag.watch(model := mlp(), every=50, dir="run", strict=True, checks=False) as monitor:
        train(model, 75, after=log)
    history = trackdiag.load("run")
    assert OnMps.readers == {threading.current_thread()} and any(60 < step <= 70 for step in history.steps)
    assert history.series("loss").values.tolist() == [1] * 59 + [1e4] * 16


def test_a_frozen_weight_is_reduced_again_only_when_it_has_changed(monkeypatch):
    reduced, real = [], weights.reduce_named
    monkeypatch.setattr(weights, "reduce_named", lambda own, bins: reduced.append("1.weight" in own) or real(own, bins))
    model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 3))

    def write(step, _):
        if step == 2:
            model[1].weight.data[17, 5] = 9

    with trackdiag.watch(model, every=1, dir="run", strict=True):
        train(model, 4, after=write)
    assert reduced == [True, False, True, False]
    assert (trackdiag.load("run").series("param_max/1.weight").values == 9).tolist() == [False, False, True, True]


def test_an_output_that_modules_share_is_reduced_once_even_with_others_between(monkeypatch):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.side, self.again = nn.Linear(6, 3), nn.Linear(6, 3), nn.Identity()

        def forward(self, x):
            first = self.first(x)
            return self.side(x) * self.again(first)

    sizes, real = [], reading.reduce
    monkeypatch.setattr(reading, "reduce", lambda own, bins: sizes.append(own[0].numel()) or real(own, bins))
    outputs = record("run", Shared(), steps=1, signals="act").report(1).tensors["act"]
    assert len(sizes) == 2 and outputs["first"] == outputs["again"] != outputs["side"]


@pytest.mark.parametrize("reducer", ["fused", "batched"])
def test_activations_beyond_their_budget_are_estimated_and_say_so(reducer, monkeypatch):
    def report(folder, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8192), *(nn.Softplus() for _ in range(8)), nn.Linear(8192, 3))
        return record(folder, model, steps=2, every=1, measure=False, rules=False, **options).report(2)

    monkeypatch.setenv("TRACKDIAG_REDUCER", reducer)
    exact, read, real = report("exact"), [], reading.reduce
    monkeypatch.setattr(reading, "reduce", lambda own, bins: read.append(4 * own[0].numel()) or real(own, bins))
    bounded = report("bounded", activation_budget_mb=8)
    assert sum(read) <= 2 * 8 * 2**20 and not exact.estimated
    assert all("activation_budget_mb" in bounded.estimated[signal] for signal in ("act", "act_grad"))
    assert bounded.tensors["act"]["0"] == exact.tensors["act"]["0"]
    for signal in ("act", "act_grad"):
        ours, theirs = bounded.tensors[signal], exact.tensors[signal]
        assert (ours.column("count") == theirs.column("count")).all() and (
            ours.counts.sum(1) == ours.column("count")
        ).all()
        np.testing.assert_allclose(ours.column("rms"), theirs.column("rms"), rtol=0.15)
