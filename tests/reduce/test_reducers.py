"""Every reducer, and the merging of their partials, against numpy's float64 (or exact fractions)."""

import math
import os
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.magnitudes import assert_magnitudes_of
from trackdiag import reduce
from trackdiag.reduce.partials import summarise


@pytest.fixture(params=["plain", "fused", "batched"], autouse=True)
def reducer(request, monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", request.param)


def stats_of(*tensors, histograms=True):
    partials = reduce.reduce(tensors, histograms)
    reduce.to_host(partials)
    return summarise({"all": [row for partial in partials for row in partial]}, histograms)["all"]


def assert_true_of(stats, values):
    finite = values[np.isfinite(values)]
    assert (stats.count, stats.nonfinite, stats.zeros) == (values.size, values.size - finite.size, (values == 0).sum())
    assert_magnitudes_of(stats, finite)
    if not finite.size:
        assert math.isnan(stats.mean) and math.isnan(stats.norm) and stats.histogram is None
        return
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    unit = float(np.abs(finite).max()) or 1.0
    if finite.size < 300:  # exactly, since float64 itself overflows and rounds at the edges
        exact = [Fraction(value) / Fraction(unit) for value in finite.tolist()]
        mean = sum(exact) / len(exact)
        mean, std = float(mean), math.sqrt(sum((value - mean) ** 2 for value in exact) / len(exact))
    else:
        mean, std = finite.mean() / unit, finite.std() / unit
    slack = 1e-15 + 1e-323 / unit
    close = 1e-6 if os.environ["TRACKDIAG_REDUCER"] == "batched" else 1e-12  # it computes in float32
    assert stats.mean / unit == pytest.approx(mean, rel=1e-9, abs=slack + 3 * close * std)
    assert stats.std / unit == pytest.approx(std, rel=max(close, 1e-9), abs=slack)
    counts, edges = stats.histogram.counts, stats.histogram.edges
    assert len(edges) == len(counts) + 1 <= 65 and np.isfinite(edges).all() and (edges[1:] >= edges[:-1]).all()
    assert counts.tolist() == np.histogram(finite, edges)[0].tolist()


def floats(width):
    return arrays(f"f{width // 8}", st.integers(1, 60), elements=st.floats(width=width))


@given(st.sampled_from([16, 32, 64]).flatmap(floats))
def test_any_values(values):
    assert_true_of(stats_of(torch.from_numpy(values)), values.astype(np.float64))


@given(st.sampled_from([32, 64]).flatmap(lambda width: st.lists(floats(width), min_size=2, max_size=4)))
def test_merged_partials_are_those_of_all_the_values(parts):
    assert_true_of(stats_of(*map(torch.from_numpy, parts)), np.concatenate(parts).astype(np.float64))


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.sampled_from([0, 1, -1000, 1e8]),
    st.integers(-40, 30),
    st.lists(st.integers(1, 9000), min_size=1, max_size=3),
)
def test_any_spread_on_any_mean(dtype, mean, power, sizes):
    generator = torch.Generator().manual_seed(power)
    parts = [
        (mean + 10.0**power * torch.randn(size, generator=generator, dtype=torch.float64)).to(dtype) for size in sizes
    ]
    assert_true_of(stats_of(*parts), torch.cat(parts).double().numpy())


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, math.nan]), st.integers(-30, 30), st.integers(1, 9000)), min_size=1, max_size=5
    )
)
def test_a_range_that_grows_along_the_tensor(stretches):
    tensor = torch.cat([noise * torch.randn(size) * 10.0**power + (power > 0) for noise, power, size in stretches])
    assert_true_of(stats_of(tensor), tensor.double().numpy())


def test_tensors_that_are_cut_among_threads(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    parts = [torch.randn(5_000_001), torch.randn(7) + 9, torch.randn(2_000_000).bfloat16()]
    assert_true_of(stats_of(*parts), torch.cat([part.double() for part in parts]).numpy())


@pytest.mark.slow
def test_a_bin_holds_more_than_float32_can_count():
    tensor = torch.zeros(2**24 + 100_001)
    tensor[:100_000] = torch.randn(100_000)
    tensor[-1] = math.inf
    assert_true_of(stats_of(tensor), tensor.double().numpy())


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.permute(2, 0, 1),
        lambda t: t[:, ::2],
        lambda t: t[:1, :, 3:],
        lambda t: t[0, 0].expand(5000, 70),
        lambda t: t[0, 0, 0],
    ],
)
def test_any_strides(view):
    tensor = view(torch.randn(3, 5000, 70))
    assert_true_of(stats_of(tensor), tensor.double().numpy().ravel())


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_sparse_nested_complex_and_float8():
    dense = torch.randn(20, 30).relu()
    for tensor in (dense.to_sparse(), dense.to_sparse_csr(), torch.nested.nested_tensor([dense[:5], dense[5:]])):
        assert_true_of(stats_of(tensor), dense.double().numpy().ravel())
    assert stats_of(torch.tensor([3 + 4j, 0j, -5 + 0j])).mean == pytest.approx(10 / 3)
    tiny = dense.to(torch.float8_e4m3fn)
    assert_true_of(stats_of(tiny), tiny.double().numpy().ravel())


def test_a_range_is_shown_in_32_bins_or_more_and_a_constant_in_one():
    assert 32 <= len(stats_of(torch.randn(1000)).histogram.counts) <= 64
    assert stats_of(torch.full((10,), 1e8)).histogram.counts.tolist() == [10]
    assert stats_of(torch.randn(10), histograms=False).histogram is None
