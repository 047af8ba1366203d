"""The Triton kernel: on a GPU where there is one, and otherwise interpreted on the CPU, and compiled for GPUs."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trackdiag
from tests.conformance import loops
from tests.conformance.oracle import check
from tests.support.toy import python
from trackdiag import reduce
from trackdiag.reduce import partials, plain, triton_reducer

pytestmark = pytest.mark.skipif(not triton_reducer.is_installed(), reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", "triton")
    monkeypatch.setattr(triton_reducer, "_broken", set())


def assert_as_on_the_cpu(*tensors):
    found = reduce.reduce(tensors, True)
    assert all(type(rows[0].block) is triton_reducer._Rows for rows in found)
    reduce.to_host(found)
    for tensor, rows in zip(tensors, found, strict=True):
        ours, theirs = (partials.summarise({"x": own}, True) for own in (rows, plain.reduce([tensor.cpu()], True)[0]))
        assert ours["x"].histogram == theirs["x"].histogram and ours["x"].magnitudes == theirs["x"].magnitudes
        np.testing.assert_allclose(
            ours.statistics, theirs.statistics, rtol=1e-7, atol=1e-12 * np.nan_to_num(theirs["x"].std)
        )


@settings(max_examples=25)
@given(
    st.sampled_from(DTYPES), st.sampled_from([0, 1, -1000]), st.integers(-44, 37), st.integers(1, 3000), st.booleans()
)
def test_any_spread_on_any_mean(dtype, mean, power, size, has_faults):
    values = mean + 10.0**power * torch.randn(size, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    if has_faults:
        values[::7], values[3::11], values[5::13] = math.nan, -math.inf, 0
    assert_as_on_the_cpu(values.to(DEVICE, dtype))


def test_many_tensors_of_any_strides_and_types_take_one_launch_for_each_type(monkeypatch):
    monkeypatch.setattr(triton_reducer, "RUN", 1024)  # so that a small tensor has several runs
    big = torch.randn(3, 41, 29, device=DEVICE)
    dense = [big, big.permute(2, 0, 1), big.flatten()[1:], big[0, 0, 0], 1e4 + 1e-3 * big, big.bfloat16(), big.half()]
    odd = [[7.0] * 5, [0.0] * 3, [math.nan, math.inf], [-3e38, 3e38], [-1e-45, 0, 3e38], [1e-45, 3e-45]]
    dense += [torch.tensor(values, device=DEVICE) for values in odd]
    assert_as_on_the_cpu(*dense, big[:, ::2], big[0, 0].expand(50, 29))
    for alone in (big, big.half()):
        assert_as_on_the_cpu(alone)
    assert len({row.block for rows in reduce.reduce(dense, True) for row in rows}) == len(DTYPES)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_values_beside_a_view_at_any_alignment_do_not_count(dtype):
    values = torch.full((200,), math.nan, dtype=dtype, device=DEVICE)
    views = [values[24 * i + i : 24 * i + 2 * i + 2].normal_() for i in range(8)]
    assert_as_on_the_cpu(*views)


@pytest.mark.parametrize("faults", [[], [-math.inf], [math.inf], [math.nan], [math.inf, -math.inf]])
def test_it_also_adds_up_the_values_that_are_not_finite(faults):
    (rows,) = reduce.reduce([torch.tensor([3e38, 3e38, *faults], device=DEVICE)], True)
    total = triton_reducer.nonfinite_sum(rows)
    reduce.to_host([rows])
    np.testing.assert_equal(total(), sum(faults))


@pytest.mark.parametrize("fault", ["differ", "could not be compiled"])
def test_a_kernel_that_fails_its_check_gives_one_warning_and_right_results(fault, monkeypatch, request):
    launch = triton_reducer._launch

    def faulty(tensors, histograms):
        return launch([2 * tensor for tensor in tensors], histograms) if fault == "differ" else 1 / 0

    monkeypatch.setattr(triton_reducer, "_launch", faulty)
    triton_reducer.works.cache_clear()
    request.addfinalizer(triton_reducer.works.cache_clear)
    with pytest.warns(trackdiag.TrackdiagWarning, match=fault) as told:
        found = [reduce.reduce([torch.arange(5, dtype=dtype, device=DEVICE)], True)[0] for dtype in DTYPES]
    reduce.to_host(found)
    assert len(told) == 1 and [partials.merge(rows)[partials.MEAN] for rows in found] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("habits", [("accumulate", "clip", "scaler_skips"), ("bf16_weights", "reentrant")])
def test_it_passes_the_conformance_check(habits, tmp_path):
    with torch.device(DEVICE):
        check(loops.with_habits(*habits), tmp_path)


@pytest.mark.slow
def test_it_compiles_for_nvidia_and_amd_and_its_loops_load_vectors_and_have_no_float64(tmp_path):
    code = r"""
import re, triton
from triton.backends.compiler import GPUTarget
from trackdiag.reduce.triton_reducer import BLOCK, OPTIONS
from trackdiag.reduce.triton_kernel import reduce_runs
for target, binary in ((("cuda", 86, 32), "cubin"), (("cuda", 90, 32), "cubin"), (("hip", "gfx942", 64), "hsaco")):
    for kind, histograms in ((0, True), (1, True), (2, False)):
        fixed = {"HISTOGRAMS": histograms, "KIND": kind, "BLOCK": BLOCK}
        types = {"runs": "*i64", "rows": "*fp64", "start": "i64", "total": "i64", "length": "i64"}
        types |= dict.fromkeys(fixed, "constexpr")
        source = triton.compiler.ASTSource(reduce_runs, types, fixed)
        made = triton.compile(source, GPUTarget(*target), OPTIONS).asm
        assert made[binary]
        if "ptx" in made:
            loops = [own for _, own in re.findall(r"^(\$L__BB\w+):(?=(.*)bra\S*\s+\1;)", made["ptx"], re.S | re.M)]
            print(len(loops), *set(re.findall(r"ld.global\S*|f64", "".join(loops))))
"""
    done = python("-c", code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert done.stdout.splitlines() == ["2 ld.global.v4.b32"] * 6
