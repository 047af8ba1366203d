"""The device path, counted on the CPU and run on CUDA where there is one; the fused kernel's start-up and forks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trackdiag
from tests.conformance import loops
from tests.conformance.oracle import assert_stats, check, values
from tests.support.toy import mlp, python, train
from trackdiag import reduce
from trackdiag.observer import torch_private
from trackdiag.reduce import batched

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_the_number_of_kernels_does_not_grow_with_the_number_of_tensors():
    counts = []
    for number in (10, 1000):
        tensors = [torch.randn(100 + 3000 * (i % 2)) for i in range(number)]
        batched.reduce(tensors, True)  # the padding is made once
        with Kernels() as kernels:
            batched.reduce(tensors, True)
        counts.append(len(kernels.names))
    assert counts[0] == counts[1] < 100


def test_evenly_spaced_values_of_many_tensors_are_joined_in_one_kernel():
    tensors = [torch.randn(20)[::2] for _ in range(5)] + [torch.randn(2, 5)]
    with Kernels() as kernels:
        torch_private.joined(tensors)
    assert kernels.names == ["cat.default"]


SHAPES = st.lists(st.integers(0, 3), max_size=3)


@given(st.lists(st.tuples(SHAPES, st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]))))
def test_each_snapshot_comes_to_the_host_with_its_own_shape_and_values(kinds):
    tensors = [(10 * torch.rand(shape)).to(dtype) for shape, dtype in kinds]
    tensors += tensors[:1]
    found = [(array.shape, array.tolist()) for array in reduce.to_host([], tensors)]
    assert found == [(tensor.shape, tensor.double().tolist()) for tensor in tensors]


def test_a_sample_reads_no_value_on_the_way_and_crosses_once(monkeypatch):
    """Tensors with no values at all stand in for a device: any read of one on the host would raise."""
    with torch.device("meta"):
        assert len(reduce.reduce([torch.empty(5), torch.empty(3, 3000).t(), torch.empty(1 << 21)], True)[2]) == 4

    transfers, cpu, kernels = [], torch.Tensor.cpu, Kernels()
    monkeypatch.setattr(reduce, "reducer_for", lambda _: reduce.BATCHED)
    monkeypatch.setattr(torch_private, "_count_dispatch_modes", lambda: 1)
    monkeypatch.setattr(torch_private, "_disable_dispatch_modes", lambda: kernels)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(1) or cpu(tensor))
    # Before the first step, a watch also reads a few weights to see if they are trained by hand. That is no sample.
    monkeypatch.setattr("trackdiag.sampling.clock.unseen_steps._checksum", lambda _: 0.0)
    # Nor is the loss, which is read at once only on the CPU.
    monkeypatch.setattr("trackdiag.sampling.backward_loss.BackwardLoss._backward_called", lambda *_: None)
    with trackdiag.watch(model := mlp(), every=1, dir="record", checks=False, strict=True):
        train(model, 3)
    assert len(transfers) == 3 and "scatter_add_.default" in kernels.names
    assert not {"_local_scalar_dense.default", "nonzero.default"} & set(kernels.names)
    assert "dead_units/1" in trackdiag.load("record").reports[-1].scalars


@pytest.mark.parametrize("habits", [("accumulate", "clip", "scaler_skips"), ("bf16_weights", "reentrant")])
def test_the_device_reducer_passes_the_conformance_check(habits, monkeypatch, tmp_path):
    monkeypatch.setattr(reduce, "reducer_for", lambda _: reduce.BATCHED)
    check(loops.with_habits(*habits), tmp_path)


@needs_cuda
@pytest.mark.parametrize("habits", [(), ("accumulate", "clip", "non_reentrant"), ("bf16_weights", "closure")])
def test_conformance_on_cuda(habits, tmp_path):
    with torch.device("cuda"):
        check(loops.with_habits(*habits), tmp_path)


@needs_cuda
def test_on_cuda_an_ordinary_step_never_waits(request):
    with torch.device("cuda"), trackdiag.watch(model := mlp(), dir="record", strict=True) as monitor:
        optimizer = train(model, 17)
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
        monitor.flush()
        torch.cuda.set_sync_debug_mode("error")
        train(model, 10, optimizer, after=lambda _, loss: monitor.log({"loss": loss}))
        torch.cuda.set_sync_debug_mode("default")
    assert len(trackdiag.load("record").series("loss").values) == 10


@pytest.mark.slow
def test_a_cold_cache_is_filled_by_another_process_and_the_kernel_survives_a_fork(tmp_path):
    code = (
        "import os, torch; from trackdiag.reduce import fused\n"
        "assert not fused.ready() and fused._compiler.wait() == 0 and fused.ready()\n"
        "torch.set_num_threads(2); x = torch.zeros(1 << 23); fused.reduce([x], True)\n"
        "child = os.fork(); count = sum(row[0] for row in fused.reduce([x], True)[0])\n"
        "os._exit(count != len(x) or (child and os.wait()[1] != 0))"
    )
    done = python("-Wignore::DeprecationWarning", "-c", code, TRACKDIAG_REDUCER="auto", NUMBA_CACHE_DIR=str(tmp_path))
    assert done.stderr == ""


def test_an_update_over_its_budget_is_an_estimate_and_says_so():
    model = nn.Sequential(mlp(), nn.Linear(3, 60_000))
    before = values(model[1].weight)
    with trackdiag.watch(model, update_budget_mb=0.2, dir="record", strict=True):
        train(model, 1)
    (report,) = trackdiag.load("record").reports
    stats, truth = report.tensors["update"]["1.weight"], values(model[1].weight) - before
    assert "one value in 5" in report.estimated["update"] and stats.count == stats.histogram.counts.sum() == truth.size
    assert stats.magnitudes.counts.sum() == stats.count - stats.zeros
    assert abs(stats.max) <= abs(truth).max() * 1.001
    assert_stats(report.tensors["param"]["1.weight"], before, "the parameter is still exact")
    assert report.tensors["update"]["0.0.weight"].rms == pytest.approx(
        0.1 * model[0][0].weight.grad.square().mean().sqrt().item(), rel=1e-3
    )
