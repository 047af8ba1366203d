"""What differs on a device, with the batched reducer standing in for one. Also the work that a sample leaves out."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import trackdiag
from benchmarks.zoo.runs import Apply
from tests.support.toy import mlp, record, train
from trackdiag import reduce
from trackdiag.observer import isolation
from trackdiag.reduce import partials
from trackdiag.rules.coverage import stored_coverage
from trackdiag.sampling import weights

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
@pytest.mark.parametrize("reducer", ["fused", "batched", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("case", "origin"),
    [("log", "2"), ("input", "input"), ("weight", None), ("mask, then log", "4"), ("huge", None)],
)
def test_the_origin_of_a_nan_is_found_in_the_first_sample_that_has_it(reducer, case, origin, monkeypatch):
    if reducer == "triton":
        pytest.importorskip("triton")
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
    assert history.steps == (1, 2, 4) and history.report(4).tensors["act"]["2"].count == 32 * 3
    assert {key: one.steps.tolist() for key, one in history.logged.items()} == {"backward/loss": [1, 2, 3, 4]}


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_changes_to_a_frozen_weight_cannot_cancel_in_its_checksum(dtype):
    weight, rows = nn.Parameter(torch.ones(256, 256, dtype=dtype), requires_grad=False), weights.WeightRows(True)
    for write in (Tensor.neg_, lambda own: own[:, 1::2].neg_(), lambda own: (own[0, ::2].mul_(2), own[1, ::2].div_(2))):
        rows.reduce({"weight": weight})
        write(weight.data)
        found = partials.summarise(rows.reduce({"weight": weight}), True)["weight"]
        assert found.mean == pytest.approx(weight.double().mean().item(), abs=1e-12)


def test_an_output_that_modules_share_is_reduced_once_and_so_is_its_gradient(monkeypatch):
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 3), nn.Identity()), nn.Dropout(0.0), nn.Tanh())
    sizes, real = [], reduce.OneByOne.reduce
    monkeypatch.setattr(reduce.OneByOne, "reduce", lambda self, own: sizes.append(own.numel()) or real(self, own))
    tables = record("run", model, steps=1, signals=["act", "act_grad"]).report(1).tensors
    assert len(sizes) == 4
    assert all(own["0.0"] == own["0.1"] == own["0"] == own["1"] != own["2"] for own in tables.values())


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        grad.data.sign_()
        return grad


@pytest.mark.parametrize("writer", ["the module", "its parent", "a hook", "a global hook", "backward"])
def test_a_shared_tensor_is_read_again_after_the_users_code_may_have_written_through_data(writer, request):
    def write(x, when):
        if writer == when:
            x.data.sign_()
        return StraightThrough.apply(x) if writer == "backward" and when == "the module" else x

    class Child(nn.Module):
        def forward(self, x):
            return write(x, "the module")

    class Parent(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](write(self[0](x), "its parent")))

    second = Child() if writer in ("the module", "backward") else nn.Identity()
    model = (Parent if writer == "its parent" else nn.Sequential)(nn.Linear(6, 3), second, nn.Tanh())
    if writer == "a hook":
        second.register_forward_hook(lambda _, __, output: write(output, "a hook"))
    if writer == "a global hook":
        register = nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda own, _, out: write(out, writer) if own is second else None).remove)
    tables = record("run", model, steps=1).report(1).tensors
    signs, other = ("0", "1") if writer == "backward" else ("1", "0")
    table = tables["act_grad" if writer == "backward" else "act"]
    assert table[signs].rms == pytest.approx(1) != table[other].rms


@pytest.mark.parametrize("reducer", ["fused", "batched"])
def test_activations_beyond_their_budget_are_estimated_and_say_so(reducer, monkeypatch):
    def report(folder, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8192), *(nn.Softplus() for _ in range(8)), nn.Linear(8192, 3))
        return record(folder, model, steps=2, every=1, measure=False, rules=False, **options).report(2)

    monkeypatch.setenv("TRACKDIAG_REDUCER", reducer)
    exact, read, real = report("exact"), [], reduce.OneByOne.reduce
    monkeypatch.setattr(reduce.OneByOne, "reduce", lambda self, own: read.append(own.nbytes) or real(self, own))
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


@pytest.fixture
def backward_on_its_own_thread(monkeypatch):
    """As it is on a GPU."""
    run = torch.autograd._engine_run_backward
    with ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(
            torch.autograd, "_engine_run_backward", lambda *a, **k: thread.submit(run, *a, **k).result()
        )
        yield


def test_the_checks_follow_the_training_thread_when_optimizers_step_inside_backward(backward_on_its_own_thread):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
    optimizers = {own: torch.optim.SGD([own], lr=0.05) for own in model.parameters()}
    for own in model.parameters():
        own.register_post_accumulate_grad_hook(lambda own: optimizers[own].step() or optimizers[own].zero_grad())
    with trackdiag.watch(model, dir="run", strict=True) as monitor:
        for step in range(30):
            x = torch.randn(32, 6)
            nn.functional.cross_entropy(model.train()(x), x[:, :3].argmax(1)).backward()
            if step == 19:
                with torch.no_grad():
                    monitor.log({"val/loss": model.eval()(x).square().mean()})
    gaps = stored_coverage(trackdiag.load("run")).gaps
    assert gaps["mixing between examples"] == gaps["training and eval modes"] == ""


def test_the_rows_of_a_micro_batchs_gradients_are_let_go_at_the_next(monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", "batched")
    with trackdiag.watch(model := mlp(), dir="run", signals="grad", strict=True) as monitor:
        for _ in range(4):
            model(torch.randn(4, 6)).sum().backward()
        assert [bool(one.gradients) for one in monitor._sampler._pass_hooks.backward.passes] == [False] * 3 + [True]
        torch.optim.SGD(model.parameters()).step()
