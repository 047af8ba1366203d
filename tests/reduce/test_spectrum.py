"""Singular values, with and without the numba kernel, against an SVD."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trackdiag.reduce import fused, spectrum


@pytest.mark.parametrize("with_kernel", [True, False])
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.sampled_from(["dense", "sparse", "graded"]))
def test_any_shape_and_rank(with_kernel, rows, columns, rank, kind):
    random = np.random.default_rng([rows, columns, rank])
    matrix = random.normal(size=(rows, rank)) @ random.normal(size=(rank, columns))
    if kind == "sparse":
        matrix *= random.random(matrix.shape) < 0.05
    elif kind == "graded":
        matrix *= 10.0 ** -random.integers(200, size=(rows, 1))
    matrix /= np.abs(matrix).max() or 1
    expected = np.linalg.svd(matrix, compute_uv=False)[::-1]
    assert fused.ready(waits=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "is_loaded", lambda: with_kernel)
        np.testing.assert_allclose(spectrum.singular_values(matrix), expected, rtol=1e-9, atol=1e-7 * expected[-1])
